"""What stands in for the attention mask: where each row's real tokens are.

transformers counts columns, padding included. Blocks must count from a row's first real token, or
a prompt's result would depend on its batch. So each row's real tokens are packed into slots.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function

from ._arguments import FOR_SQUARE_MASKS, refuse_unknown

MAX_DECODE_TOKENS = 64  # of topk.decode


@dataclass(frozen=True)
class Row:
    queries: slice | torch.Tensor  # which of the new columns are real
    length: int


@dataclass(frozen=True)
class Layout:
    """One forward pass. It is worked out once and serves every layer."""

    real: torch.Tensor  # bool [batch, columns], false for padding and beyond the new tokens
    slots: torch.Tensor  # [batch, new columns]
    batch_index: torch.Tensor  # [batch, 1]
    starts: torch.Tensor  # [batch]: the real tokens before this pass
    lengths: torch.Tensor  # [batch]: those after it
    rows: tuple[Row, ...] | None  # None for a decode step, which needs nothing on the host

    # With a static cache, generate() passes a layout back in as the mask, and its rank is read.
    ndim = 0

    def on(self, device: torch.device) -> "Layout":
        """For a model that is spread over several devices."""
        if self.real.device == device:
            return self
        fields = vars(self).items()
        moved: Any = {name: x.to(device) for name, x in fields if isinstance(x, torch.Tensor)}
        rows = self.rows and tuple(
            row if isinstance(row.queries, slice) else Row(row.queries.to(device), row.length)
            for row in self.rows
        )
        return replace(self, **moved, rows=rows)

    def of_past(self, columns: int) -> "Layout":
        """A pass that would have brought the columns before this one's."""
        real, zeros = self.real[:, :columns], torch.zeros_like(self.starts)
        slots = _slots(real, zeros, columns)
        return Layout(real, slots, self.batch_index, zeros, self.starts, None)


def _slots(new: torch.Tensor, starts: torch.Tensor, end: int | torch.Tensor) -> torch.Tensor:
    # A row with padding has fewer tokens than columns, so its last column is a free slot.
    return torch.where(new, starts[:, None] + new.cumsum(1) - 1, end - 1)


def can_wait_for(tensor: torch.Tensor) -> bool:
    """Whether the host may read it: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def make_layout(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor,
    mask_function: Callable[..., Any],
    attention_mask: torch.Tensor | Layout | None,
    device: torch.device,
    kv_offset: int = 0,
    local_size: int | None = None,
    **options: Any,
) -> Layout | None:
    """The function for transformers' mask interface. A static cache's `q_offset` is a tensor."""
    if local_size is not None:
        return None  # Qwen2-MoE asks for a sliding window's mask even if no layer uses it
    refuse_unknown("enable_topk", options, FOR_SQUARE_MASKS)
    if kv_offset:
        raise ValueError(
            f"enable_topk: the cache has dropped {kv_offset} tokens, but must keep all"
        )
    if isinstance(attention_mask, Layout):
        return attention_mask
    columns = torch.arange(kv_length, device=device)
    batch_index = torch.arange(batch_size, device=device)[:, None]
    if mask_function is not causal_mask_function:
        _require_causal(mask_function, batch_index, columns)
    end = q_offset + q_length
    if can_wait_for(columns) and end > kv_length:
        raise ValueError(
            f"enable_topk: the cache or the mask has room for {kv_length} tokens, "
            f"but needs {int(end)}"
        )

    real = (columns < end).expand(batch_size, -1)
    if attention_mask is not None:
        if attention_mask.shape[:-1] != (batch_size,):
            raise ValueError(
                f"enable_topk: attention_mask has shape {list(attention_mask.shape)}, "
                f"but must be [{batch_size}, tokens]"
            )
        missing = kv_length - attention_mask.shape[1]
        real = real & torch.nn.functional.pad(attention_mask, (0, missing))
    new = real.index_select(1, columns[:q_length] + q_offset)
    lengths = real.sum(1)
    starts = lengths - new.sum(1)

    # In decode, a row whose only query is padding repeats its last position, which does no harm.
    decodes = q_length == 1 or (
        q_length <= MAX_DECODE_TOKENS and (attention_mask is None or bool(new.all()))
    )
    rows = None if decodes and kv_length > q_length else _rows(new, lengths)
    return Layout(real, _slots(new, starts, end), batch_index, starts, lengths, rows)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _rows(new: torch.Tensor, lengths: torch.Tensor) -> tuple[Row, ...]:
    rows = []
    for real, length in zip(new.cpu(), lengths.tolist(), strict=True):
        index = real.nonzero()[:, 0]
        first, count = int(real.int().argmax()), len(index)
        unbroken = bool(real[first : first + count].all())
        rows.append(Row(slice(first, first + count) if unbroken else index.to(new.device), length))
    return tuple(rows)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_causal(
    sees: Callable[..., torch.Tensor], batch_index: torch.Tensor, columns: torch.Tensor
) -> None:
    """Under torch.compile, even one plain sequence comes with the rule for packed ones."""
    head, earlier, later = columns[:1], columns[None, :-1], columns[None, 1:]
    if sees(batch_index, head, earlier, later).any():
        raise ValueError("enable_topk: the model asks for attention that is not causal")
    if not sees(batch_index, head, later, earlier).all():
        raise ValueError(
            "enable_topk: position_ids pack several sequences into a row, but each needs its own"
        )
