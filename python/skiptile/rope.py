"""Rotary embeddings over one or several position axes. See docs/rope.md."""

from collections.abc import Sequence

from . import _checks, _native
from ._arrays import ARRAY_TYPES, AnyArray, Array, empty, not_an_array, page_scale, shape_of
from ._dispatch import constant_when_compiled, define

__all__ = ["apply_", "axis_map", "gather_decode", "gather_prefill", "norm_apply_"]

_apply = define(
    "rope.apply_",
    "rope_apply(Tensor(a!) q, Tensor(b!)? k, Tensor cos_sin, Tensor? sin, Tensor? positions, "
    "int[]? axes, Tensor? axes_tensor, str pairing) -> ()",
)
_norm_apply = define(
    "rope.norm_apply_",
    "rope_norm_apply(Tensor(a!) q, Tensor(b!)? k, Tensor? q_weight, Tensor? k_weight, float eps, "
    "bool across_heads, float weight_offset, Tensor? cos_sin, Tensor? sin, Tensor? positions, "
    "int[]? axes, Tensor? axes_tensor, str pairing, Tensor? v, Tensor(c!)? k_pages, "
    "Tensor(d!)? v_pages, Tensor? slots, Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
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


def _cos_and_sin(operation: str, pair: Sequence[AnyArray]) -> Sequence[AnyArray]:
    if len(pair) != 2:
        raise ValueError(f"{operation}: cos_sin has {len(pair)} items, but needs (cos, sin)")
    for table in pair:
        if not isinstance(table, ARRAY_TYPES):
            raise not_an_array(operation, "cos_sin", table)
    return pair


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
        cos_sin, sin = _cos_and_sin("rope.apply_", cos_sin)
    if isinstance(axes, ARRAY_TYPES):
        _apply(q, k, cos_sin, sin, positions, None, axes, pairing)
    else:
        _apply(q, k, cos_sin, sin, positions, axes, None, pairing)


def norm_apply_(
    q: AnyArray,
    k: AnyArray | None,
    q_weight: AnyArray | None,
    k_weight: AnyArray | None,
    cos_sin: AnyArray | tuple[AnyArray, AnyArray] | None,
    positions: AnyArray | None,
    *,
    eps: float = 1e-6,
    across_heads: bool = False,
    weight_offset: float = 0.0,
    axes: Sequence[int] | AnyArray | None = None,
    pairing: str = "half",
    v: AnyArray | None = None,
    cache: Sequence[AnyArray] | None = None,
    slots: AnyArray | None = None,
    k_scale: AnyArray | float | None = None,
    v_scale: AnyArray | float | None = None,
) -> None:
    """RMSNorm and then `apply_`, in place and in one pass; k and v may also go to a paged cache.

    Args:
        q_weight, k_weight: [head_dim], or [heads * head_dim] if the mean is taken `across_heads`.
            `weight_offset` is added to them. None leaves that tensor's norm out.
        cos_sin: as for `apply_`. None leaves the rotation out.
        v, cache, slots: v is like k. `cache` is a `topk.PagedCache`, or its (k, v). `slots` has
            q's token shape and holds page * page_size + row, or -1 for a token that is not stored.
        k_scale, v_scale: for pages in float8_e4m3fn, which receive k / k_scale and v / v_scale.
            Each is a number, or fp32 with one value or one for each kv head.
    """
    sin = k_pages = v_pages = axes_tensor = None
    if isinstance(cos_sin, (tuple, list)):
        cos_sin, sin = _cos_and_sin("rope.norm_apply_", cos_sin)
    if isinstance(axes, ARRAY_TYPES):
        axes, axes_tensor = None, axes
    if cache is not None:
        if not isinstance(cache, (tuple, list)) or len(cache) not in (2, 3):
            raise TypeError(
                f"rope.norm_apply_: cache is a {type(cache).__name__}, "
                "but must be a topk.PagedCache or a pair (k, v)"
            )
        k_pages, v_pages = cache[0], cache[1]
    norm = q_weight, k_weight, eps, across_heads, weight_offset
    rotation = cos_sin, sin, positions, axes, axes_tensor, pairing
    scales = page_scale(q, k_scale), page_scale(q, v_scale)
    _norm_apply(q, k, *norm, *rotation, v, k_pages, v_pages, slots, *scales)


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
