"""Gives a model's attention layers a forward pass that rotates q and k in place."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import rope
from ._models import WITH_ROTARY, Rotary, attention_layers


def enable(model: torch.nn.Module) -> None:
    layers = attention_layers("enable_fused_rope", model, WITH_ROTARY)
    for layer in layers:
        forward = getattr(layer, _forward_name(layer))
        if not _is_fused(forward) and getattr(forward, "__func__", None) is not type(layer).forward:
            raise ValueError(
                f"enable_fused_rope: the attention of layer {layer.layer_idx} has a replaced "
                "forward method, whose work would be lost"
            )
    for layer in layers:
        rotary = WITH_ROTARY[type(layer).__name__].rotary
        eager = sys.modules[type(layer).__module__].eager_attention_forward
        setattr(layer, _forward_name(layer), functools.partial(_forward, layer, rotary, eager))


def disable(model: Any) -> None:
    for layer in model.modules():
        if _is_fused(vars(layer).get("forward")):
            del layer.forward
        if _is_fused(vars(layer).get("_old_forward")):
            layer._old_forward = type(layer).forward.__get__(layer)


def _forward_name(layer: torch.nn.Module) -> str:
    """With a device map, accelerate's wrapper takes the place of `forward` and calls this one."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _is_fused(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _forward(
    layer: Any,
    rotary: Any,
    eager: Callable[..., Any],
    hidden_states: torch.Tensor,
    *,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    attention_mask: object = None,
    past_key_values: Cache | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    size = layer.head_dim
    q = layer.q_proj(hidden_states).unflatten(2, (-1, 2 * size if rotary.gated else size))
    q, gate = q[..., :size], q[..., size:]
    k = layer.k_proj(hidden_states).unflatten(2, (-1, size))
    v = layer.v_proj(hidden_states).unflatten(2, (-1, size))
    _rotate_(layer, rotary, q, k, position_embeddings)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if past_key_values is not None:
        k, v = past_key_values.update(k, v, layer.layer_idx)
    if hasattr(layer, "sliding_window"):
        options["sliding_window"] = layer.sliding_window
    dropout = layer.attention_dropout if layer.training else 0.0
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(layer.config._attn_implementation, eager)
    out, weights = attend(
        layer, q, k, v, attention_mask, dropout=dropout, scaling=layer.scaling, **options
    )
    if rotary.gated:
        out = out * gate.sigmoid()
    return layer.o_proj(out.flatten(2)), weights


def _rotate_(
    layer: Any,
    rotary: Rotary,
    q: torch.Tensor,
    k: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
) -> None:
    """The model's own tables have a row for each token, with its axes and any scaling applied."""
    table_batch, _, width = tables[0].shape
    # They hold each frequency twice, once for each channel of its pair.
    once = slice(width // 2) if rotary.pairing == "half" else slice(0, width, 2)
    cos, sin = (table.flatten(0, 1)[:, once] for table in tables)
    if table_batch > 1:
        q, k = q.view(-1, *q.shape[2:]), k.view(-1, *k.shape[2:])
    if rotary.norm_offset is None:
        rope.apply_(q, k, (cos, sin), None, pairing=rotary.pairing)
        return
    norm = layer.q_norm
    rope.norm_apply_(
        q,
        k,
        norm.weight,
        layer.k_norm.weight,
        (cos, sin),
        None,
        eps=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
        weight_offset=rotary.norm_offset,
        pairing=rotary.pairing,
    )
