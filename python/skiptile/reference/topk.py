"""Reference for `skiptile.topk`, and for `skiptile.compat.transform_score`."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from ..topk import Config


def _window(block_index: int, kernel: int, stride: int, block: int) -> NDArray[np.int64]:
    """The compressed keys that overlap a block. Some may not exist."""
    first = block_index * block // stride
    return np.arange(first - kernel // stride + 1, first + block // stride)


def _pool(scores: NDArray[np.float64], config: "Config", blocks: int) -> NDArray[np.float64]:
    weights = np.convolve(
        np.ones(config.kernel // config.stride), np.ones(config.block // config.stride)
    )
    pooled = np.zeros((*scores.shape[:2], blocks))
    for b in range(blocks):
        columns = _window(b, config.kernel, config.stride, config.block)
        inside = (columns >= 0) & (columns < scores.shape[2])
        if not inside.any():
            continue
        covered = scores[..., columns[inside]]
        if config.pooling == "max":
            pooled[..., b] = covered.max(axis=-1)
        else:
            pooled[..., b] = (covered * weights[inside]).sum(axis=-1)
    return pooled


def block_scores(
    scores: ArrayLike,
    config: "Config",
    *,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_k: ArrayLike | None = None,
    max_seqlen_k: int | None = None,
) -> NDArray[np.float64]:
    """Scores [kv_heads, total_q, compressed keys] pooled and forced into one score a block.

    `max_seqlen_k` defaults to the longest sequence. Rows outside every sequence are zeros.
    """
    stored = np.asarray(scores, np.float64)
    offsets = np.asarray([0, stored.shape[1]] if cu_seqlens_q is None else cu_seqlens_q)
    query_counts = np.diff(offsets)
    if cu_seqlens_k is not None:
        key_counts = np.diff(np.asarray(cu_seqlens_k))
    elif cu_seqlens_q is None and max_seqlen_k is not None:
        key_counts = np.array([max_seqlen_k])
    else:
        key_counts = query_counts
    if (query_counts > key_counts).any():
        raise ValueError("reference.topk.block_scores: a sequence has more queries than keys")
    if max_seqlen_k is None:
        max_seqlen_k = int(key_counts.max(initial=0))

    b = np.arange(-(-max_seqlen_k // config.block))
    pooled = _pool(stored, config, len(b))
    result = np.zeros_like(pooled)
    for start, queries, keys in zip(offsets[:-1], query_counts, key_counts, strict=True):
        rows = slice(start, start + queries)
        own = np.arange(keys - queries, keys)[:, None] // config.block
        forced = (b < config.init_blocks) | (b > own - config.local_blocks)
        result[:, rows] = np.where(b > own, -np.inf, np.where(forced, np.inf, pooled[:, rows]))
    return result


def transform_score(
    score: ArrayLike,
    kernel: int,
    stride: int,
    block: int,
    cu_seqlens_q: ArrayLike,
    max_seqlen_q: int,
    init_blocks: int,
    local_blocks: int,
) -> NDArray[np.float64]:
    """InfLLM-v2's variant of max pooling, in which nothing scores -inf."""
    stored = np.asarray(score, np.float64)
    heads, total_q, keys = stored.shape
    b = np.arange(-(-max_seqlen_q // block))

    pooled = np.zeros((heads, total_q, len(b)))
    for index in range(len(b)):
        columns = _window(index, kernel, stride, block)
        inside = (columns >= 0) & (columns < keys)
        floor = -np.inf if inside.all() else 0.0  # a missing column scores 0
        pooled[..., index] = stored[..., columns[inside]].max(axis=-1, initial=floor)

    result = np.zeros_like(pooled)
    offsets = np.asarray(cu_seqlens_q)
    for start, queries in zip(offsets[:-1], np.diff(offsets), strict=True):
        rows = slice(start, start + queries)
        own = np.arange(queries)[:, None] // block
        forced = (b < init_blocks) | ((own - local_blocks <= b) & (b <= own))
        result[:, rows] = np.where(forced, np.inf, pooled[:, rows])
    return result
