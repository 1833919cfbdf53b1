"""Layers of a transformers cache that hold a `topk.PagedCache`.

A step writes its own keys and compresses the windows that they complete, and touches no others.
"""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from ... import topk
from ._cache import PagedLayer, StaticPagedLayer
from ._layout import Layout, can_wait_for

MAX_KEYS = 2_000_000  # that a row of topk.decode's page table may cover


class TopkLayer(PagedLayer):
    """A row's real tokens are packed at the start of its page."""

    def __init__(self, like: torch.Tensor, config: topk.Config, capacity: int) -> None:
        self.config, self.block = config, config.block
        self.most_reserved = MAX_KEYS - config.block
        super().__init__(like, like, capacity)

    def _allocate_beside(self) -> None:
        batch, capacity, *heads = self.k.shape
        self.compressed = self.k.new_empty(batch, capacity // self.config.stride, *heads)
        self.real = self.k.new_zeros(batch, capacity, dtype=torch.bool)

    def _contents(self) -> tuple[torch.Tensor, ...]:
        return self.k, self.v, self.compressed, self.real

    @property
    def pages(self) -> topk.PagedCache:
        return topk.PagedCache(self.k, self.v, self.compressed)

    def serves(self, config: topk.Config) -> bool:
        return (config.kernel, config.stride) == (self.config.kernel, self.config.stride)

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


class StaticTopkLayer(TopkLayer, StaticPagedLayer):
    pass


def paged_layer(
    cache: Cache, index: int, like: torch.Tensor, layout: Layout, config: topk.Config
) -> TopkLayer:
    """The cache's layer `index`, converted first if it is not ready for these keys."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    if isinstance(layer, TopkLayer) and layer.serves(config) and len(layer.k) == len(like):
        # The layers move together, so one of them can do the waiting.
        if index == 0:
            layer.require_same_past(layout)
        return layer
    converted: TopkLayer = _convert(cache, index, like, layout, config)
    return converted


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _convert(
    cache: Any, index: int, like: torch.Tensor, layout: Layout, config: topk.Config
) -> TopkLayer:
    if cache.offloading:
        raise ValueError("enable_topk: the cache is offloaded, but must stay with the model")
    while len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    old = cache.layers[index]
    # MiniCPM4's layer adds only its own compressed keys to a dynamic one.
    is_plain = (
        type(old) in (DynamicLayer, StaticLayer) or type(old).__name__ == "InfLLMv2CacheLayer"
    )
    if not is_plain and not isinstance(old, PagedLayer):
        raise ValueError(
            f"enable_topk: the cache has a {type(old).__name__}, "
            "but must be a plain DynamicCache or StaticCache"
        )
    past = int(old.get_seq_length())
    if past and isinstance(old, TopkLayer):
        old.require_same_past(layout)

    if old.is_compileable:
        layer: TopkLayer = StaticTopkLayer(like, config, old.max_cache_len)
    else:
        layer = TopkLayer(like, config, past)
    if past:
        k, v = (x[:, :, :past].transpose(1, 2) for x in (old.keys, old.values))
        layer.append(k, v, layout.of_past(past))
    cache.layers[index] = layer
    return layer
