"""flash-attn 2's functions for whole batches and packed ones, forward only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, attention
from ._alibi import check_slopes, dense_with_alibi
from ._attention import (
    attend,
    check_heads,
    check_shape,
    check_tensor,
    finite,
    refuse_dropout,
    unsupported,
)


def engine_options(
    operation: str,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    return_lse: bool,
) -> dict[str, Any]:
    """flash-attn turns a side of the window off with any negative number, and the cap with 0."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(
            f"{operation}: window_size is {window_size!r}, but must be a pair (left, right)"
        ) from None
    left, right = (
        max(_checks.integer(operation, "window_size", side, -(2**63)), -1) for side in (left, right)
    )
    if softmax_scale is not None:
        softmax_scale = finite(operation, "softmax_scale", softmax_scale)
    softcap = finite(operation, "softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": (left, right),
        "softcap": softcap if softcap > 0 else None,
        "return_lse": bool(return_lse),
    }


def check_indices(operation: str, name: str, indices: Tensor, q: Tensor, *sizes: int | str) -> None:
    check_tensor(operation, name, indices, q)
    check_shape(operation, name, indices, *sizes)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{operation}: {name} has dtype {indices.dtype}, but must be int32 or int64"
        )


def _check_qkv(
    operation: str, q: Tensor, k: Tensor, v: Tensor, q_rows: Sequence[str], kv_rows: Sequence[str]
) -> None:
    for name, tensor, rows in (("q", q, q_rows), ("k", k, kv_rows), ("v", v, kv_rows)):
        check_tensor(operation, name, tensor, q)
        check_shape(operation, name, tensor, *rows, "heads", "head_dim")
    check_heads(operation, q=q, k=k, v=v)


def _results(out: Tensor, lse: Tensor | None) -> Any:
    # Without dropout flash-attn stores no probabilities either, and returns an empty tensor.
    return out if lse is None else (out, lse, out.new_empty(0))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`attention.dense` on [batch, tokens, heads, head_dim]. Every call is deterministic.

    Returns out, or with `return_attn_probs` (out, log-sum-exp, an empty tensor).
    """
    operation = "flash_attn_func"
    refuse_dropout(operation, dropout_p)
    _check_qkv(operation, q, k, v, ("batch", "tokens"), ("batch", "tokens"))
    options = engine_options(
        operation, softmax_scale, causal, window_size, softcap, return_attn_probs
    )
    if alibi_slopes is None:
        return _results(*attend(attention.dense, q, k, v, **options))
    check_slopes(operation, alibi_slopes, q, options)
    return _results(*dense_with_alibi(q, k, v, alibi_slopes, None, options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`attention.varlen` on [total, heads, head_dim]. With `block_table`, k and v are pages.

    Returns what `flash_attn_func` does, with a log-sum-exp of shape [heads, total].
    """
    operation = "flash_attn_varlen_func"
    refuse_dropout(operation, dropout_p)
    if alibi_slopes is not None:
        raise unsupported(operation, "alibi_slopes in a packed batch")
    kv_rows = ("total",) if block_table is None else ("pages", "page_size")
    _check_qkv(operation, q, k, v, ("total",), kv_rows)
    check_indices(operation, "cu_seqlens_q", cu_seqlens_q, q, "batch + 1")
    check_indices(operation, "cu_seqlens_k", cu_seqlens_k, q, cu_seqlens_q.shape[0])
    max_seqlen_q = _checks.integer(operation, "max_seqlen_q", max_seqlen_q, 0)
    max_seqlen_k = _checks.integer(operation, "max_seqlen_k", max_seqlen_k, 0)
    options = engine_options(
        operation, softmax_scale, causal, window_size, softcap, return_attn_probs
    )
    if block_table is None:
        sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return _results(*attend(attention.varlen, q, k, v, *sequences, **options))
    lengths = cu_seqlens_k.diff()
    check_indices(operation, "block_table", block_table, q, lengths.shape[0], "pages")
    options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q)
    return _results(*attend(attention.paged, q, k, v, block_table, lengths, **options))
