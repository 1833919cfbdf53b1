"""`skiptile bench`: shows the benchmark's progress, and writes its results."""

import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from .. import bench
from .._tools import devices
from ..bench import plot, report
from ..bench.case import Case
from ..bench.measure import Result
from . import destination
from .bench_table import print_table
from .errors import UsageError


def list_cases(
    requested_device: str | None, patterns: Sequence[str], tensor_file: Path | None
) -> int:
    for case in bench.select(devices.choose(requested_device), patterns, tensor_file):
        print(case.name)
    return 0


def _measure_with_progress(
    cases: Sequence[Case], device: str, skipped: Sequence[str]
) -> list[Result]:
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # a disabled bar of rich 13 still prints a newline
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # No refresh thread: it would take the GIL in the middle of a measurement.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(cases))

        def announce(done: int, case: Case) -> None:
            progress.update(task, completed=done, description=case.name, refresh=True)

        return bench.measure_all(cases, device, skipped, announce)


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
    cases = bench.select(device, patterns, tensor_file)
    json_file = None if json_target is None or json_target == "-" else Path(json_target)
    for path in filter(None, (json_file, plot_file)):
        destination.check(path, [tensor_file])
    if json_file and plot_file and destination.is_same_file(json_file, plot_file):
        raise UsageError(f"--json and --plot both name {plot_file}")
    if plot_file:
        plot.check_possible(plot_file)
    results = _measure_with_progress(cases, device, skipped_baselines)
    document = report.document(results, device)
    text = json.dumps(document, indent=2)
    try:
        if json_target == "-":
            print(text)
        else:
            print_table(results, device)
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
