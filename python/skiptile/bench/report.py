"""The benchmark's results as one document, with the geometric mean of each group."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict

import torch

from .. import __version__
from .._tools import devices
from . import timing, versions
from .measure import Result


def groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(result.case.group for result in results if result.case.group)
    return {name: [result for result in results if result.case.group == name] for name in names}


def geometric_means(group: Sequence[Result]) -> dict[str, float]:
    """A baseline with a failure gets none, since a mean of fewer cases would not compare."""
    ratios = [result.speed_over_baselines for result in group]
    return {
        name: statistics.geometric_mean(each[name] for each in ratios)
        for name in ratios[0]
        if all(name in each for each in ratios)
    }


def _record(result: Result, device: str) -> dict[str, object]:
    return {
        "name": result.case.name,
        "group": result.case.group or None,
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


def document(results: Sequence[Result], device: str) -> dict[str, object]:
    return {
        "skiptile": __version__,
        "pytorch": str(torch.__version__),
        "versions": versions.of_baselines(device),
        "device": device,
        "device_name": devices.describe(device),
        "cases": [_record(result, device) for result in results],
        "geometric_means": [
            {"group": name, "cases": len(group), "vs_baselines": geometric_means(group)}
            for name, group in groups(results).items()
        ],
    }
