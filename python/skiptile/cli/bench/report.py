"""The benchmark's results, as a table and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import torch
from rich.table import Table
from rich.text import Text

from ... import __version__
from .. import devices, terminal
from . import timing
from .case import Method
from .measure import Result

_MARKS = {Method.PER_CALL: "*", Method.KERNELS_ONLY: "+"}
_FIGURES = "Time", "Rate", "vs copy", "vs PyTorch"
_FULL_WIDTH = 130  # columns that the full table needs to stay readable


def _time_text(result: Result) -> str:
    seconds = result.skiptile.seconds
    if seconds is None:
        return "-"
    text = f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    return _MARKS.get(result.case.method, "") + text


def _rate_text(result: Result) -> str:
    if result.teraflops:
        return f"{result.teraflops:#.3g}".removesuffix(".") + " TFLOP/s"
    if result.terabytes_per_second and result.case.method is not Method.PER_CALL:
        return f"{result.terabytes_per_second:#.3g} TB/s"
    return "-"


def _ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _failures(result: Result) -> list[Text]:
    timings = {"skiptile": result.skiptile, "copy": result.copy, **result.baselines}
    return [
        Text(f"{name} failed: {attempt.error}", style="red")
        for name, attempt in timings.items()
        if attempt.error
    ]


def _each_ratio(result: Result) -> list[Text]:
    """Attention's baselines do different work, so the fastest alone would not tell the story."""
    if result.case.method is not Method.ALTERNATING:
        return []
    ratios = result.speed_over_baselines
    return [Text(f"{_ratio_text(ratio)} {name}") for name, ratio in ratios.items()]


def _figures(result: Result) -> list[str]:
    ratios = result.speed_over_copy, result.speed_over_pytorch
    return [_time_text(result), _rate_text(result), *map(_ratio_text, ratios)]


def _full_table(results: Sequence[Result]) -> Table:
    table = terminal.table("Case", "Shape", "Output", *_FIGURES, "Baseline", numeric=_FIGURES)
    for result in results:
        fastest = [Text(result.fastest_baseline)] if result.fastest_baseline else []
        baseline = Text("; ").join((_each_ratio(result) or fastest) + _failures(result))
        table.add_row(result.case.name, result.shape, result.output, *_figures(result), baseline)
    return table


def _narrow_table(results: Sequence[Result]) -> Table:
    table = terminal.table("Case", *_FIGURES, numeric=_FIGURES)
    for result in results:
        case = Text("\n").join([Text(result.case.name), *_each_ratio(result), *_failures(result)])
        table.add_row(case, *_figures(result))
    return table


def print_table(results: Sequence[Result], device: str) -> None:
    console = terminal.console()
    table = _full_table(results) if console.width >= _FULL_WIDTH else _narrow_table(results)
    console.print(
        f"skiptile {__version__} on {devices.describe(device)}, PyTorch {torch.__version__}"
    )
    console.print(table)
    console.print(f"Times are medians ({timing.describe(device, Method.REPEATED)}).")
    for method, mark in _MARKS.items():
        if any(result.case.method is method for result in results):
            console.print(f"{mark} marks the {timing.describe(device, method)}.")
    if any(result.case.method is Method.ALTERNATING for result in results):
        console.print("Attention takes turns with its baselines. Its rate counts visible pairs.")
    console.print("Above 1x, skiptile is faster. The copy reads and writes as many bytes in all.")


def _record(result: Result, device: str) -> dict[str, object]:
    return {
        "name": result.case.name,
        "shape": result.shape,
        "output": result.output,
        "method": timing.describe(device, result.case.method),
        **asdict(result.skiptile),
        "bytes": result.bytes_moved or None,
        "flops": result.flops or None,
        "tb_per_s": result.terabytes_per_second,
        "tflop_per_s": result.teraflops,
        "vs_copy": result.speed_over_copy,
        "vs_pytorch": result.speed_over_pytorch,
        "vs_baselines": result.speed_over_baselines,
        "fastest_baseline": result.fastest_baseline,
        "copy": asdict(result.copy),
        "baselines": {name: asdict(attempt) for name, attempt in result.baselines.items()},
    }


def to_json(results: Sequence[Result], device: str) -> str:
    document = {
        "skiptile": __version__,
        "pytorch": str(torch.__version__),
        "device": device,
        "device_name": devices.describe(device),
        "cases": [_record(result, device) for result in results],
    }
    return json.dumps(document, indent=2)
