"""Reference for `skiptile.attention`.

Tensors are [batch, tokens, heads, head_dim], or [tokens, heads, head_dim] when packed. `rows`
chooses the queries to compute, all by default. v may have any number of channels.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# (batch entry, query head, query rows) -> whether each of those rows sees each key
Mask = Callable[[int, int, NDArray[Any]], NDArray[np.bool_]]
# How far a query sees to its left and to its right. None or -1 leaves that side open.
Window = tuple[int | None, int | None]

_PAIRS_AT_A_TIME = 2**22


class Result(NamedTuple):
    out: NDArray[np.float64]  # [batch, rows, heads, channels]; packed, [rows, heads, channels]
    lse: NDArray[np.float64]  # [batch, heads, rows]; packed, [heads, rows]


def _softmax(logits: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The weights along the last axis, and the log-sum-exp. All -inf gives zeros and -inf."""
    largest = logits.max(axis=-1, keepdims=True)
    empty = np.isneginf(largest)
    weights = np.exp(logits - np.where(empty, 0, largest))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total, (largest + np.log(total))[..., 0]


def _one_head(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    visible: NDArray[np.bool_],
    bias: NDArray[Any] | None,
    scale: float,
    softcap: float | None,
    sink: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    used = visible.any(axis=0)  # the others may be padding, and hold NaN
    q, k, v = (x.astype(np.float64) for x in (q, k[used], v[used]))
    logits = scale * (q @ k.T)
    if softcap is not None:
        logits = softcap * np.tanh(logits / softcap)
    if bias is not None:
        logits += bias[:, used]
    logits = np.where(visible[:, used], logits, -np.inf)
    weights, lse = _softmax(np.column_stack([logits, np.full(len(q), sink)]))
    out = weights[:, :-1] @ v
    return np.where(visible.any(axis=1, keepdims=True), out, 0), lse


def masked(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: Mask,
    *,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    """Attention under any mask. A query that sees no key gets zeros, and its sink or -inf as lse.

    `bias` broadcasts to [batch, heads, queries, keys], and is added to the capped logits.
    """
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    batch, queries, heads, head_dim = q.shape
    _, keys, kv_heads, channels = v.shape
    scale = head_dim**-0.5 if scale is None else scale
    sink_of = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    if bias is not None:
        bias = np.broadcast_to(np.asarray(bias, np.float64), (batch, heads, queries, keys))
    chosen = np.arange(queries) if rows is None else np.asarray(rows, np.int64)
    out = np.empty((batch, len(chosen), heads, channels))
    lse = np.empty((batch, heads, len(chosen)))
    step = max(_PAIRS_AT_A_TIME // max(keys, 1), 1)
    for entry, head in np.ndindex(batch, heads):
        kv_head = head // (heads // kv_heads)
        for start in range(0, len(chosen), step):
            slots = slice(start, start + step)
            visible = mask(entry, head, chosen[slots])
            added = None if bias is None else bias[entry, head, chosen[slots]]
            out[entry, slots, head], lse[entry, head, slots] = _one_head(
                q[entry, chosen[slots], head],
                k[entry, :, kv_head],
                v[entry, :, kv_head],
                visible if added is None else visible & ~np.isneginf(added),
                added,
                scale,
                softcap,
                float(sink_of[head]),
            )
    return Result(out, lse)


def _in_reach(
    rows: NDArray[Any], queries: int, keys: int, length: int, causal: bool, window: Window | None
) -> NDArray[np.bool_]:
    """[rows, keys]. The last query stands at the last of the `length` real keys."""
    ahead = np.arange(keys) - (rows[:, None] + length - queries)
    seen = np.tile(np.arange(keys) < length, (len(rows), 1))
    left, right = window or (None, None)
    if causal:
        seen &= ahead <= 0
    if left is not None and left != -1:
        seen &= -ahead <= left
    if right is not None and right != -1:
        seen &= ahead <= right
    return seen


def _position_mask(
    q: ArrayLike, k: ArrayLike, key_lengths: ArrayLike | None, causal: bool, window: Window | None
) -> Mask:
    queries, keys = np.shape(q)[1], np.shape(k)[1]

    def mask(entry: int, head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        length = keys if key_lengths is None else int(np.asarray(key_lengths)[entry])
        return _in_reach(rows, queries, keys, length, causal, window)

    return mask


def dense(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    key_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    bias = None if mask is None else np.asarray(mask)
    if bias is not None and bias.dtype == np.bool_:
        bias = np.where(bias, 0.0, -np.inf)
    in_reach = _position_mask(q, k, key_lengths, causal, window)
    return masked(
        q, k, v, in_reach, bias=bias, softcap=softcap, sinks=sinks, scale=scale, rows=rows
    )


def block_sparse(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    block_mask: ArrayLike,
    *,
    block_size: int = 128,
    causal: bool = False,
    key_lengths: ArrayLike | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    (batch, queries, heads, _), keys = np.shape(q), np.shape(k)[1]
    shape = batch, heads, -(-queries // block_size), -(-keys // block_size)
    blocks = np.broadcast_to(np.asarray(block_mask, np.bool_), shape)
    in_reach = _position_mask(q, k, key_lengths, causal, window)

    def mask(entry: int, head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        chosen = blocks[entry, head][np.ix_(rows // block_size, np.arange(keys) // block_size)]
        return np.asarray(chosen & in_reach(entry, head, rows))

    return masked(q, k, v, mask, softcap=softcap, sinks=sinks, scale=scale, rows=rows)


def _slices(offsets: ArrayLike) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(np.asarray(offsets).tolist())]


def _each_sequence(
    q: NDArray[Any],
    sequences: Sequence[tuple[slice, NDArray[Any], NDArray[Any]]],
    channels: int,
    **options: Any,
) -> Result:
    """`dense` on each (rows of q, k, v). Rows that no sequence holds get zeros and -inf."""
    tokens, heads, _ = q.shape
    out, lse = np.zeros((tokens, heads, channels)), np.full((heads, tokens), -np.inf)
    for rows, k, v in sequences:
        result = dense(q[None, rows], k[None], v[None], **options)
        out[rows], lse[:, rows] = result.out[0], result.lse[0]
    return Result(out, lse)


def varlen(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: float | None = None,
) -> Result:
    """The two maxima only size the kernels' work, so they change nothing here."""
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    sequences = [
        (rows, k[keys], v[keys])
        for rows, keys in zip(_slices(cu_seqlens_q), _slices(cu_seqlens_k), strict=True)
    ]
    options = {"causal": causal, "window": window, "softcap": softcap, "sinks": sinks}
    return _each_sequence(q, sequences, v.shape[-1], **options, scale=scale)


def _from_pages(pages: NDArray[Any], table: NDArray[Any], visible: NDArray[Any]) -> NDArray[Any]:
    """One sequence's keys or values. The page number of a key that no row sees is never read."""
    seen = np.flatnonzero(visible.any(axis=0))
    page, slot = np.divmod(seen, pages.shape[1])
    tokens = np.full((visible.shape[1], *pages.shape[2:]), np.nan)
    tokens[seen] = pages[table[page], slot]
    return tokens


def paged(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: float | None = None,
) -> Result:
    """Pages are [pages, page_size, kv_heads, head_dim]. `lengths` counts the new tokens too."""
    q, k_pages, v_pages = np.asarray(q), np.asarray(k_pages), np.asarray(v_pages)
    offsets = q.shape[1] * np.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    sequences = []
    for rows, table, length in zip(
        _slices(offsets), np.asarray(page_table), np.asarray(lengths).tolist(), strict=True
    ):
        queries = rows.stop - rows.start
        visible = _in_reach(np.arange(queries), queries, length, length, causal, window)
        k, v = (_from_pages(pages, table, visible) for pages in (k_pages, v_pages))
        sequences.append((rows, k, v))
    (*tokens, heads, head_dim), channels = q.shape, v_pages.shape[-1]
    options = {"causal": causal, "window": window, "softcap": softcap, "sinks": sinks}
    packed_q = q.reshape(np.prod(tokens), heads, head_dim)
    out, lse = _each_sequence(packed_q, sequences, channels, **options, scale=scale)
    lse = np.moveaxis(lse.reshape(heads, *tokens), 0, -2)
    return Result(out.reshape(*tokens, heads, channels), lse)


def merge(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> Result:
    """The result over the union of disjoint sets of keys, from the result over each set."""
    weights, lse = _softmax(np.stack([np.asarray(x, np.float64) for x in lses], axis=-1))
    parts = np.stack([np.asarray(x, np.float64) for x in outs], axis=-1)
    return Result((parts * weights.swapaxes(-3, -2)[..., None, :]).sum(axis=-1), lse)
