"""Stops a model's indexer before its scores, whose memory grows as tokens squared.

transformers has no extension point there, so this wraps the classes. The indexer's own code still
makes its queries and keys and caches them. Under any other attention the wrappers do nothing.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import transformers
from torch.overrides import TorchFunctionMode

from ... import topk
from ..._after_import import after_import
from ._arguments import not_understood

ARGUMENT = "skiptile_index"  # a layer hands its keywords to its indexer, and then to its attention
MAX_BLOCKS = 512  # of topk.select_indexed


@dataclass
class Index:
    """What a layer's indexer would have scored."""

    config: topk.Config
    q: Any = None  # [batch, queries, heads, head_dim]
    k: Any = None  # [batch, keys, head_dim]
    counts: Any = None  # transformers' running count of real tokens: [batch, 1 + columns]


class _Family(NamedTuple):
    rule: Callable[[Any], topk.Config]
    has_heads_first: bool
    no_choice: Callable[[torch.Tensor], Any]  # a result from which the layer builds no square mask


def _minimax_rule(indexer: Any) -> topk.Config:
    local = min(indexer.local_blocks, indexer.topk_blocks)
    return topk.Config(1, 1, indexer.block_size, indexer.topk_blocks, 0, local, indexer="logit")


def _qwen_rule(indexer: Any) -> topk.Config:
    run = indexer.compress_ratio
    return topk.Config(run, run, run, indexer.token_budget // run, 0, 0, indexer="relu")


_MINIMAX = _Family(_minimax_rule, True, lambda x: (None, None))
_QWEN = _Family(_qwen_rule, False, lambda x: x.new_empty(len(x), 0, 0, dtype=torch.int64))
_CLASSES = {
    "minimax_m3_vl": ("MiniMaxM3VLAttention", "MiniMaxM3VLIndexer", _MINIMAX),
    "qwen4": ("Qwen4TextAttention", "Qwen4TextQSAIndexer", _QWEN),
    "qwen4_exp": ("Qwen4ExpTextAttention", "Qwen4ExpTextQSAIndexer", _QWEN),
    "qwen4_moe": ("Qwen4MoeTextAttention", "Qwen4MoeTextQSAIndexer", _QWEN),
}


def intercept_for(*implementations: str) -> None:
    if not hasattr(transformers.Cache, "update_compressed_states"):
        return  # in older releases each indexer has a cache and a mask of its own kind
    for name in _CLASSES:
        wrap = functools.partial(_wrap_classes, name, implementations)
        after_import(f"transformers.models.{name}.modeling_{name}", wrap)


def _wrap_classes(name: str, implementations: Collection[str], module: ModuleType) -> None:
    layer_name, indexer_name, family = _CLASSES[name]
    layer, indexer = getattr(module, layer_name), getattr(module, indexer_name)
    layer.forward = _with_index(layer.forward, family, implementations)
    indexer.forward = _until_scores(indexer.forward, family)


def _with_index(
    forward: Callable[..., Any], family: _Family, implementations: Collection[str]
) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapper(layer: Any, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if layer.config._attn_implementation in implementations and layer.indexer is not None:
            config = family.rule(layer.indexer)
            # The others keep the model's indexer, whose choice exact attention takes as a mask.
            is_packed = keywords.get("cu_seq_lens_q") is not None
            if not is_packed and config.topk <= MAX_BLOCKS:
                keywords[ARGUMENT] = Index(config)
        return forward(layer, hidden_states, *arguments, **keywords)

    return wrapper


class _KeyRecorder:
    """Stands in for the cache, and gives the indexer one key, so that nothing grows with them."""

    def __init__(self, cache: Any, index: Index) -> None:
        self.cache, self.index = cache, index

    def get_compression_tail(self, *arguments: Any) -> Any:
        return None if self.cache is None else self.cache.get_compression_tail(*arguments)

    def update_compressed_states(self, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.cache is not None:
            keys = self.cache.update_compressed_states(keys, *arguments, **keywords)
        self.index.k = keys
        return keys[:, :1]


class _ScoresReached(Exception):
    pass


class _QueryRecorder(TorchFunctionMode):
    """The first product after the keys are cached is that of the scores."""

    def __init__(self, index: Index) -> None:
        super().__init__()
        self.index = index

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.matmul and self.index.k is not None:
            self.index.q = args[0].to(self.index.k.dtype)
            raise _ScoresReached
        return function(*args, **(kwargs or {}))


def _until_scores(forward: Callable[..., Any], family: _Family) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapper(indexer: Any, *arguments: Any, **keywords: Any) -> Any:
        index = keywords.pop(ARGUMENT, None)
        if index is None:
            return forward(indexer, *arguments, **keywords)
        names = "hidden_states", "position_embeddings", "attention_mask", "cache"
        keywords.update(zip(names[: len(arguments)], arguments, strict=True))
        keywords["cache"] = _KeyRecorder(keywords.get("cache"), index)
        index.counts = keywords["attention_mask"]
        try:
            with _QueryRecorder(index):
                forward(indexer, **keywords)
        except _ScoresReached:
            if family.has_heads_first:
                index.q = index.q.transpose(1, 2)
            return family.no_choice(index.counts)
        raise not_understood(type(indexer).__name__, "it scores its keys in a way")

    return wrapper
