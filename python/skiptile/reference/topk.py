"""Reference for `skiptile.topk`, and for `skiptile.compat.transform_score`.

`rows` chooses the queries to compute, all by default. v may have any number of channels.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .attention import Result, masked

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


def _count_windows(keys: int, config: "Config") -> int:
    return max((keys - config.kernel) // config.stride + 1, 0)


def _means(k: NDArray[Any], config: "Config") -> NDArray[np.float64]:
    windows = _count_windows(len(k), config)
    total = np.zeros((windows, *k.shape[1:]))
    for member in range(config.kernel):
        total += k[member :: config.stride][:windows].astype(np.float64)
    return total / config.kernel


def compress_keys(
    k: ArrayLike, config: "Config", *, cu_seqlens_k: ArrayLike | None = None
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """The means, not yet rounded to k's dtype, and each sequence's offset. Spare rows are zeros."""
    k = np.asarray(k)
    bounds = np.asarray([0, len(k)] if cu_seqlens_k is None else cu_seqlens_k)
    keys = np.zeros((_count_windows(len(k), config), *k.shape[1:]))
    offsets = [0]
    for start, end in pairwise(bounds):
        means = _means(k[start:end], config)
        keys[offsets[-1] : offsets[-1] + len(means)] = means
        offsets.append(offsets[-1] + len(means))
    return keys, np.array(offsets, np.int32)


class _Sequence(NamedTuple):
    number: int
    keys: slice
    slots: NDArray[np.int64]  # where its queries stand among the rows to compute
    positions: NDArray[np.int64]


def _sequences(
    q: NDArray[Any],
    k: NDArray[Any],
    cu_seqlens_q: ArrayLike | None,
    cu_seqlens_k: ArrayLike | None,
    rows: ArrayLike | None,
) -> tuple[NDArray[np.int64], list[_Sequence]]:
    """The rows of q to compute, and the sequences."""
    chosen = np.arange(len(q)) if rows is None else np.asarray(rows, np.int64)
    if cu_seqlens_q is None:
        cu_seqlens_q, cu_seqlens_k = [0, len(q)], [0, len(k)]
    query_bounds = np.asarray(cu_seqlens_q)
    key_bounds = query_bounds if cu_seqlens_k is None else np.asarray(cu_seqlens_k)
    if (np.diff(query_bounds) > np.diff(key_bounds)).any():
        raise ValueError("reference.topk: a sequence has more queries than keys")
    sequences = []
    for number, (start, end) in enumerate(pairwise(query_bounds)):
        first_key, end_key = key_bounds[number : number + 2]
        slots = np.flatnonzero((chosen >= start) & (chosen < end))
        positions = (end_key - first_key) - (end - chosen[slots])
        sequences.append(_Sequence(number, slice(first_key, end_key), slots, positions))
    return chosen, sequences


def _seen(count: int, kernel: int, stride: int, positions: NDArray[np.int64]) -> NDArray[np.bool_]:
    """[queries, windows]: whether a window ends at or before a query."""
    return np.asarray(stride * np.arange(count) + kernel - 1 <= positions[:, None])


def _coarse_keys(compressed: NDArray[np.float64], config: "Config") -> NDArray[np.float64]:
    """Each is the mean of compressed keys whose windows lie end to end."""
    parts = np.arange(config.coarse) * (config.kernel // config.stride)
    firsts = np.arange(0, len(compressed) - parts[-1], config.coarse)
    return np.asarray(compressed[firsts[:, None] + parts].mean(axis=1))


def _key_scores(
    q: NDArray[Any],
    compressed: NDArray[Any],
    positions: NDArray[np.int64],
    config: "Config",
    scale: float,
) -> NDArray[np.float64]:
    """[kv_heads, queries, compressed keys]: each head's softmax, summed over its group."""
    kv_heads = compressed.shape[1]
    q, compressed = q.astype(np.float64), compressed.astype(np.float64)
    coarse = _coarse_keys(compressed, config)
    visible = _seen(len(compressed), config.kernel, config.stride, positions)
    summed = _seen(
        len(coarse), config.coarse * config.kernel, config.coarse * config.stride, positions
    )
    scores = np.zeros((kv_heads, *visible.shape))
    seeing = summed.any(axis=1)
    for head in range(q.shape[1] if seeing.any() else 0):
        kv_head = head // (q.shape[1] // kv_heads)
        logits, terms = (
            np.where(shown[seeing], scale * (q[seeing, head] @ keys[:, kv_head].T), -np.inf)
            for keys, shown in ((compressed, visible), (coarse, summed))
        )
        origin = terms.max(axis=1, keepdims=True)
        total = np.exp(terms - origin).sum(axis=1, keepdims=True)
        scores[kv_head, seeing] += np.exp(logits - origin) / total
    return scores


def selection_scores(
    q: ArrayLike,
    k: ArrayLike,
    config: "Config",
    *,
    compressed: tuple[ArrayLike, ArrayLike] | None = None,
    scale: float | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_k: ArrayLike | None = None,
    rows: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """[kv_heads, rows, blocks]: what `select` ranks. A row outside every sequence is all -inf."""
    q, k = np.asarray(q), np.asarray(k)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    chosen, sequences = _sequences(q, k, cu_seqlens_q, cu_seqlens_k, rows)
    longest = max((len(k[sequence.keys]) for sequence in sequences), default=0)
    b = np.arange(-(-longest // config.block))
    result = np.full((k.shape[1], len(chosen), len(b)), -np.inf)
    for number, keys, slots, positions in sequences:
        if compressed is None:
            means = _means(k[keys], config).astype(k.dtype)
        else:
            first = np.asarray(compressed[1])[number]
            means = np.asarray(compressed[0])[first:][: _count_windows(len(k[keys]), config)]
        scores = _key_scores(q[chosen[slots]], means, positions, config, scale)
        own = positions[:, None] // config.block
        forced = (b < config.init_blocks) | (b > own - config.local_blocks)
        pooled = np.where(forced, np.inf, _pool(scores, config, len(b)))
        result[:, slots] = np.where(b > own, -np.inf, pooled)
    return result


def choose(scores: ArrayLike, topk: int) -> NDArray[np.int32]:
    """The best blocks of each row in ascending order, then -1. A tie goes to the lower index."""
    scores = np.asarray(scores, np.float64)
    scores = np.concatenate([scores, np.full((*scores.shape[:-1], topk), -np.inf)], axis=-1)
    best = np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., :topk], axis=-1)
    return np.where(np.take_along_axis(scores, best, -1) == -np.inf, -1, best).astype(np.int32)


def score_error(scores: ArrayLike, largest_logit: float) -> NDArray[np.float64]:
    """How far fp32 may move a score: a logit's absolute error is its weight's relative error."""
    underflow = 1e-30
    finite = np.nan_to_num(scores, posinf=0, neginf=0)
    return np.asarray(2.0**-19 * (8 + largest_logit) * finite + underflow)


def close_calls(scores: ArrayLike, topk: int, largest_logit: float) -> NDArray[np.bool_]:
    """The rows whose choice rounding may change. An exact tie is no close call: it has a rule."""
    scores = np.asarray(scores, np.float64)
    if scores.shape[-1] <= topk:
        return np.zeros(scores.shape[:-1], np.bool_)
    ranked = -np.sort(-scores, axis=-1)
    last_in, first_out = ranked[..., topk - 1, None], ranked[..., topk, None]
    error = score_error(last_in, largest_logit)
    near = (scores != last_in) & (scores >= last_in - error) & (scores <= last_in + error)
    return np.asarray((near & (first_out >= last_in - error)).any(axis=-1))


def select(q: ArrayLike, k: ArrayLike, config: "Config", **options: Any) -> NDArray[np.int32]:
    """[kv_heads, rows, topk]. The options are those of `selection_scores`."""
    return choose(selection_scores(q, k, config, **options), config.topk)


def _attend_sequence(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    blocks: NDArray[Any],
    positions: NDArray[np.int64],
    block: int,
    real: NDArray[np.bool_],
    scale: float | None,
) -> Result:
    (queries, heads, head_dim), (keys, kv_heads, channels) = q.shape, v.shape
    group, key = heads // kv_heads, np.arange(keys)

    def mask(entry: int, kv_head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        lists = blocks[kv_head % len(blocks), rows // group]
        listed = (lists[:, :, None] == np.arange(-(-keys // block))).any(axis=1)
        seen = real & (key <= positions[rows // group, None])
        return np.asarray(listed[:, key // block] & seen)

    # The heads of a group share their keys, so they pass as further queries of one head.
    folded = q.reshape(queries, kv_heads, group, head_dim).swapaxes(1, 2)
    out, lse = masked(
        folded.reshape(1, -1, kv_heads, head_dim), k[None], v[None], mask, scale=scale
    )
    out = out.reshape(queries, group, kv_heads, channels).swapaxes(1, 2)
    lse = lse.reshape(kv_heads, queries, group).swapaxes(1, 2)
    return Result(out.reshape(queries, heads, channels), lse.reshape(heads, queries))


def attend(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    blocks: ArrayLike,
    config: "Config",
    *,
    key_mask: ArrayLike | None = None,
    scale: float | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_k: ArrayLike | None = None,
    rows: ArrayLike | None = None,
) -> Result:
    """out is [rows, heads, channels] and lse [heads, rows]. `blocks`: [kv_heads or 1, rows, n]."""
    q, k, v, blocks = np.asarray(q), np.asarray(k), np.asarray(v), np.asarray(blocks)
    chosen, sequences = _sequences(q, k, cu_seqlens_q, cu_seqlens_k, rows)
    out = np.zeros((len(chosen), q.shape[1], v.shape[2]))
    lse = np.full((q.shape[1], len(chosen)), -np.inf)
    real = np.ones(len(k), np.bool_) if key_mask is None else np.asarray(key_mask)
    for _, keys, slots, positions in sequences:
        own = q[chosen[slots]], k[keys], v[keys], blocks[:, slots]
        out[slots], lse[:, slots] = _attend_sequence(
            *own, positions, config.block, real[keys], scale
        )
    return Result(out, lse)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    config: "Config",
    *,
    compressed: tuple[ArrayLike, ArrayLike] | None = None,
    **options: Any,
) -> Result:
    """The options are those of `attend`."""
    blocks = select(q, k, config, compressed=compressed, **options)
    bounds = (options.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "rows"))
    every = np.arange(-(-config.dense_len // config.block))
    blocks = np.pad(blocks, ((0, 0), (0, 0), (0, len(every))), constant_values=-1)
    for _, keys, slots, _ in _sequences(np.asarray(q), np.asarray(k), *bounds)[1]:
        if keys.stop - keys.start < config.dense_len:
            blocks[:, slots, config.topk :] = every
    return attend(q, k, v, blocks, config, **options)


def _unpage(pages: NDArray[Any], table_row: NDArray[Any], length: int) -> NDArray[Any]:
    page, slot = np.divmod(np.arange(length), pages.shape[1])
    return np.asarray(pages[table_row[page], slot])


def _homes(
    table_row: NDArray[Any], ends: NDArray[Any], page_size: int, config: "Config"
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The pages and slots of the compressed keys whose windows end at these positions."""
    return table_row[ends // page_size], ends % page_size // config.stride


def update_compressed(
    cache: Sequence[ArrayLike],
    page_table: ArrayLike,
    starts: ArrayLike,
    lengths: ArrayLike,
    config: "Config",
) -> NDArray[np.float64]:
    """What `update_compressed_` leaves in the last of the cache's k, v and compressed."""
    k, compressed = np.asarray(cache[0]), np.array(cache[2], np.float64)
    for table_row, start, length in zip(
        *map(np.asarray, (page_table, starts, lengths)), strict=True
    ):
        means = _means(_unpage(k, table_row, length), config)
        ends = np.arange(config.kernel - 1, length, config.stride)
        fresh = ends >= start
        compressed[_homes(table_row, ends[fresh], k.shape[1], config)] = means[fresh]
    return compressed


def decode(
    q: ArrayLike,
    cache: Sequence[ArrayLike],
    page_table: ArrayLike,
    lengths: ArrayLike,
    config: "Config",
    *,
    scale: float | None = None,
) -> Result:
    """out is [batch, new tokens, heads, channels] and lse [batch, heads, new tokens]."""
    q, page_table, lengths = np.asarray(q), np.asarray(page_table), np.asarray(lengths)
    k, v, compressed = map(np.asarray, cache)
    batch, new_tokens, heads, _ = q.shape
    out = np.zeros((batch, new_tokens, heads, v.shape[3]))
    lse = np.full((batch, heads, new_tokens), -np.inf)
    for entry in np.flatnonzero(lengths):
        table_row, length = page_table[entry], lengths[entry]
        ends = np.arange(config.kernel - 1, length, config.stride)
        means = compressed[_homes(table_row, ends, k.shape[1], config)]
        keys, values = _unpage(k, table_row, length), _unpage(v, table_row, length)
        out[entry], lse[entry] = attention(
            q[entry], keys, values, config, compressed=(means, [0, len(means)]), scale=scale
        )
    return Result(out, lse)
