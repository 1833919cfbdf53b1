"""`skiptile demo`: runs every operation and checks it against the float64 reference.

A family is a module with `checks(inputs, arrays)`, listed in `_FAMILIES`.
"""

from pathlib import Path

from rich.text import Text

from ... import __version__
from ... import check as raise_recorded_faults
from .. import devices, terminal
from ..errors import summarize
from . import attention, rope, sparse24, sparse24_linear, topk, topk_attention, video
from .arrays import Arrays
from .check import MAX_ULP, Check, Verdict
from .inputs import Inputs

_FAMILIES = (rope, attention, video, topk, topk_attention, sparse24, sparse24_linear)


def _verdict(check: Check) -> Verdict:
    """An operation that raises fails its own row, and the others still run."""
    try:
        verdict = check.run()
        raise_recorded_faults()
    except Exception as error:
        return Verdict(passed=False, detail=summarize(error))
    return verdict


def run(requested_device: str | None, tensor_file: Path | None) -> int:
    device = devices.choose(requested_device)
    inputs = Inputs.from_file(tensor_file) if tensor_file else Inputs.seeded()
    arrays = Arrays(device)
    console = terminal.console()
    console.print(f"skiptile {__version__} on {devices.describe(device)}, with {arrays.name}")
    console.print(f"Inputs: {inputs.describe()}")
    if requested_device is None and device == "cpu":
        console.print(f"No GPU in use: {devices.cuda_problem()}")

    checks: list[Check] = [check for family in _FAMILIES for check in family.checks(inputs, arrays)]
    table = terminal.table("Operation", "Case", "Result", "Error", "")
    table.columns[0].no_wrap = True
    failures = 0
    for check in checks:
        verdict = _verdict(check)
        failures += not verdict.passed
        mark = Text("ok", "green") if verdict.passed else Text("FAILED", "bold red")
        table.add_row(check.operation, check.variant, verdict.result, verdict.detail, mark)
    console.print(table)
    console.print(f"Errors are against the float64 reference; arithmetic may have {MAX_ULP:g} ulp.")
    if failures:
        console.print(f"{failures} of {len(checks)} checks failed.")
        return 1
    console.print(f"All {len(checks)} checks passed.")
    return 0
