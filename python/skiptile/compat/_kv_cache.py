"""A flash-attn cache: where its tokens lie, appending to it, and attention over it.

PyTorch's indexing asserts on a GPU, which ends the CUDA context. So every index is clamped first,
and a sequence that needed it gets a length that the attention kernel skips and reports.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import attention, rope
from ._alibi import dense_with_alibi
from ._attention import attend

_BAD_LENGTH = -1
_NOT_STORED = -1


@dataclass(frozen=True)
class Cache:
    """k and v are [pages, page_size, heads, head_dim]. With no table, sequence i has page i."""

    k: Tensor
    v: Tensor
    table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


@dataclass(frozen=True)
class Rotary:
    tables: tuple[Tensor, Tensor]
    pairing: str
    queries_advance: bool  # or else all of them have the position of the first new key


def _slots(cache: Cache, positions: Tensor) -> Tensor:
    page_count, page_size = cache.k.shape[:2]
    if cache.table is None:
        pages = torch.arange(positions.shape[0], device=positions.device)[:, None]
        return positions.add(pages, alpha=page_size)
    # A bad page stays bad, but cannot overflow into a good slot.
    pages = cache.table.gather(1, positions // page_size).clamp(-2, page_count)
    return (positions % page_size).add(pages, alpha=page_size)


def append(
    cache: Cache,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    longest: int,
    rotary: Rotary | None,
) -> tuple[Tensor, Tensor]:
    """Store k and v after each sequence of 0 to `longest` tokens. Returns q and the new lengths."""
    queries, new = q.shape[1], k.shape[1]
    starts = lengths.clamp(0, longest)
    fits = starts == lengths
    positions = starts[:, None] + torch.arange(new, device=q.device)
    slots = torch.where(fits[:, None], _slots(cache, positions), _NOT_STORED)
    k = k.clone(memory_format=torch.contiguous_format)  # the kernel works in place
    write: dict[str, Any] = {"v": v, "cache": (cache.k, cache.v), "slots": slots}
    no_heads = k.new_empty((k.shape[0], new, 0, k.shape[3]))
    if rotary is None:
        rope.norm_apply_(no_heads, k, None, None, None, None, **write)
        return q, torch.where(fits, starts + new, _BAD_LENGTH)

    q = q.clone(memory_format=torch.contiguous_format)
    together = queries == new and (rotary.queries_advance or queries == 1)
    if not together:
        q_positions = starts[:, None].expand(-1, queries)
        if rotary.queries_advance:
            q_positions = q_positions + torch.arange(queries, device=q.device)
        rope.apply_(q, None, rotary.tables, q_positions, pairing=rotary.pairing)
    with_k = q if together else no_heads
    rope.norm_apply_(
        with_k, k, None, None, rotary.tables, positions, pairing=rotary.pairing, **write
    )
    return q, torch.where(fits, starts + new, _BAD_LENGTH)


def _gathered(cache: Cache, lengths: Tensor, leftpad: Tensor | None) -> tuple[Cache, Tensor]:
    """A copy of each sequence's one page, without its left padding, and the lengths in it."""
    batch = lengths.shape[0]
    page_count, page_size = cache.k.shape[:2]
    fits = lengths <= page_size
    pages = torch.arange(batch, device=lengths.device)[:, None]
    if cache.table is not None:
        pages = cache.table.clamp(0, page_count - 1)
        fits &= (pages == cache.table)[:, 0] | (lengths == 0)
    rows = torch.arange(page_size, device=lengths.device)
    if leftpad is not None:
        skipped = torch.minimum(leftpad, lengths).clamp(0, page_size)
        rows = (rows + skipped[:, None]).clamp(max=page_size - 1)
        lengths = lengths - skipped
    copy = Cache(cache.k[pages, rows], cache.v[pages, rows], None)
    return copy, torch.where(fits, lengths, _BAD_LENGTH)


def attend_to_cache(
    q: Tensor,
    cache: Cache,
    lengths: Tensor,
    leftpad: Tensor | None,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """With `leftpad` or `slopes`, a sequence must have one page."""
    # One call takes a table, a padding mask or a bias, but no two of them.
    if sum(part is not None for part in (cache.table, leftpad, slopes)) > 1:
        cache, lengths = _gathered(cache, lengths, leftpad)
        leftpad = None
    if cache.table is not None:
        return attend(attention.paged, q, cache.k, cache.v, cache.table, lengths, **options)
    k, v, batch = cache.k, cache.v, q.shape[0]
    # Sliced only for reading: Inductor misplaces a written slice of an input that has an offset.
    if k.shape[0] > batch:
        k, v = k[:batch], v[:batch]
    if slopes is not None:
        return dense_with_alibi(q, k, v, slopes, lengths, options)
    mask = None
    if leftpad is not None:
        mask = torch.arange(cache.capacity, device=q.device) >= leftpad[:, None, None, None]
    return attend(attention.dense, q, k, v, key_lengths=lengths, mask=mask, **options)
