"""Reference for `skiptile.adaptive`, given its choice of blocks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .attention import dense

_TILE_QUERIES = 128
_PICK_KEYS = 16
_RUN_KEYS = 32
_BLOCK_KEYS = 64


def _with_summaries(x: NDArray[Any]) -> NDArray[np.float64]:
    """The rows, and then the mean of each whole run, rounded to their dtype."""
    rows = x.astype(np.float64)
    runs = rows[: len(rows) // _RUN_KEYS * _RUN_KEYS].reshape(-1, _RUN_KEYS, rows.shape[1])
    return np.concatenate([rows, runs.mean(axis=1).astype(x.dtype).astype(np.float64)])


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_order: ArrayLike,
    key_order: ArrayLike,
    taken: ArrayLike,
    *,
    tile: int = 128,
    scale: float | None = None,
) -> NDArray[np.float64]:
    """One batch entry: q, k and v are [tokens, heads, head_dim].

    `query_order` [heads, queries] and `key_order` [kv heads, real keys] list the regrouped tokens.
    `taken` [heads, tiles, blocks] says where a tile sees a block's keys, and not its summaries.
    """
    q, k, v, query_order, key_order, taken = map(
        np.asarray, (q, k, v, query_order, key_order, taken)
    )
    queries, heads, head_dim = q.shape
    scale = head_dim**-0.5 if scale is None else scale
    out = np.zeros((queries, heads, v.shape[-1]))
    for head in range(heads):
        kv_head = head // (heads // k.shape[1])
        order = key_order[kv_head]
        keys, values = (_with_summaries(x[order, kv_head]) for x in (k, v))
        for first in range(0, queries, tile):
            rows = query_order[head, first : first + tile]
            exact = np.repeat(taken[head, first // tile], _BLOCK_KEYS)[: len(order)]
            summarised = ~exact[::_RUN_KEYS][: len(keys) - len(order)]
            counts = np.concatenate([exact, _RUN_KEYS * summarised])
            used = counts > 0
            logits = scale * q[rows, head].astype(np.float64) @ keys[used].T
            weights = counts[used] * np.exp(logits - logits.max(axis=1, keepdims=True))
            out[rows, head] = weights @ values[used] / weights.sum(axis=1, keepdims=True)
    return out


def causal_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    taken: ArrayLike,
    real: ArrayLike,
    *,
    scale: float | None = None,
) -> NDArray[np.float64]:
    """One batch entry, whose last query stands at its last key. `real` [keys] is false for padding.

    `taken` [heads, tiles, blocks] says where a tile of 128 queries sees a block.
    """
    q, k, v, taken, real = map(np.asarray, (q, k, v, taken, real))
    by_query = np.repeat(taken, _TILE_QUERIES, axis=1)[:, : len(q)]
    seen = np.repeat(by_query, _BLOCK_KEYS, axis=2)[..., : len(k)] & real
    k, v = (np.where(real[:, None, None], x, 0) for x in (k, v))
    result = dense(q[None], k[None], v[None], causal=True, mask=seen[None], scale=scale)
    return result.out.squeeze(0)


def _as_bfloat16(x: NDArray[np.float64]) -> NDArray[np.float64]:
    fraction, exponent = np.frexp(x)
    rounded: NDArray[np.float64] = np.ldexp(np.rint(fraction * 256) / 256, exponent)
    return rounded


def sketched(k: ArrayLike) -> NDArray[np.float64]:
    """What the sketch keeps of one sequence's keys, [tokens, kv heads, head_dim]."""
    keys = np.array(k, np.float64)
    for first in range(0, len(keys), _BLOCK_KEYS):
        run = keys[first : first + _BLOCK_KEYS]
        low = _as_bfloat16(run.min(axis=0))
        step = _as_bfloat16(np.maximum(run.max(axis=0) - low, 0) / 3)
        run[...] = low + step * sum(run - low > edge * step for edge in (0.5, 1.5, 2.5))
    return keys


def decode_scores(
    q: ArrayLike, k: ArrayLike, real: ArrayLike, *, scale: float | None = None
) -> NDArray[np.float64]:
    """[kv heads, runs of 16 keys]: the shares that `decode` ranks, for one sequence."""
    queries, keys = np.asarray(q, np.float64), sketched(k)
    tokens, kv_heads, head_dim = keys.shape
    grouped = queries.reshape(len(queries), kv_heads, -1, head_dim)
    logits = np.einsum("thgd,khd->htgk", grouped, keys)
    logits = np.where(real, logits * (head_dim**-0.5 if scale is None else scale), -np.inf)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares = (weights / weights.sum(axis=-1, keepdims=True)).sum(axis=(1, 2))
    return np.add.reduceat(shares, np.arange(0, tokens, _PICK_KEYS), axis=1)
