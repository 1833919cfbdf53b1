"""Reference for `skiptile.adaptive`, given its choice of blocks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
