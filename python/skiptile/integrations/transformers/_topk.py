"""Switches a model's attention layers to top-k attention, and back."""

from typing import Any, NamedTuple

import torch
import transformers
from torch.utils.hooks import RemovableHandle

from ... import topk
from ._arguments import cache_parameter, not_understood
from ._attention import attend
from ._layout import make_layout
from ._models import WITH_TOPK, attention_layers, unshare_configs

IMPLEMENTATION = "skiptile_topk"

transformers.AttentionInterface.register(IMPLEMENTATION, attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, make_layout)


class _Enabled(NamedTuple):
    config: topk.Config
    cache_name: str
    hook: RemovableHandle
    previous_implementation: str


def supported_layers(model: torch.nn.Module, config: topk.Config) -> dict[Any, str]:
    """The attention layers, each with the name under which it takes its cache."""
    layers = attention_layers("enable_topk", model, WITH_TOPK)
    for layer in layers:
        require_support(layer, config)
    return {layer: cache_parameter("enable_topk", layer) for layer in layers}


def enable(model: torch.nn.Module, layers: dict[Any, str], config: topk.Config) -> None:
    unshare_configs(model)
    for layer, cache_name in layers.items():
        hook = layer.register_forward_pre_hook(_pass_cache_to_attention, with_kwargs=True)
        layer._skiptile_topk = _Enabled(config, cache_name, hook, layer.config._attn_implementation)
    for layer in layers:
        layer.config._attn_implementation = IMPLEMENTATION


def disable(model: Any) -> None:
    for layer in model.modules():
        if enabled := vars(layer).pop("_skiptile_topk", None):
            enabled.hook.remove()
            if layer.config._attn_implementation == IMPLEMENTATION:
                layer.config._attn_implementation = enabled.previous_implementation


def require_support(layer: Any, config: topk.Config) -> None:
    kinds = getattr(layer.config, "layer_types", None)
    window = getattr(layer.config, "sliding_window", None)
    if kinds[layer.layer_idx] != "full_attention" if kinds else window is not None:
        raise ValueError(
            f"enable_topk: layer {layer.layer_idx} has a sliding window of {window} tokens, "
            "but every layer must have full attention"
        )
    # The kernels know their own limits, and state them even for a call with no tokens.
    device = next((each.device for each in layer.parameters() if each.is_cuda), "cpu")
    q, k = (
        torch.empty(0, heads, layer.head_dim, dtype=torch.bfloat16, device=device)
        for heads in (layer.num_key_value_groups, 1)
    )
    try:
        topk.attention(q, k, k, config)
    except ValueError as error:
        raise ValueError(f"enable_topk: {str(error).removeprefix('topk.attention: ')}") from None


def _pass_cache_to_attention(
    layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Only the attention function can write the cache, since it alone is told of the padding."""
    if layer.config._attn_implementation != IMPLEMENTATION:
        raise ValueError(
            f"enable_topk: the model was since set to {layer.config._attn_implementation} "
            "attention; call disable(model) first"
        )
    config, cache_name, *_ = layer._skiptile_topk
    cache = keywords.get(cache_name)
    if any(isinstance(argument, transformers.Cache) for argument in arguments):
        raise ValueError(f"enable_topk: a layer got its cache by position, but needs {cache_name}=")
    if cache is not None and not isinstance(cache, transformers.Cache):
        raise not_understood("enable_topk", f"the cache is a {type(cache).__name__}")
    # Under another name, the stock layer might write the cache itself.
    for name, value in keywords.items():
        if name != cache_name and isinstance(value, transformers.Cache):
            raise not_understood("enable_topk", f"a layer got a cache as {name}")
    return arguments, {**keywords, cache_name: None, "topk_cache": cache, "topk_config": config}
