"""Reference for `skiptile.topk.select_indexed`, on one sequence."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .topk import choose

if TYPE_CHECKING:
    from ..topk import Config


def select(
    q: ArrayLike, k: ArrayLike, config: "Config", tokens: int, key_mask: ArrayLike | None = None
) -> NDArray[np.int32]:
    """The queries are the last of `tokens` tokens."""
    q, k = np.asarray(q, np.float64), np.asarray(k, np.float64)
    scores = np.einsum("qhc,kc->hqk", q, k[:, 0])
    if config.indexer == "relu":
        scores = np.maximum(scores, 0).sum(axis=0, keepdims=True)
    firsts = config.stride * np.arange(len(k))
    real = np.ones(len(k), np.bool_) if key_mask is None else np.asarray(key_mask)
    width = config.topk + (config.stride > 1)
    lists = np.full((len(scores), len(q), width), -1, np.int32)
    for row, position in enumerate(range(tokens - len(q), tokens)):
        seen = firsts + config.stride - 1 <= position
        last = firsts[seen].max(initial=-1) // config.block
        seen &= real
        owners = firsts[seen] // config.block
        blocks = np.unique(owners)
        pooled = np.full((len(scores), tokens // config.block + 1), -np.inf)
        np.maximum.at(pooled.T, owners, scores[:, row, seen].T)
        forced = (blocks < config.init_blocks) | (blocks > last - config.local_blocks)
        pooled[:, blocks[forced]] = np.inf
        count = min(len(blocks), config.topk)
        lists[:, row, :count] = blocks[choose(pooled[:, blocks], count)]
        if position // config.block > last:
            lists[:, row, count] = position // config.block
    return lists
