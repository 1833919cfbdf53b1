"""`skiptile demo`: prints a row for each check."""

from pathlib import Path

from rich.text import Text

from .. import __version__, demo
from .._tools import devices
from ..demo.arrays import Arrays
from ..demo.check import MAX_ULP
from ..demo.inputs import Inputs
from . import terminal


def run(requested_device: str | None, tensor_file: Path | None) -> int:
    device = devices.choose(requested_device)
    inputs = Inputs.from_file(tensor_file) if tensor_file else Inputs.seeded()
    arrays = Arrays(device)
    console = terminal.console()
    console.print(f"skiptile {__version__} on {devices.describe(device)}, with {arrays.name}")
    console.print(f"Inputs: {inputs.describe()}")
    if requested_device is None and device == "cpu":
        console.print(f"No GPU in use: {devices.cuda_problem()}")

    verdicts = list(demo.verdicts(inputs, arrays))
    table = terminal.table("Operation", "Case", "Result", "Error", "")
    table.columns[0].no_wrap = True
    failures = 0
    for check, verdict in verdicts:
        failures += not verdict.passed
        mark = Text("ok", "green") if verdict.passed else Text("FAILED", "bold red")
        table.add_row(check.operation, check.variant, verdict.result, verdict.detail, mark)
    console.print(table)
    console.print(f"Errors are against the float64 reference; arithmetic may have {MAX_ULP:g} ulp.")
    if failures:
        console.print(f"{failures} of {len(verdicts)} checks failed.")
        return 1
    console.print(f"All {len(verdicts)} checks passed.")
    return 0
