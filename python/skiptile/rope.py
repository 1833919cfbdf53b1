"""Rotary embeddings over one or several position axes. See docs/rope.md."""

from collections.abc import Sequence

from . import _checks, _native
from ._arrays import ARRAY_TYPES, AnyArray, Array, empty, shape_of
from ._dispatch import constant_when_compiled, define

__all__ = ["apply_", "axis_map", "gather_decode", "gather_prefill"]

_apply = define(
    "rope.apply_",
    "rope_apply(Tensor(a!) q, Tensor(b!)? k, Tensor cos_sin, Tensor? sin, Tensor? positions, "
    "int[]? axes, Tensor? axes_tensor, str pairing) -> ()",
)
_prefill_rows = define(
    "rope.gather_prefill", "rope_prefill_rows(Tensor cache, Tensor lengths) -> SymInt"
)
_gather_prefill = define(
    "rope.gather_prefill", "rope_gather_prefill(Tensor cache, Tensor lengths, Tensor(a!) out) -> ()"
)
_gather_decode = define(
    "rope.gather_decode", "rope_gather_decode(Tensor cache, Tensor lengths, Tensor(a!) out) -> ()"
)


@constant_when_compiled
def _axis_map(layout: str, sections: tuple[int, ...]) -> tuple[int, ...]:
    digits = _native.function("rope_axis_map")(layout, _native.integers(sections))
    return tuple(int(digit) for digit in digits)


def axis_map(layout: str, sections: Sequence[int]) -> list[int]:
    """The position axis (T=0, H=1, W=2) of each frequency.

    `layout` is "chunked", "interleaved", "round_robin" or "ernie". `sections` counts each axis's
    frequencies; for "ernie" it is (h, w, t).
    """
    _checks.instance("rope.axis_map", "layout", layout, str)
    counts = tuple(_checks.integer("rope.axis_map", "a section", count, 0) for count in sections)
    return list(_axis_map(layout, counts))


def apply_(
    q: AnyArray,
    k: AnyArray | None,
    cos_sin: AnyArray | tuple[AnyArray, AnyArray],
    positions: AnyArray | None,
    *,
    axes: Sequence[int] | AnyArray | None = None,
    pairing: str = "half",
) -> None:
    """Rotate the first 2F channels of every head of q and k, in place.

    Args:
        q, k: [tokens, heads, head_dim] or [batch, tokens, heads, head_dim].
        cos_sin: [max_position, 2F], cosines then sines; or (cos, sin), each [max_position, F].
        positions: q's token shape, after a leading dimension of up to 4 axes if `axes` is given.
            With None, token i of each batch entry uses row i.
        axes: the axis of each frequency: a list, or an integer tensor on q's device.
        pairing: "half" pairs channels (j, j + F); "adjacent" pairs (2j, 2j + 1).
    """
    sin = None
    if isinstance(cos_sin, (tuple, list)):
        if len(cos_sin) != 2:
            raise ValueError(f"rope.apply_: cos_sin has {len(cos_sin)} items, but needs (cos, sin)")
        cos_sin, sin = cos_sin
    if isinstance(axes, ARRAY_TYPES):
        _apply(q, k, cos_sin, sin, positions, None, axes, pairing)
    else:
        _apply(q, k, cos_sin, sin, positions, axes, None, pairing)


def gather_prefill(
    cache: Array, lengths: AnyArray, *, total: int | None = None, out: Array | None = None
) -> Array:
    """`cache[0:L]` for each length L, concatenated.

    On a GPU this synchronises to size the result, unless `total` or `out` gives the lengths' sum.
    """
    operation = "rope.gather_prefill"
    width = shape_of(operation, "cache", cache, 2)[1]
    if total is not None:
        total = _checks.integer(operation, "total", total, 0)
    if out is None:
        out = empty(cache, (_prefill_rows(cache, lengths) if total is None else total, width))
    elif total is not None and (rows := shape_of(operation, "out", out, 2)[0]) != total:
        raise ValueError(f"{operation}: out has {rows} rows, but total is {total}")
    _gather_prefill(cache, lengths, out)
    return out


def gather_decode(cache: Array, lengths: AnyArray, *, out: Array | None = None) -> Array:
    """`cache[L - 1]` for each length L, and a row of zeros where L is 0."""
    if out is None:
        width = shape_of("rope.gather_decode", "cache", cache, 2)[1]
        out = empty(cache, (shape_of("rope.gather_decode", "lengths", lengths, 1)[0], width))
    _gather_decode(cache, lengths, out)
    return out
