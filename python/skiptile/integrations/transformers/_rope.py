"""Gives a model's attention layers a forward pass that rotates q and k in place.

transformers has no hook between the projections and the cache, so this pass stands in for the
layer's own. It is therefore compared with that one before a model is changed.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import rope
from . import _adaptive_attention, _exact
from ._arguments import FOR_ATTENTION, FOR_OTHERS, cache_parameter, not_understood, refuse_unknown
from ._call import read_call
from ._models import WITH_ROTARY, Rotary, attention_layers, forward_name, restore_forward, runs

_OPERATION = "enable_fused_rope"
_USUAL_OPTIONS = FOR_OTHERS | FOR_ATTENTION


class _Recipe(NamedTuple):
    """What the fused pass knows about one class of layer."""

    rotary: Any
    cache_name: str
    eager: Callable[..., Any]


def enable(model: torch.nn.Module) -> None:
    layers = attention_layers(_OPERATION, model, WITH_ROTARY)
    for layer in layers:
        forward = getattr(layer, forward_name(layer))
        is_own = getattr(forward, "__func__", None) is type(layer).forward
        if not (is_own or runs(forward, _forward)):
            raise ValueError(
                f"{_OPERATION}: the attention of layer {layer.layer_idx} has a replaced "
                "forward method, whose work would be lost"
            )
    one_of_each = {type(layer): layer for layer in layers}
    recipes = {kind: _proven_recipe(layer) for kind, layer in one_of_each.items()}
    for layer in layers:
        fused = functools.partial(_forward, layer, recipes[type(layer)])
        setattr(layer, forward_name(layer), fused)


def disable(model: Any) -> None:
    for layer in model.modules():
        restore_forward(layer, _forward)


def _proven_recipe(layer: Any) -> _Recipe:
    """Runs a small layer of the same class in both ways: a prompt, then a step from the cache."""
    kind = type(layer)
    recipe = _Recipe(
        WITH_ROTARY[kind.__name__].rotary,
        cache_parameter(_OPERATION, layer),
        sys.modules[kind.__module__].eager_attention_forward,
    )
    config = copy.deepcopy(layer.config)
    config.update({"hidden_size": 2 * layer.head_dim, "num_attention_heads": 2})
    config.update({"num_key_value_heads": 1, "_attn_implementation": "eager"})

    def run(forward: Callable[..., Any]) -> torch.Tensor:
        inputs = {"attention_mask": None, recipe.cache_name: DynamicCache()}
        for part in (slice(-1), slice(-1, None)):
            tables = angles[:, part].cos(), angles[:, part].sin()
            out: torch.Tensor = forward(states[:, part], position_embeddings=tables, **inputs)[0]
        return out

    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        small = kind(config, layer.layer_idx).float().eval().requires_grad_(False)
        for weight in small.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1)
        states = torch.randn(1, 5, config.hidden_size, dtype=torch.float32)
        angles = torch.randn(1, 5, layer.head_dim // 2, dtype=torch.float32)
        half = recipe.rotary.pairing == "half"
        angles = angles.repeat(1, 1, 2) if half else angles.repeat_interleave(2, dim=2)
        stock, fused = run(small), run(functools.partial(_forward, small, recipe))
    if not (fused - stock).norm() < 0.02 * stock.norm():  # matrix products may be set to bf16
        raise not_understood(_OPERATION, f"{kind.__name__} computes its attention in a way")
    return recipe


def _forward(
    layer: Any,
    recipe: _Recipe,
    hidden_states: torch.Tensor,
    *,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    attention_mask: object = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    rotary, cache = recipe.rotary, options.pop(recipe.cache_name, None)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(layer.config._attn_implementation, recipe.eager)
    others = {name: options[name] for name in options if name not in _USUAL_OPTIONS}
    if others:  # an attention function may name arguments of its own
        unbound = attend.func if isinstance(attend, functools.partial) else attend
        reader = read_call if unbound in (_exact.attend, _adaptive_attention.attend) else attend
        refuse_unknown(_OPERATION, others, inspect.signature(reader).parameters)

    size = layer.head_dim
    q = layer.q_proj(hidden_states).unflatten(2, (-1, 2 * size if rotary.gated else size))
    q, gate = q[..., :size], q[..., size:]
    k = layer.k_proj(hidden_states).unflatten(2, (-1, size))
    v = layer.v_proj(hidden_states).unflatten(2, (-1, size))
    _rotate_(layer, rotary, q, k, position_embeddings)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx)
    if hasattr(layer, "sliding_window"):
        options["sliding_window"] = layer.sliding_window
    dropout = layer.attention_dropout if layer.training else 0.0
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
