"""Reference for `skiptile.attention`.

Tensors are [batch, tokens, heads, head_dim]. `rows` chooses the queries to compute, all by default.
v may have any number of channels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# (batch entry, query head, query rows) -> whether each of those rows sees each key
Mask = Callable[[int, int, NDArray[Any]], NDArray[np.bool_]]

_PAIRS_AT_A_TIME = 2**22


class Result(NamedTuple):
    out: NDArray[np.float64]  # [batch, rows, heads, channels]
    lse: NDArray[np.float64]  # [batch, heads, rows]


def _one_head(
    q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], visible: NDArray[np.bool_], scale: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Every query must see some key."""
    used = visible.any(axis=0)  # the others may be padding, and hold NaN
    q, k, v = (x.astype(np.float64) for x in (q, k[used], v[used]))
    logits = np.where(visible[:, used], scale * (q @ k.T), -np.inf)
    largest = logits.max(axis=1, keepdims=True)
    weights = np.exp(logits - largest)
    total = weights.sum(axis=1, keepdims=True)
    return weights @ v / total, (largest + np.log(total))[:, 0]


def masked(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: Mask,
    *,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    """Attention under any mask. A query that sees no key gets zeros, and an lse of -inf."""
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    batch, queries, heads, head_dim = q.shape
    _, keys, kv_heads, channels = v.shape
    scale = head_dim**-0.5 if scale is None else scale
    chosen = np.arange(queries) if rows is None else np.asarray(rows, np.int64)
    out = np.zeros((batch, len(chosen), heads, channels))
    lse = np.full((batch, heads, len(chosen)), -np.inf)
    step = max(_PAIRS_AT_A_TIME // max(keys, 1), 1)
    for entry, head in np.ndindex(batch, heads):
        kv_head = head // (heads // kv_heads)
        for start in range(0, len(chosen), step):
            visible = mask(entry, head, chosen[start : start + step])
            seeing = np.flatnonzero(visible.any(axis=1))
            if len(seeing):
                slots = start + seeing
                out[entry, slots, head], lse[entry, head, slots] = _one_head(
                    q[entry, chosen[slots], head],
                    k[entry, :, kv_head],
                    v[entry, :, kv_head],
                    visible[seeing],
                    scale,
                )
    return Result(out, lse)


def _real_keys(
    rows: NDArray[Any], queries: int, keys: int, length: int, causal: bool
) -> NDArray[np.bool_]:
    """A causal mask lets the last query see the last of the `length` real keys."""
    last_seen = rows + length - queries if causal else np.full(len(rows), length - 1)
    return np.arange(keys) <= last_seen[:, None]


def dense(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    key_lengths: ArrayLike | None = None,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    queries, keys = np.shape(q)[1], np.shape(k)[1]

    def mask(entry: int, head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        length = keys if key_lengths is None else int(np.asarray(key_lengths)[entry])
        return _real_keys(rows, queries, keys, length, causal)

    return masked(q, k, v, mask, scale=scale, rows=rows)


def block_sparse(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    block_mask: ArrayLike,
    *,
    block_size: int = 128,
    causal: bool = False,
    scale: float | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    (batch, queries, heads, _), keys = np.shape(q), np.shape(k)[1]
    shape = batch, heads, -(-queries // block_size), -(-keys // block_size)
    blocks = np.broadcast_to(np.asarray(block_mask, np.bool_), shape)

    def mask(entry: int, head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        chosen = blocks[entry, head][np.ix_(rows // block_size, np.arange(keys) // block_size)]
        return np.asarray(chosen & _real_keys(rows, queries, keys, keys, causal))

    return masked(q, k, v, mask, scale=scale, rows=rows)
