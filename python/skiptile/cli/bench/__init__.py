"""`skiptile bench`: times each operation against a device copy and against PyTorch.

A family is a module with `cases(device)`, listed in `_FAMILIES`.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from .. import destination, devices
from ..demo.inputs import Inputs
from ..errors import UsageError
from . import (
    attention,
    plot,
    report,
    rope,
    rope_norm,
    sparse24,
    sparse24_linear,
    topk,
    topk_attention,
    video,
    video_attention,
    video_model,
)
from .case import Case, Method, matches
from .measure import Result, measure
from .timing import Timer

_FAMILIES = (
    rope,
    rope_norm,
    attention,
    video,
    video_attention,
    topk,
    topk_attention,
    sparse24,
    sparse24_linear,
    video_model,
)


def _select(device: str, patterns: Sequence[str], tensor_file: Path | None = None) -> list[Case]:
    cases: list[Case] = [case for family in _FAMILIES for case in family.cases(device)]
    if tensor_file:
        cases += topk_attention.captured_cases(device, Inputs.from_file(tensor_file))
    for pattern in patterns:
        if not any(matches(case.name, pattern) for case in cases):
            operations = ", ".join(dict.fromkeys(case.operation for case in cases))
            raise UsageError(
                f"no case on the {'CPU' if device == 'cpu' else 'GPU'} matches {pattern!r}; "
                f"--list names the cases, whose operations are {operations}"
            )
    wanted = patterns or ["*"]
    return [case for case in cases if any(matches(case.name, pattern) for pattern in wanted)]


def list_cases(
    requested_device: str | None, patterns: Sequence[str], tensor_file: Path | None
) -> int:
    for case in _select(devices.choose(requested_device), patterns, tensor_file):
        print(case.name)
    return 0


def _measure_all(cases: Sequence[Case], device: str, skipped: Sequence[str]) -> list[Result]:
    timer = Timer(device)
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    results = {}
    # Once the profiler has run, every launch in the process costs more host time.
    order = sorted(range(len(cases)), key=lambda at: cases[at].method is Method.KERNELS_ONLY)
    # No refresh thread: it would take the GIL in the middle of a measurement.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for done, at in enumerate(order):
            progress.update(task, completed=done, description=cases[at].name, refresh=True)
            results[at] = measure(cases[at], timer, skipped)
    return [results[at] for at in range(len(cases))]


def run(
    requested_device: str | None,
    patterns: Sequence[str],
    skipped_baselines: Sequence[str],
    json_target: str | None,
    tensor_file: Path | None = None,
    plot_file: Path | None = None,
) -> int:
    """`json_target` is a file name, or "-" for standard output."""
    device = devices.choose(requested_device)
    cases = _select(device, patterns, tensor_file)
    json_file = None if json_target is None or json_target == "-" else Path(json_target)
    for path in filter(None, (json_file, plot_file)):
        destination.check(path, [tensor_file])
    if json_file and plot_file and destination.is_same_file(json_file, plot_file):
        raise UsageError(f"--json and --plot both name {plot_file}")
    if plot_file:
        plot.check_possible(plot_file)
    results = _measure_all(cases, device, skipped_baselines)
    document = report.document(results, device)
    text = json.dumps(document, indent=2)
    try:
        if json_target == "-":
            print(text)
        else:
            report.print_table(results, device)
    finally:  # a closed pipe must not lose the measurements
        try:
            if json_file:
                json_file.write_text(text + "\n")
            if plot_file:
                plot.draw(document, plot_file)
        except OSError as error:
            name = error.filename or "a file"
            raise UsageError(f"cannot write {name}: {error.strerror}") from None
    return 1 if any(result.skiptile.error for result in results) else 0
