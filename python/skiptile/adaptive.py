"""Sparse attention for any model, at an error that you pick. See docs/adaptive.md."""

from typing import Literal, NamedTuple, overload

from . import _checks
from ._arrays import ARRAY_TYPES, AnyArray, Array, empty, page_scale, shape_of
from ._checks import Precision
from ._dispatch import define
from .attention import _results

__all__ = ["PagedCache", "Report", "attention", "decode", "new_sketch", "update_sketch_"]

_SKETCH_KEYS, _PANEL_CHANNELS, _PANEL_BYTES = 64, 64, 1280

_attention = define(
    "adaptive.attention",
    "adaptive_attention(Tensor q, Tensor k, Tensor v, Tensor? key_lengths, Tensor? mask, "
    "Tensor(a!) out, Tensor(b!)? densities, Tensor(c!)? errors, float? tolerance, float? density, "
    "float? scale, bool causal=False, int precision=0) -> ()",
)
_update_sketch = define(
    "adaptive.update_sketch_",
    "adaptive_update_sketch(Tensor k, Tensor v, Tensor(a!) sketch, Tensor page_table, "
    "Tensor starts, Tensor lengths) -> ()",
)
_append = define(
    "adaptive.append",
    "adaptive_append(Tensor(a!) k, Tensor(b!) v, Tensor(c!) sketch, Tensor new_k, Tensor new_v, "
    "Tensor? start_tensor, Tensor(d!) lengths, SymInt start) -> ()",
)
_decode = define(
    "adaptive.decode",
    "adaptive_decode(Tensor q, Tensor k, Tensor v, Tensor sketch, Tensor page_table, "
    "Tensor lengths, Tensor? mask, Tensor(a!) out, Tensor(b!)? lse, SymInt keys, float? scale, "
    "Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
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
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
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
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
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
    causal: bool = False,
    key_lengths: AnyArray | None = None,
    mask: AnyArray | None = None,
    scale: float | None = None,
    precision: Precision = None,
    return_report: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Report]:
    """Attention that computes the blocks that matter, and summarises or drops the others.

    Tensors, `causal` and `key_lengths` are as in `attention.dense`. `tolerance` is the relative
    error allowed in each batch entry, by default 0.05. `density`, in its place, is the share of the
    visible (query, key) pairs to compute exactly. A boolean `mask` [batch or 1, 1, 1, keys] hides
    padding. Short inputs run densely. With `precision="int8"`, the rounding counts as error.
    """
    operation = "adaptive.attention"
    code = _checks.precision(operation, precision)
    shape: tuple[int, ...] = shape_of(operation, "q", q, 4)
    if out is None:
        out = empty(q, (*shape[:-1], shape_of(operation, "v", v, 4)[-1]))
    densities = empty(q, shape[:1], "float32") if return_report else None
    errors = empty(q, shape[:1], "float32") if return_report else None
    tolerance = _checks.optional_real(operation, "tolerance", tolerance)
    density = _checks.optional_real(operation, "density", density)
    scale = _checks.optional_real(operation, "scale", scale)
    _attention(
        q, k, v, key_lengths, mask, out, densities, errors, tolerance, density, scale, causal, code
    )
    return out if densities is None or errors is None else (out, Report(densities, errors))


class PagedCache(NamedTuple):
    """Views of the caller's cache, whose page size is a multiple of 64."""

    k: AnyArray  # [pages, page_size, kv_heads, head_dim]
    v: AnyArray  # [pages, page_size, kv_heads, value_dim]
    sketch: AnyArray  # from new_sketch


def new_sketch(k_pages: Array) -> Array:
    """Storage for the sketch of these pages, which `update_sketch_` fills.

    Its first dimension counts pages, so a page that is copied can take its sketch along.
    """
    operation = "adaptive.new_sketch"
    pages, page_size, kv_heads, head_dim = shape_of(operation, "k_pages", k_pages, 4)
    if page_size % _SKETCH_KEYS:
        raise ValueError(
            f"{operation}: k_pages has a page size of {page_size}, "
            f"but needs a multiple of {_SKETCH_KEYS}"
        )
    run_bytes = -(-head_dim // _PANEL_CHANNELS) * _PANEL_BYTES
    return empty(k_pages, (pages, kv_heads, page_size // _SKETCH_KEYS, run_bytes), "uint8")


def update_sketch_(
    cache: PagedCache, page_table: AnyArray, starts: AnyArray, lengths: AnyArray
) -> None:
    """Rewrite the sketch of each 64 keys that touch [starts[b], lengths[b]).

    Call it after writing those keys to `cache.k`. `page_table` is [batch, width].
    """
    _checks.instance("adaptive.update_sketch_", "cache", cache, PagedCache)
    _update_sketch(*cache, page_table, starts, lengths)


def _append_(
    cache: PagedCache, k: AnyArray, v: AnyArray, start: int | AnyArray, lengths: AnyArray
) -> None:
    """Write k and v [batch, kv_heads, new tokens, channels] from `start` on in each row's page.

    It also updates their sketch, and fills `lengths`.
    """
    if isinstance(start, ARRAY_TYPES):
        _append(*cache, k, v, start, lengths, 0)
    else:
        _append(*cache, k, v, None, lengths, start)


@overload
def decode(
    q: Array,
    cache: PagedCache,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    keys: int = ...,
    mask: AnyArray | None = ...,
    k_scale: AnyArray | float | None = ...,
    v_scale: AnyArray | float | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def decode(
    q: Array,
    cache: PagedCache,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    keys: int = ...,
    mask: AnyArray | None = ...,
    k_scale: AnyArray | float | None = ...,
    v_scale: AnyArray | float | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Array]: ...
def decode(
    q: Array,
    cache: PagedCache,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    keys: int = 2048,
    mask: AnyArray | None = None,
    k_scale: AnyArray | float | None = None,
    v_scale: AnyArray | float | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """`attention.paged` on the `keys` keys of each kv head that the sketch scores highest.

    q is [batch, new tokens, heads, head_dim], with at most 64 new tokens. A boolean `mask`
    [batch or 1, 1, 1, n] hides the keys where it is false, and those past n. `k_scale` and
    `v_scale` are for pages in float8_e4m3fn, as in `attention.paged`.
    """
    operation = "adaptive.decode"
    _checks.instance(operation, "cache", cache, PagedCache)
    keys = _checks.integer(operation, "keys", keys, 1)
    scale = _checks.optional_real(operation, "scale", scale)
    out, lse = _results(operation, q, cache.v, out, return_lse, v_name="cache.v")
    scales = page_scale(q, k_scale), page_scale(q, v_scale)
    _decode(q, *cache, page_table, lengths, mask, out, lse, keys, scale, *scales)
    return out if lse is None else (out, lse)
