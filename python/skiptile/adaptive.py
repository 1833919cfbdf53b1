"""Sparse attention for any model, at an error that you pick. See docs/adaptive.md."""

from typing import Literal, NamedTuple, overload

from . import _checks
from ._arrays import AnyArray, Array, empty, shape_of
from ._dispatch import define

__all__ = ["Report", "attention"]

_attention = define(
    "adaptive.attention",
    "adaptive_attention(Tensor q, Tensor k, Tensor v, Tensor? key_lengths, Tensor? mask, "
    "Tensor(a!) out, Tensor(b!)? densities, Tensor(c!)? errors, float? tolerance, float? density, "
    "float? scale) -> ()",
)


class Report(NamedTuple):
    """What ran. Each is fp32 [batch]."""

    density: AnyArray  # the share of the pairs that was computed exactly
    error: AnyArray  # relative, on queries that were not used to meet a tolerance


@overload
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    tolerance: float | None = ...,
    density: float | None = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    scale: float | None = ...,
    return_report: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    tolerance: float | None = ...,
    density: float | None = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    scale: float | None = ...,
    return_report: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Report]: ...
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    tolerance: float | None = None,
    density: float | None = None,
    key_lengths: AnyArray | None = None,
    mask: AnyArray | None = None,
    scale: float | None = None,
    return_report: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Report]:
    """Attention that computes the blocks that matter exactly, and summarises the others.

    Tensors are as in `attention.dense`. `tolerance` is the relative error allowed in each batch
    entry, by default 0.05. `density`, in its place, is the share of the (query, key) pairs to
    compute exactly. `key_lengths` [batch] and a boolean `mask`
    [batch or 1, 1, 1, keys] hide padding. Short inputs run exactly.
    """
    operation = "adaptive.attention"
    shape: tuple[int, ...] = shape_of(operation, "q", q, 4)
    if out is None:
        out = empty(q, (*shape[:-1], shape_of(operation, "v", v, 4)[-1]))
    densities = empty(q, shape[:1], "float32") if return_report else None
    errors = empty(q, shape[:1], "float32") if return_report else None
    tolerance = _checks.optional_real(operation, "tolerance", tolerance)
    density = _checks.optional_real(operation, "density", density)
    scale = _checks.optional_real(operation, "scale", scale)
    _attention(q, k, v, key_lengths, mask, out, densities, errors, tolerance, density, scale)
    return out if densities is None or errors is None else (out, Report(densities, errors))
