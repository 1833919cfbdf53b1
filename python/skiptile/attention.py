"""Dense and block-sparse attention. See docs/attention.md.

q is [batch, tokens, heads, head_dim], with any strides. k and v may have other tokens and fewer
heads. A query that sees no key gives zeros, and a log-sum-exp of -inf.
"""

from typing import Literal, overload

from . import _checks
from ._arrays import AnyArray, Array, empty, shape_of
from ._dispatch import define

__all__ = ["block_sparse", "dense"]

_RESULTS = "Tensor(a!) out, Tensor(b!)? lse, bool causal, float? scale"
_dense = define(
    "attention.dense",
    f"attention_dense(Tensor q, Tensor k, Tensor v, Tensor? key_lengths, {_RESULTS}) -> ()",
)
_block_sparse = define(
    "attention.block_sparse",
    "attention_block_sparse(Tensor q, Tensor k, Tensor v, Tensor block_mask, "
    f"{_RESULTS}, int block_size) -> ()",
)


def _results(
    operation: str, q: Array, out: Array | None, return_lse: bool
) -> tuple[Array, Array | None]:
    batch, tokens, heads, _ = shape = shape_of(operation, "q", q, 4)
    lse = empty(q, (batch, heads, tokens), "float32") if return_lse else None
    return empty(q, shape) if out is None else out, lse


@overload
def dense(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    causal: bool = ...,
    key_lengths: AnyArray | None = ...,
    scale: float | None = ...,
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
    scale: float | None = ...,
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
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over the first `key_lengths[b]` keys; by default, over all of them.

    With `causal`, the last query sees up to the last real key. `scale` defaults to
    1 / sqrt(head_dim). `return_lse` also returns the log-sum-exp, fp32 [batch, heads, tokens].
    """
    scale = _checks.optional_real("attention.dense", "scale", scale)
    out, lse = _results("attention.dense", q, out, return_lse)
    _dense(q, k, v, key_lengths, out, lse, causal, scale)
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
    scale: float | None = ...,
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
    scale: float | None = ...,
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
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over the blocks that `block_mask` marks. Blocks hold 64 or 128 tokens.

    `block_mask` is boolean, [batch or 1, heads or 1, query blocks, key blocks], on q's device. The
    other arguments are those of `dense`.
    """
    scale = _checks.optional_real("attention.block_sparse", "scale", scale)
    out, lse = _results("attention.block_sparse", q, out, return_lse)
    _block_sparse(q, k, v, block_mask, out, lse, causal, scale, block_size)
    return out if lse is None else (out, lse)
