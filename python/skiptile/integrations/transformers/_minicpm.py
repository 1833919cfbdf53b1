"""Top-k attention in MiniCPM4's own modelling code, which predates the attention interface.

Each layer runs that code's pass for flash attention, whose kernel is a method that can be replaced.
"""

import functools
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from transformers.masking_utils import causal_mask_function

from ... import topk
from ._arguments import not_understood
from ._attention import attend
from ._layout import Layout, make_layout
from ._models import forward_name, restore_forward
from ._topk import require_support

_FLASH_CLASS, _KERNEL = "MiniCPMFlashAttention2", "_flash_attention_forward"


@dataclass(frozen=True)
class _Pass:
    """Stands in for the cache and the mask: the kernel, which knows the padding, stores keys."""

    layout: Layout | None
    cache: transformers.Cache | None
    config: topk.Config
    past: int

    def update(self, k: torch.Tensor, v: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        return k, v

    def get_seq_length(self, *_: Any) -> int:
        return self.past

    get_usable_length = get_seq_length


def decoders(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == "MiniCPMModel"]


def supported_layers(model: torch.nn.Module, config: topk.Config) -> list[Any]:
    layers = [block.self_attn for decoder in decoders(model) for block in decoder.layers]
    for layer in layers:
        if not hasattr(_flash_class(layer), _KERNEL) or not hasattr(layer, "k_proj"):
            raise not_understood("enable_topk", f"{type(layer).__name__} differs from MiniCPM4's")
        if getattr(layer, "use_nope", False):
            raise ValueError("enable_topk: use_nope is set, but blocks are chosen by rotated keys")
        require_support(layer, config)
    return layers


def enable(model: torch.nn.Module, layers: list[Any], config: topk.Config) -> None:
    for decoder in decoders(model):
        # With this set, it hands the padding mask on and builds no square one.
        decoder._skiptile_used_flash = decoder._use_flash_attention_2
        decoder._use_flash_attention_2 = True
    always_sparse = replace(config, dense_len=0)
    for layer in layers:
        forward = functools.partial(_forward, layer, config, always_sparse)
        setattr(layer, forward_name(layer), forward)
        setattr(layer, _KERNEL, functools.partial(_kernel, layer))


def disable(model: torch.nn.Module) -> None:
    for decoder in decoders(model):
        if "_skiptile_used_flash" not in vars(decoder):
            continue
        decoder._use_flash_attention_2 = vars(decoder).pop("_skiptile_used_flash")
        for block in decoder.layers:
            restore_forward(block.self_attn, _forward)
            delattr(block.self_attn, _KERNEL)


def _flash_class(layer: Any) -> Any:
    return getattr(sys.modules[type(layer).__module__], _FLASH_CLASS, None)


def _forward(
    layer: Any,
    config: topk.Config,
    always_sparse: topk.Config,
    /,
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor | None,
    position_ids: torch.Tensor,
    past_key_value: transformers.Cache | None = None,
    output_attentions: bool = False,
    **options: Any,
) -> tuple[torch.Tensor, None, transformers.Cache | None]:
    if output_attentions:
        raise ValueError("enable_topk: output_attentions is set, but the weights are never stored")
    cache, (batch, queries, _) = past_key_value, hidden_states.shape
    past = 0 if cache is None else int(cache.get_seq_length(layer.layer_idx))
    layout = make_layout(
        batch_size=batch,
        q_length=queries,
        kv_length=past + queries,
        q_offset=past,
        mask_function=causal_mask_function,
        attention_mask=None if attention_mask is None else attention_mask.bool(),
        device=hidden_states.device,
    )
    # The model's own code turns sparse for the whole batch when its longest row does.
    is_long = int(position_ids.max()) + 1 >= config.dense_len
    step = _Pass(layout, cache, always_sparse if is_long else config, past)
    out, *_ = _flash_class(layer).forward(
        layer,
        hidden_states,
        attention_mask=step,
        position_ids=position_ids,
        past_key_value=step,
        **options,
    )
    return out, None, cache


def _kernel(
    layer: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: _Pass,
    queries: int,
    dropout: float = 0.0,
) -> torch.Tensor:
    """q, k and v have tokens before heads."""
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    options: Any = {"topk_config": step.config, "topk_cache": step.cache, "dropout": dropout}
    return attend(layer, query, key, value, step.layout, **options)[0]
