"""Switches a model's attention layers to top-k attention, and back."""

import copy
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils.hooks import RemovableHandle

from ... import topk
from ._attention import attend
from ._layout import make_layout
from ._models import WITH_TOPK, attention_layers

IMPLEMENTATION = "skiptile_topk"

transformers.AttentionInterface.register(IMPLEMENTATION, attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, make_layout)


class _Enabled(NamedTuple):
    config: topk.Config
    hook: RemovableHandle
    previous_implementation: str


def enable(model: torch.nn.Module, config: topk.Config) -> None:
    layers = attention_layers("enable_topk", model, WITH_TOPK)
    for layer in layers:
        _require_support(layer, config)
    disable(model)
    _unshare_configs(model)
    for layer in layers:
        hook = layer.register_forward_pre_hook(_pass_cache_to_attention, with_kwargs=True)
        layer._skiptile_topk = _Enabled(config, hook, layer.config._attn_implementation)
    for layer in layers:
        layer.config._attn_implementation = IMPLEMENTATION


def disable(model: Any) -> None:
    for layer in model.modules():
        if enabled := vars(layer).pop("_skiptile_topk", None):
            enabled.hook.remove()
            if layer.config._attn_implementation == IMPLEMENTATION:
                layer.config._attn_implementation = enabled.previous_implementation


def _require_support(layer: Any, config: topk.Config) -> None:
    kinds = getattr(layer.config, "layer_types", None)
    window = getattr(layer.config, "sliding_window", None)
    if kinds[layer.layer_idx] != "full_attention" if kinds else window is not None:
        raise ValueError(
            f"enable_topk: layer {layer.layer_idx} has a sliding window of {window} tokens, "
            "but every layer must have full attention"
        )
    # The kernels know their own limits, and state them even for a call with no tokens.
    q, k = (
        torch.empty(0, heads, layer.head_dim, dtype=torch.float32, device="cpu")
        for heads in (layer.num_key_value_groups, 1)
    )
    try:
        topk.attention(q, k, k, config)
    except ValueError as error:
        raise ValueError(f"enable_topk: {str(error).removeprefix('topk.attention: ')}") from None


def _unshare_configs(model: Any) -> None:
    """The config names the attention function, and other models may be built on the same object."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), transformers.PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)


def _pass_cache_to_attention(
    layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Only the attention function can write the cache, since it alone is told of the padding."""
    if layer.config._attn_implementation != IMPLEMENTATION:
        raise ValueError(
            f"enable_topk: the model was since set to {layer.config._attn_implementation} "
            "attention; call disable(model) first"
        )
    return arguments, {
        **keywords,
        "past_key_values": None,
        "topk_cache": keywords.get("past_key_values"),
        "topk_config": layer._skiptile_topk.config,
    }
