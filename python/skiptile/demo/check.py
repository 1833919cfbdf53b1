"""What a family gives the demo, and the ways to judge a result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import dtype_name
from .arrays import to_float64

MAX_ULP = 2.0
_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_SMALLEST_NORMAL = {"bfloat16": 2.0**-126, "float16": 2.0**-14, "float32": 2.0**-126}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str
    result: str = ""  # its dtype and shape


@dataclass(frozen=True)
class Check:
    """A call that is made, and its inputs built, only when its turn comes."""

    operation: str
    variant: str
    run: Callable[[], Verdict]


def _verdict(result: Any, passed: bool, detail: str) -> Verdict:
    dtype = dtype_name(result.dtype).replace("bfloat", "bf").replace("float", "fp")
    return Verdict(passed, detail, f"{dtype} {'x'.join(map(str, result.shape))}")


def bit_exact(result: Any, expected: ArrayLike) -> Verdict:
    """For operations that only move or choose elements. Even the sign of a zero counts."""
    got, wanted = to_float64(result), to_float64(expected)
    if got.shape != wanted.shape:
        return _verdict(result, False, f"shape should be {list(wanted.shape)}")
    wrong = int(np.count_nonzero(got.view(np.int64) != wanted.view(np.int64)))
    return _verdict(result, wrong == 0, f"{wrong} elements differ" if wrong else "bit-exact")


def within_rounding(
    result: Any, expected: ArrayLike, *, terms: int, magnitude: ArrayLike, narrowed: ArrayLike = 0.0
) -> Verdict:
    """For fp32 sums of `terms` terms, rounded once. `magnitude` bounds their absolute values' sum.

    An element's ulp is that of its type, plus the fp32 error of its sum. Without the second part, a
    sum that cancels would be held to digits that fp32 never had. `narrowed` is the magnitude of the
    terms with a factor that is rounded to the result's type, as attention's probabilities are.
    """
    got, wanted = to_float64(result), to_float64(expected)
    if got.shape != wanted.shape:
        return _verdict(result, False, f"shape should be {list(wanted.shape)}")
    dtype = dtype_name(result.dtype)
    ulp = _EPSILON[dtype] * np.abs(wanted) + _SMALLEST_NORMAL[dtype]
    ulp += _EPSILON["float32"] * math.sqrt(terms) * np.asarray(magnitude)
    ulp += _EPSILON[dtype] / 2 * np.asarray(narrowed)
    # Equal infinities have no error. Any other infinity or NaN gives one that fails the limit.
    with np.errstate(invalid="ignore"):
        worst = float(np.where(got == wanted, 0.0, np.abs(got - wanted) / ulp).max(initial=0.0))
    return _verdict(result, worst <= MAX_ULP, f"{worst:.2f} ulp")


def within_share(result: Any, expected: ArrayLike, share: float) -> Verdict:
    """For approximations, by the norm of the whole error."""
    wanted = to_float64(expected)
    error, size = (float(np.linalg.norm(x)) for x in (to_float64(result) - wanted, wanted))
    return _verdict(result, error <= share * size, f"error {error / (size or 1):.3f}")


def first_failure(*verdicts: Verdict) -> Verdict:
    """For an operation with several results: the first verdict that failed, or else the first."""
    return next((verdict for verdict in verdicts if not verdict.passed), verdicts[0])
