"""Exact attention. See docs/attention.md.

q is [batch, tokens, heads, head_dim], with any strides. k and v may have other tokens and fewer
heads, and v another head_dim. A query that sees no key gives zeros, and a log-sum-exp of -inf.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

from . import _checks
from ._arrays import AnyArray, Array, dtype_name, empty, page_scale, shape_of
from ._checks import Precision
from ._dispatch import define

__all__ = ["block_sparse", "dense", "merge", "paged", "varlen"]

Window: TypeAlias = tuple[int | None, int | None]

_QKV = "Tensor q, Tensor k, Tensor v"
_RESULTS = "Tensor(a!) out, Tensor(b!)? lse, bool causal, float? scale"
# With defaults, so that programs that were exported without these arguments still load.
_RULES = "SymInt left=-1, SymInt right=-1, float? softcap=None, Tensor? sinks=None"
_dense = define(
    "attention.dense",
    f"attention_dense({_QKV}, Tensor? key_lengths, {_RESULTS}, {_RULES}, Tensor? mask=None, "
    "int precision=0) -> ()",
)
_block_sparse = define(
    "attention.block_sparse",
    f"attention_block_sparse({_QKV}, Tensor block_mask, {_RESULTS}, int block_size, {_RULES}, "
    "Tensor? key_lengths=None, int precision=0) -> ()",
)
_varlen = define(
    "attention.varlen",
    f"attention_varlen({_QKV}, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
    f"SymInt max_seqlen_k, {_RESULTS}, {_RULES}, int precision=0) -> ()",
)
_paged = define(
    "attention.paged",
    "attention_paged(Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor lengths, "
    f"Tensor? cu_seqlens_q, SymInt? max_seqlen_q, {_RESULTS}, {_RULES}, "
    "Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
)
_merge = define(
    "attention.merge",
    "attention_merge(Tensor outs, Tensor lses, Tensor? more_outs, Tensor? more_lses, "
    "Tensor(a!) out, Tensor(b!) lse) -> ()",
)


def _rules(
    operation: str, window: Window | None, softcap: float | None
) -> tuple[int, int, float | None]:
    softcap = _checks.optional_real(operation, "softcap", softcap)
    if window is None:
        return -1, -1, softcap
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"{operation}: window is {window!r}, but must be a pair (left, right)")
    left, right = (
        -1 if side is None else _checks.integer(operation, "a side of window", side, -1)
        for side in window
    )
    return left, right, softcap


def _empty_lse(like: Array, shape: Sequence[int]) -> Array:
    return empty(like, (*shape[:-3], shape[-2], shape[-3]), "float32")


def _results(
    operation: str,
    q: Array,
    v: AnyArray,
    out: Array | None,
    return_lse: bool,
    rank: int = 4,
    v_rank: int = 4,
    v_name: str = "v",
) -> tuple[Array, Array | None]:
    shape: tuple[int, ...] = shape_of(operation, "q", q, rank)
    if out is None:
        values = shape_of(operation, v_name, v, v_rank)
        out = empty(q, shape if values[-1] == shape[-1] else (*shape[:-1], values[-1]))
    return out, _empty_lse(q, shape) if return_lse else None


@overload
def dense(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def dense(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    mask: AnyArray | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Array]: ...
def dense(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    causal: bool = False,
    key_lengths: AnyArray | None = None,
    mask: AnyArray | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: AnyArray | None = None,
    scale: float | None = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over the first `key_lengths[b]` keys; by default, over all of them.

    The last query stands at the last real key. With `causal` a query sees no later key, and with
    `window=(left, right)` only that many on each side. `mask` broadcasts to [batch, heads, queries,
    keys]: a boolean one shows keys, and a floating one is added to the logits. `softcap=c` makes a
    logit c * tanh(logit / c). `sinks` is [heads]: one more logit in each row, whose value is zero.
    `scale` defaults to 1 / sqrt(head_dim). `return_lse` also returns the log-sum-exp, fp32 [batch,
    heads, tokens]. `precision="int8"` multiplies in 8 bits: see docs/precision.md.
    """
    operation = "attention.dense"
    code = _checks.precision(operation, precision)
    scale = _checks.optional_real(operation, "scale", scale)
    rules = _rules(operation, window, softcap)
    out, lse = _results(operation, q, v, out, return_lse)
    _dense(q, k, v, key_lengths, out, lse, causal, scale, *rules, sinks, mask, code)
    return out if lse is None else (out, lse)


@overload
def varlen(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: AnyArray,
    cu_seqlens_k: AnyArray,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def varlen(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: AnyArray,
    cu_seqlens_k: AnyArray,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Array]: ...
def varlen(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: AnyArray,
    cu_seqlens_k: AnyArray,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: AnyArray | None = None,
    scale: float | None = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention within each sequence of a packed batch, [total tokens, heads, head_dim].

    The offsets are [sequences + 1], and the two integers bound the lengths. The log-sum-exp is
    [heads, total queries]. The other arguments are those of `dense`.
    """
    operation = "attention.varlen"
    code = _checks.precision(operation, precision)
    scale = _checks.optional_real(operation, "scale", scale)
    rules = _rules(operation, window, softcap)
    most_queries = _checks.integer(operation, "max_seqlen_q", max_seqlen_q, 0)
    most_keys = _checks.integer(operation, "max_seqlen_k", max_seqlen_k, 0)
    out, lse = _results(operation, q, v, out, return_lse, rank=3, v_rank=3)
    sequences = cu_seqlens_q, cu_seqlens_k, most_queries, most_keys
    _varlen(q, k, v, *sequences, out, lse, causal, scale, *rules, sinks, code)
    return out if lse is None else (out, lse)


@overload
def paged(
    q: Array,
    k_pages: AnyArray,
    v_pages: AnyArray,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    cu_seqlens_q: AnyArray | None = ...,
    max_seqlen_q: int | None = ...,
    k_scale: AnyArray | float | None = ...,
    v_scale: AnyArray | float | None = ...,
    causal: bool = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def paged(
    q: Array,
    k_pages: AnyArray,
    v_pages: AnyArray,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    cu_seqlens_q: AnyArray | None = ...,
    max_seqlen_q: int | None = ...,
    k_scale: AnyArray | float | None = ...,
    v_scale: AnyArray | float | None = ...,
    causal: bool = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Array]: ...
def paged(
    q: Array,
    k_pages: AnyArray,
    v_pages: AnyArray,
    page_table: AnyArray,
    lengths: AnyArray,
    *,
    cu_seqlens_q: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    k_scale: AnyArray | float | None = None,
    v_scale: AnyArray | float | None = None,
    causal: bool = True,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: AnyArray | None = None,
    scale: float | None = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over a paged cache, [pages, page_size, kv_heads, head_dim].

    `page_table` is [batch, width]. `lengths` counts each sequence's keys, the new tokens' included;
    0 marks a padding slot. q holds the new tokens: batched, or with `cu_seqlens_q` packed as in
    `varlen`. Pages in float8_e4m3fn are multiplied by `k_scale` and `v_scale`: a number, or fp32
    with one value or one for each kv head. The other arguments are those of `dense`.
    """
    operation = "attention.paged"
    if precision is not None:
        raise ValueError(
            f"{operation}: precision is {precision!r}, but must be None; "
            "for 8 bits, keep the pages in float8_e4m3fn"
        )
    scale = _checks.optional_real(operation, "scale", scale)
    rules = _rules(operation, window, softcap)
    if max_seqlen_q is not None:
        max_seqlen_q = _checks.integer(operation, "max_seqlen_q", max_seqlen_q, 0)
    rank = 4 if cu_seqlens_q is None else 3
    out, lse = _results(operation, q, v_pages, out, return_lse, rank, v_name="v_pages")
    sequences = page_table, lengths, cu_seqlens_q, max_seqlen_q
    scales = page_scale(q, k_scale), page_scale(q, v_scale)
    _paged(q, k_pages, v_pages, *sequences, out, lse, causal, scale, *rules, sinks, *scales)
    return out if lse is None else (out, lse)


@overload
def block_sparse(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    block_mask: AnyArray,
    *,
    block_size: int = ...,
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def block_sparse(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    block_mask: AnyArray,
    *,
    block_size: int = ...,
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    sinks: AnyArray | None = ...,
    scale: float | None = ...,
    precision: Precision = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
) -> tuple[Array, Array]: ...
def block_sparse(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    block_mask: AnyArray,
    *,
    block_size: int = 128,
    causal: bool = False,
    key_lengths: AnyArray | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: AnyArray | None = None,
    scale: float | None = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over the blocks that `block_mask` marks. Blocks hold 64 or 128 tokens.

    `block_mask` is boolean, [batch or 1, heads or 1, query blocks, key blocks], on q's device. The
    other arguments are those of `dense`.
    """
    operation = "attention.block_sparse"
    code = _checks.precision(operation, precision)
    scale = _checks.optional_real(operation, "scale", scale)
    rules = _rules(operation, window, softcap)
    out, lse = _results(operation, q, v, out, return_lse)
    _block_sparse(
        q, k, v, block_mask, out, lse, causal, scale, block_size, *rules, sinks, key_lengths, code
    )
    return out if lse is None else (out, lse)


def _check_like(name: str, part: AnyArray, first: AnyArray) -> None:
    shape_of("attention.merge", name, part, first.ndim)
    if dtype_name(part.dtype) != dtype_name(first.dtype):
        raise TypeError(
            f"attention.merge: {name} has dtype {part.dtype}, "
            f"but the first of outs has {first.dtype}"
        )


def merge(
    outs: Sequence[Array], lses: Sequence[AnyArray], *, out: Array | None = None
) -> tuple[Array, Array]:
    """From results over disjoint keys, the output and log-sum-exp over their union.

    They are batched or packed. Give `sinks` to one of the calls only, or they count twice.
    """
    operation = "attention.merge"
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (tuple, list)):
            raise TypeError(f"{operation}: {name} is a {type(parts).__name__}, but must be a list")
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"{operation}: outs has {len(outs)} results and lses has {len(lses)}, "
            "but they need the same number, of at least 1"
        )
    first = outs[0]
    shape = shape_of(operation, "outs", first, 3, 4)
    for each_lse in lses:
        shape_of(operation, "lses", each_lse, len(shape) - 1)
    for each_out in outs:
        _check_like("outs", each_out, first)
    if out is not None:
        _check_like("out", out, first)
    so_far: tuple[AnyArray, AnyArray] = first, lses[0]
    for more in zip(outs[1:-1], lses[1:-1], strict=True):
        wide = empty(first, shape, "float32"), _empty_lse(first, shape)  # rounded once, at the end
        _merge(*so_far, *more, *wide)
        so_far = wide
    last = (outs[-1], lses[-1]) if len(outs) > 1 else (None, None)
    result = empty(first, shape) if out is None else out, _empty_lse(first, shape)
    _merge(*so_far, *last, *result)
    return result
