"""Layers of a transformers cache that hold an `adaptive.PagedCache`.

They keep transformers' columns, padding included, so any attention can read them.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, StaticLayer

from ... import adaptive
from .._adaptive import takes_head_sizes
from ._cache import PagedLayer, StaticPagedLayer
from ._call import HALVES


class SketchedLayer(PagedLayer):
    block = 64
    # What `update` returned, until attention takes it. Left here, it would be a graph's output.
    handed_out: tuple[torch.Tensor, torch.Tensor] | None = None

    def _allocate_beside(self) -> None:
        self.sketch, self.device = adaptive.new_sketch(self.k), self.k.device
        self.pages = adaptive.PagedCache(self.k, self.v, self.sketch)
        self.page_table = torch.arange(len(self.k), dtype=torch.int32, device=self.device)[:, None]
        self.lengths = self.page_table.new_zeros(len(self.k))
        self.handed_out = None

    def _contents(self) -> tuple[torch.Tensor, ...]:
        return self.k, self.v, self.sketch

    def _held(self, pages: torch.Tensor) -> torch.Tensor:
        """With heads first. The host bounds a step, so this is one view and not two."""
        batch, _, heads, channels = pages.shape
        shape = batch, heads, self.get_mask_sizes(0)[0], channels
        return pages.as_strided(shape, (pages.stride(0), channels, heads * channels, 1))

    @property
    def keys(self) -> torch.Tensor:  # type: ignore[override]
        return self._held(self.k)

    @property
    def values(self) -> torch.Tensor:  # type: ignore[override]
        return self._held(self.v)

    def _start_of(self, k: torch.Tensor, v: torch.Tensor) -> int | torch.Tensor:
        """The column at which these new tokens go, with room made for them."""
        start: int = self.columns
        if not start:  # after `reset`, any batch may come
            self._allocate(k.transpose(1, 2), v.transpose(1, 2), len(k), 0)
        if start + k.shape[2] > self.k.shape[1]:
            self._grow(start + k.shape[2])
        return start

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = key_states, value_states
        start = self._start_of(k, v)
        dtype = self.k.dtype
        if k.dtype != dtype or v.dtype != dtype:  # autocast began or ended
            k, v = k.to(dtype), v.to(dtype)
        adaptive._append_(self.pages, k, v, start, self.lengths)
        self.columns += k.shape[2]
        self.handed_out = self._held(self.k), self._held(self.v)
        return self.handed_out

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """It is made from a layer that was initialised."""


# Some models ask which of the stock classes a layer is.
class DynamicSketchedLayer(SketchedLayer, DynamicLayer):
    pass


class StaticSketchedLayer(SketchedLayer, StaticPagedLayer, StaticLayer):  # type: ignore[override]
    def _allocate_beside(self) -> None:
        super()._allocate_beside()
        # Stock attention multiplies the unwritten columns by zero, so they must be finite.
        self.k.zero_()
        self.v.zero_()

    @property
    def cumulative_length(self) -> torch.Tensor:  # type: ignore[override]
        columns: torch.Tensor = self.columns
        return columns

    def _start_of(self, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """A page is a little longer than the cache, but overflowing either is a bad value."""
        fits = self.columns <= self.max_cache_len - k.shape[2]
        return torch.where(fits, self.columns, self.k.shape[1])


def needs_sketch(layer: Any, keys: int) -> bool:
    """Whether it is a plain layer that may hold more than `keys`, of a kind that `decode` takes."""
    if type(layer) is DynamicLayer:
        return layer.get_seq_length() > keys and _can_decode(layer.keys, layer.values)
    if type(layer) is StaticLayer and layer.is_initialized:
        return layer.max_cache_len > keys and _can_decode(layer.keys, layer.values)
    return False


def _can_decode(k: Any, v: Any) -> bool:
    dtypes = HALVES if k.is_cuda else (*HALVES, torch.float32)
    if k.ndim != 4 or k.shape[:3] != v.shape[:3] or k.dtype != v.dtype or k.dtype not in dtypes:
        return False
    return takes_head_sizes(k, v)


def sketched(stock: Any) -> SketchedLayer:
    """A layer with the tokens of a stock one."""
    past = int(stock.get_seq_length())
    k, v = (x.transpose(1, 2) for x in (stock.keys, stock.values))
    layer: SketchedLayer
    if stock.is_compileable:
        layer = StaticSketchedLayer(k, v, stock.max_cache_len)
    else:
        layer = DynamicSketchedLayer(k, v, 0)
    layer.update(stock.keys[:, :, :past], stock.values[:, :, :past])
    layer.handed_out = None
    return layer
