"""What the cache layers of top-k and adaptive attention share: one page for each row.

A step writes its own keys in place, where a stock dynamic layer copies all of them.
"""

import sys
from abc import abstractmethod
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicLayer


def _stock_length_after_crop(length: int, count: int) -> int:
    """A positive count is the length to keep in transformers 5.17, and an error in later ones."""
    layer, nothing = DynamicLayer(), torch.empty(1, 1, length, 1, device="meta")
    layer.update(nothing, nothing)
    layer.crop(count)
    return layer.get_seq_length()


class PagedLayer(CacheLayerMixin):
    """Stands in for a `DynamicLayer`. Its pages grow in steps, so few tokens cause a copy."""

    is_sliding = False
    is_croppable = True
    is_initialized = True
    block: int  # a page holds a multiple of this
    most_reserved = sys.maxsize  # columns

    def __init__(self, k: torch.Tensor, v: torch.Tensor, capacity: int) -> None:
        """k and v are any [batch, tokens, kv_heads, head_dim] like those to come."""
        self.columns: Any = 0
        self._allocate(k, v, len(k), capacity)

    @abstractmethod
    def _allocate_beside(self) -> None:
        """What the method of attention keeps beside new `k` and `v`."""

    @abstractmethod
    def _contents(self) -> tuple[torch.Tensor, ...]:
        """The tensors that move with the rows, and keep a prefix when the pages grow."""

    def _allocate(self, k: torch.Tensor, v: torch.Tensor, batch: int, capacity: int) -> None:
        capacity += -capacity % self.block
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.k, self.v = (x.new_empty(batch, capacity, *x.shape[2:]) for x in (k, v))
            self._allocate_beside()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _grow(self, columns: int) -> None:
        held = self._contents()
        roomy = min(columns + columns // 8 + 256, self.most_reserved)
        self._allocate(self.k, self.v, len(self.k), max(columns, roomy))
        for new, old in zip(self._contents(), held, strict=True):
            new[tuple(map(slice, old.shape))] = old

    def get_seq_length(self) -> Any:
        return self.columns

    def get_max_length(self) -> int:
        return -1

    def get_max_cache_shape(self) -> int:
        """Its name in transformers 4.56, which MiniCPM4's own code was written for."""
        return self.get_max_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def reset(self) -> None:
        self.columns *= 0  # in place, if it is a tensor

    def crop(self, tokens_to_remove: int) -> None:
        """Drops as many tokens as a negative count says, or all that there are."""
        count = int(tokens_to_remove)
        if count > 0:
            count = _stock_length_after_crop(int(self.columns), count) - int(self.columns)
        self._drop(-count)

    def _drop(self, tokens: int) -> None:
        self.columns = max(self.columns - tokens, 0)

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.arange(len(self.k), device=self.k.device)[indices]
        held = self._contents()
        self._allocate(self.k, self.v, len(rows), self.k.shape[1])
        for new, old in zip(self._contents(), held, strict=True):
            torch.index_select(old, 0, rows, out=new)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx.to(self.k.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.k)).repeat_interleave(repeats))


class StaticPagedLayer(PagedLayer):
    """Stands in for a `StaticLayer`: a step changes no shape, address or Python value."""

    is_compileable = True

    def __init__(self, k: torch.Tensor, v: torch.Tensor, capacity: int) -> None:
        super().__init__(k, v, capacity)
        self.max_cache_len = capacity
        with torch.inference_mode(False):
            self.columns = k.new_zeros((), dtype=torch.int64)
        torch._dynamo.mark_static_address(self.columns)

    def _allocate(self, k: torch.Tensor, v: torch.Tensor, batch: int, capacity: int) -> None:
        super()._allocate(k, v, batch, capacity)
        for value in vars(self).values():
            if isinstance(value, torch.Tensor):
                torch._dynamo.mark_static_address(value)

    def _drop(self, tokens: int) -> None:
        self.columns.sub_(tokens).clamp_(min=0)

    @property
    def batch_size(self) -> int:
        return len(self.k)

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0
