"""The benchmark's results as a table."""

from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from .. import __version__
from .._tools import devices
from ..bench import report, timing, versions
from ..bench.case import Method
from ..bench.measure import Result
from . import terminal

_MARKS = {Method.PER_CALL: "*", Method.KERNELS_ONLY: "+", Method.ROTATED: "^"}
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
        rate = result.teraflops
        return (f"{rate:.0f}" if rate >= 99.95 else f"{rate:#.3g}") + " TFLOP/s"
    if result.terabytes_per_second and result.case.method is not Method.PER_CALL:
        return f"{result.terabytes_per_second:#.3g} TB/s"
    return "-"


def _ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _named_ratios(ratios: Mapping[str, float]) -> list[Text]:
    return [Text(f"{_ratio_text(ratio)} {name}") for name, ratio in ratios.items()]


def _failures(result: Result) -> list[Text]:
    timings = {"skiptile": result.skiptile, "copy": result.copy, **result.baselines}
    return [
        Text(f"{name} failed: {attempt.error}", style="red")
        for name, attempt in timings.items()
        if attempt.error
    ]


def _each_ratio(result: Result) -> list[Text]:
    """These cases' baselines do different work, so the fastest alone would not tell the story."""
    return _named_ratios(result.speed_over_baselines) if result.case.method.takes_turns else []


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


def _means_table(groups: Mapping[str, Sequence[Result]]) -> Table:
    table = terminal.table("Group", "Cases", "Geometric mean", numeric=["Cases"])
    for name, group in groups.items():
        means = _named_ratios(report.geometric_means(group))
        table.add_row(name, str(len(group)), Text("; ").join(means) or "-")
    return table


def print_table(results: Sequence[Result], device: str) -> None:
    console = terminal.console()
    table = _full_table(results) if console.width >= _FULL_WIDTH else _narrow_table(results)
    libraries = ", ".join(" ".join(pair) for pair in versions.of_baselines(device).items())
    console.print(f"skiptile {__version__} on {devices.describe(device)}, {libraries}")
    console.print(table)
    if groups := report.groups(results):
        console.print(_means_table(groups))
    console.print(f"Times are medians ({timing.describe(device, Method.REPEATED)}).")
    for method, mark in _MARKS.items():
        if any(result.case.method is method for result in results):
            console.print(f"{mark} marks the {timing.describe(device, method)}.")
    if any(result.case.method is Method.ALTERNATING for result in results):
        console.print("Attention runs without pause, in turns. Its rate counts visible pairs.")
    console.print("Above 1x, skiptile is faster. The copy reads and writes as many bytes in all.")
