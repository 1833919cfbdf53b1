"""Runs every operation and checks it against the float64 reference.

A family is a module with `checks(inputs, arrays)`, listed in `_FAMILIES`.
"""

from collections.abc import Iterator

from .. import check as raise_recorded_faults
from .._tools.errors import summarize
from . import adaptive, attention, rope, sparse24, sparse24_linear, topk, topk_attention, video
from .arrays import Arrays
from .check import Check, Verdict
from .inputs import Inputs

_FAMILIES = (rope, attention, adaptive, video, topk, topk_attention, sparse24, sparse24_linear)


def _verdict(check: Check) -> Verdict:
    """An operation that raises fails its own row, and the others still run."""
    try:
        verdict = check.run()
        raise_recorded_faults()
    except Exception as error:
        return Verdict(passed=False, detail=summarize(error))
    return verdict


def verdicts(inputs: Inputs, arrays: Arrays) -> Iterator[tuple[Check, Verdict]]:
    checks: list[Check] = [check for family in _FAMILIES for check in family.checks(inputs, arrays)]
    return ((check, _verdict(check)) for check in checks)
