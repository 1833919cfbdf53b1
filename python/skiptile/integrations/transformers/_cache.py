"""Layers of a transformers cache that hold a `topk.PagedCache`, with one page for each row.

A step writes its own keys and compresses the windows that they complete, and touches no others.
"""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, StaticLayer

from ... import topk
from ._layout import Layout, can_wait_for

MAX_KEYS = 2_000_000  # that a row of topk.decode's page table may cover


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

    def __init__(self, like: torch.Tensor, config: topk.Config, capacity: int) -> None:
        """`like` is any [batch, tokens, kv_heads, head_dim] of the keys' dtype and device."""
        self.config = config
        self.columns: Any = 0
        self._allocate(like, len(like), capacity)

    def _allocate(self, like: torch.Tensor, batch: int, capacity: int) -> None:
        capacity += -capacity % self.config.block
        sizes = capacity, capacity, capacity // self.config.stride
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            k, v, compressed = (like.new_empty(batch, size, *like.shape[2:]) for size in sizes)
            self.real = like.new_zeros(batch, capacity, dtype=torch.bool)
        self.k, self.v, self.compressed = k, v, compressed

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        return self.k, self.v, self.compressed, self.real

    @property
    def pages(self) -> topk.PagedCache:
        return topk.PagedCache(self.k, self.v, self.compressed)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _grow(self, columns: int) -> None:
        held = self._tensors()
        roomy = min(columns + columns // 8 + 256, MAX_KEYS - self.config.block)
        self._allocate(self.k, len(self.k), max(columns, roomy))
        for new, old in zip(self._tensors(), held, strict=True):
            new[:, : old.shape[1]] = old

    def append(self, k: torch.Tensor, v: torch.Tensor, layout: Layout) -> None:
        """k and v are [batch, new columns, kv_heads, head_dim]."""
        columns = layout.real.shape[1]
        if columns > self.k.shape[1]:
            self._grow(columns)
        self.k[layout.batch_index, layout.slots] = k
        self.v[layout.batch_index, layout.slots] = v
        self.real[:, :columns] = layout.real
        self.columns += k.shape[1]
        topk.update_compressed_(
            self.pages, layout.batch_index, layout.starts, layout.lengths, self.config
        )

    def require_same_past(self, layout: Layout) -> None:
        """Padding was never stored, and stored tokens cannot be hidden."""
        if can_wait_for(self.real):
            past = int(self.columns)
            if not torch.equal(self.real[:, :past], layout.real[:, :past]):
                raise ValueError(
                    "enable_topk: attention_mask must begin with the mask of the "
                    f"{len(self.real)} x {past} tokens in the cache, but differs from it"
                )

    def _in_columns(self, slotted: torch.Tensor) -> torch.Tensor:
        real = self.real[:, : int(self.columns), None, None]
        gathered = slotted.take_along_dim((real.cumsum(1) - 1).clamp(min=0), dim=1)
        return gathered.masked_fill(~real, 0).transpose(1, 2)

    @property
    def keys(self) -> torch.Tensor:  # type: ignore[override]
        """A copy in transformers' layout, with zeros for padding."""
        return self._in_columns(self.k)

    @property
    def values(self) -> torch.Tensor:  # type: ignore[override]
        return self._in_columns(self.v)

    def update(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(
            "enable_topk: this cache was filled by top-k attention, and serves no other"
        )

    lazy_initialization = update

    def get_seq_length(self) -> Any:
        return self.columns

    def get_max_length(self) -> int:
        return -1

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
        held = self._tensors()
        self._allocate(self.k, len(rows), self.k.shape[1])
        for new, old in zip(self._tensors(), held, strict=True):
            torch.index_select(old, 0, rows, out=new)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx.to(self.k.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.k)).repeat_interleave(repeats))


class StaticPagedLayer(PagedLayer):
    """Stands in for a `StaticLayer`: a step changes no shape, address or Python value."""

    is_compileable = True

    def __init__(self, like: torch.Tensor, config: topk.Config, capacity: int) -> None:
        super().__init__(like, config, capacity)
        self.max_cache_len = capacity
        with torch.inference_mode(False):
            self.columns = like.new_zeros((), dtype=torch.int64)
        torch._dynamo.mark_static_address(self.columns)

    def _allocate(self, like: torch.Tensor, batch: int, capacity: int) -> None:
        super()._allocate(like, batch, capacity)
        for tensor in self._tensors():
            torch._dynamo.mark_static_address(tensor)

    def _drop(self, tokens: int) -> None:
        self.columns.sub_(tokens).clamp_(min=0)

    @property
    def batch_size(self) -> int:
        return len(self.k)

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0


def paged_layer(
    cache: Cache, index: int, like: torch.Tensor, layout: Layout, config: topk.Config
) -> PagedLayer:
    """The cache's layer `index`, converted first if it is not ready for these keys."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    if isinstance(layer, PagedLayer) and layer.config == config and len(layer.k) == len(like):
        # The layers move together, so one of them can do the waiting.
        if index == 0:
            layer.require_same_past(layout)
        return layer
    converted: PagedLayer = _convert(cache, index, like, layout, config)
    return converted


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _convert(
    cache: Any, index: int, like: torch.Tensor, layout: Layout, config: topk.Config
) -> PagedLayer:
    if cache.offloading:
        raise ValueError("enable_topk: the cache is offloaded, but must stay with the model")
    while len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    old = cache.layers[index]
    if type(old) not in (DynamicLayer, StaticLayer, PagedLayer, StaticPagedLayer):
        raise ValueError(
            f"enable_topk: the cache has a {type(old).__name__}, "
            "but must be a plain DynamicCache or StaticCache"
        )
    past = int(old.get_seq_length())
    if past and isinstance(old, PagedLayer):
        old.require_same_past(layout)

    if old.is_compileable:
        layer: PagedLayer = StaticPagedLayer(like, config, old.max_cache_len)
    else:
        layer = PagedLayer(like, config, past)
    if past:
        k, v = (x[:, :, :past].transpose(1, 2) for x in (old.keys, old.values))
        layer.append(k, v, layout.of_past(past))
    cache.layers[index] = layer
    return layer
