"""flash-attn 2's function for decoding. It checks all its arguments before it writes the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from ._alibi import check_slopes
from ._attention import check_groups, check_heads, check_shape, check_tensor, unsupported
from ._flash import check_indices, engine_options
from ._kv_cache import Cache, Rotary, append, attend_to_cache

_OPERATION = "flash_attn_with_kvcache"


def _checked_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
) -> Cache:
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(_OPERATION, name, tensor, q)
    check_shape(_OPERATION, "q", q, "batch", "tokens", "heads", "head_dim")
    check_shape(_OPERATION, "k_cache", k_cache, "batch or pages", "tokens", "heads", "head_dim")
    check_shape(_OPERATION, "v_cache", v_cache, *k_cache.shape)
    check_heads(_OPERATION, q=q, k_cache=k_cache, v_cache=v_cache)
    check_groups(_OPERATION, "k_cache", k_cache.shape[2], q.shape[2])
    batch, entries = q.shape[0], k_cache.shape[0]
    if block_table is not None:
        check_indices(_OPERATION, "block_table", block_table, q, batch, "pages")
        return Cache(k_cache, v_cache, block_table)
    if entries < (batch if cache_batch_idx is None else min(batch, 1)):
        raise ValueError(f"{_OPERATION}: k_cache holds {entries} sequences, but q has {batch}")
    if cache_batch_idx is not None:
        check_indices(_OPERATION, "cache_batch_idx", cache_batch_idx, q, batch)
        return Cache(k_cache, v_cache, cache_batch_idx[:, None])
    return Cache(k_cache, v_cache, None)


def _check_new_tokens(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> None:
    check_tensor(_OPERATION, "k", k, q)
    check_tensor(_OPERATION, "v", v, q)
    check_shape(_OPERATION, "k", k, q.shape[0], "tokens", *cache.k.shape[2:])
    check_shape(_OPERATION, "v", v, *k.shape)
    check_heads(_OPERATION, q=q, k=k, v=v)


def _checked_rotary(
    q: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, options: dict[str, Any]
) -> Rotary:
    check_tensor(_OPERATION, "rotary_cos", cos, q)
    check_tensor(_OPERATION, "rotary_sin", sin, q)
    check_shape(_OPERATION, "rotary_cos", cos, "positions", "rotary_dim / 2")
    check_shape(_OPERATION, "rotary_sin", sin, *cos.shape)
    if 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"{_OPERATION}: rotary_cos turns {2 * cos.shape[1]} channels, "
            f"but a head has {q.shape[3]}"
        )
    queries_advance = options["causal"] or options["window"] != (-1, -1)
    return Rotary((cos, sin), "adjacent" if interleaved else "half", queries_advance)


def _longest(cache: Cache, queries: int, new: int, rotary: Rotary | None) -> int:
    """The most tokens that a sequence may hold before the call."""
    if rotary is None:
        return cache.capacity - new
    rotated = max(new, queries if rotary.queries_advance else 1)
    return min(cache.capacity - new, rotary.tables[0].shape[0] - rotated)


def _bad_length(name: str, length: int, longest: int) -> ValueError:
    return ValueError(
        f"{_OPERATION}: {name} is {length}, but must be from 0 to {longest}, so that it and any "
        "new tokens fit the cache, block_table and rotary_cos"
    )


def _checked_lengths(cache_seqlens: int | Tensor, q: Tensor, longest: int) -> Tensor:
    if longest < 0:
        raise ValueError(
            f"{_OPERATION}: the cache, block_table or rotary_cos is {-longest} tokens too short "
            "for the new tokens alone"
        )
    if isinstance(cache_seqlens, Tensor):
        check_indices(_OPERATION, "cache_seqlens", cache_seqlens, q, q.shape[0])
        return cache_seqlens
    length = _checks.integer(_OPERATION, "cache_seqlens", cache_seqlens, 0)
    if length > longest:
        raise _bad_length("cache_seqlens", length, longest)
    return q.new_full((q.shape[0],), length, dtype=torch.int64)


def _refuse_bad_values(
    cache: Cache, table_name: str, lengths: Tensor, longest: int, new: int, reach: int
) -> None:
    """`reach` counts the last keys of a sequence that the call reads or writes."""
    for entry, length in enumerate(lengths.tolist()):
        if not 0 <= length <= longest:
            raise _bad_length(f"cache_seqlens[{entry}]", length, longest)
        end = length + new
        if cache.table is None or end == 0:
            continue
        page_count, page_size = cache.k.shape[:2]
        columns = slice(max(end - reach, 0) // page_size, (end - 1) // page_size + 1)
        for page in cache.table[entry, columns].tolist():
            if not 0 <= page < page_count:
                raise ValueError(
                    f"{_OPERATION}: {table_name} holds {page} for sequence {entry}, "
                    f"but must be from 0 to {page_count - 1}"
                )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store k and v at position `cache_seqlens` of the caches, then attend to the caches.

    Rotary tables turn the stored keys and the queries; q and k themselves do not change. The engine
    chooses its own splits, whatever `num_splits` says. Returns out, or (out, log-sum-exp).
    """
    options = engine_options(
        _OPERATION, softmax_scale, causal, window_size, softcap, return_softmax_lse
    )
    _checks.integer(_OPERATION, "num_splits", num_splits, -(2**63))
    for name, given in (
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),
        ("alibi_slopes", alibi_slopes),
    ):
        if given is not None and block_table is not None:
            raise unsupported(_OPERATION, f"{name} with block_table")
    cache = _checked_cache(q, k_cache, v_cache, cache_batch_idx, block_table)
    if cache_leftpad is not None:
        check_indices(_OPERATION, "cache_leftpad", cache_leftpad, q, q.shape[0])
    if alibi_slopes is not None:
        check_slopes(_OPERATION, alibi_slopes, q, options)

    new, rotary = 0, None
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError(f"{_OPERATION}: appending needs all of k, v and cache_seqlens")
        _check_new_tokens(q, k, v, cache)
        new = k.shape[1]
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError(f"{_OPERATION}: rotating needs all of rotary_cos, rotary_sin and k")
        rotary = _checked_rotary(q, rotary_cos, rotary_sin, rotary_interleaved, options)
    longest = _longest(cache, q.shape[1], new, rotary)
    lengths = _checked_lengths(longest if cache_seqlens is None else cache_seqlens, q, longest)
    if q.is_cpu and not torch.compiler.is_compiling():  # elsewhere the kernels report these
        left = options["window"][0]
        reach = cache.capacity if left < 0 else max(q.shape[1] + left, new)
        table_name = "cache_batch_idx" if block_table is None else "block_table"
        _refuse_bad_values(cache, table_name, lengths, longest, new, reach)

    if k is not None and v is not None:
        q, lengths = append(cache, q, k, v, lengths, longest, rotary)
    out, lse = attend_to_cache(q, cache, lengths, cache_leftpad, alibi_slopes, options)
    return out if lse is None else (out, lse)
