"""The function for transformers' attention interface that decides what runs adaptively."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ... import adaptive
from .._adaptive import FEWEST_TOKENS, Budget
from .._report import Tally
from . import _exact
from ._call import Call, is_plain, read_call
from ._layout import MAX_DECODE_TOKENS, can_wait_for
from ._sketched_cache import SketchedLayer

OPERATION = "transformers.enable_adaptive_attention"
_FEWEST_KEYS_UNDER_TOLERANCE = 8192
_SHORT = "short context"


@dataclass(eq=False)
class Run:
    """What the layers of one stack, such as a decoder or a vision tower, share."""

    budget: Budget
    keys: int
    cache_layers: list[Any] | None = None  # during a forward pass that has a cache

    def is_short(self, queries: int, keys: int) -> bool:
        """`adaptive.attention` is exact on such prompts too, but its report would cost launches."""
        if queries <= MAX_DECODE_TOKENS:
            return keys - queries <= self.keys  # the cache gets its sketch in the step after
        has_density = self.budget.density is not None
        return keys < (FEWEST_TOKENS if has_density else _FEWEST_KEYS_UNDER_TOLERANCE)


@dataclass(eq=False)
class Layer:
    run: Run
    index: int | None  # in the cache
    tally: Tally = field(default_factory=Tally)
    decode_steps: int = 0


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """It takes the arguments of `read_call`. The result has tokens before heads."""
    layer: Layer | None = getattr(module, "_skiptile_adaptive", None)
    if layer is None:
        raise ValueError(
            f"{OPERATION}: the model names adaptive attention, but was not given to it"
        )
    cached = _cache_layer_of(layer, key, value)
    if is_plain(query, key, value, attention_mask, dropout, options):
        _, _, queries, keys = attention_mask.shape
        if queries <= MAX_DECODE_TOKENS and cached is not None:
            return _decode(query.transpose(1, 2), attention_mask.mask, scaling, layer, cached), None
        if layer.run.is_short(queries, keys):
            layer.tally.exact[_SHORT] += 1
            return _exact.run_plain(query, key, value, attention_mask, scaling), None
    arguments = module, query, key, value, attention_mask, dropout, scaling
    call = read_call(OPERATION, *arguments, **options)
    return call.result(_route(call, layer, cached))


def _route(call: Call, layer: Layer, cached: SketchedLayer | None) -> torch.Tensor:
    reason = _unsupported_feature(call)
    if reason is None:
        queries, end = call.q.shape[1], call.pattern.end
        keys = end if isinstance(end, int) else call.k.shape[1]
        is_causal = call.pattern.right == 0
        is_step = queries <= MAX_DECODE_TOKENS and (is_causal or queries == 1)
        if is_step and cached is not None and cached.k.dtype == call.q.dtype:
            return _decode(call.q, call.pattern.mask, call.scale, layer, cached)
        if layer.run.is_short(queries, keys):
            reason = _SHORT
        elif is_step:
            reason = "no sketch"
        elif queries < FEWEST_TOKENS and (layer.run.budget.density is None or not is_causal):
            reason = "few queries"
        elif not is_causal and keys != queries:
            reason = "cross-attention"
        else:
            return _choose_blocks(call, layer)
    precision = _exact.precision_of(call, layer.run.budget.dense_precision)
    if not is_dynamo_compiling():
        layer.tally.add_dense(reason, precision)
    return _exact.run(call, precision)


def _cache_layer_of(layer: Layer, key: torch.Tensor, value: torch.Tensor) -> SketchedLayer | None:
    """None unless the model passed on exactly what a sketched layer gave it."""
    layers = layer.run.cache_layers
    if layers is None or layer.index is None or layer.index >= len(layers):
        return None
    cached: SketchedLayer = layers[layer.index]
    handed_out = getattr(cached, "handed_out", None)
    if handed_out is None:
        return None
    cached.handed_out = None
    return cached if handed_out[0] is key and handed_out[1] is value else None


def _unsupported_feature(call: Call) -> str | None:
    pattern = call.pattern
    if pattern.is_local or pattern.left is not None or pattern.right:
        return "sliding window"
    if call.softcap is not None:
        return "soft cap"
    if call.sinks is not None:
        return "sinks"
    if call.packing is not None or pattern.offsets is not None:
        return "packed sequences"
    if call.masks or (pattern.mask is not None and pattern.mask.shape[1:3] != (1, 1)):
        return "mask or bias"
    return None


def _choose_blocks(call: Call, layer: Layer) -> torch.Tensor:
    k, v, mask, lengths = _exact.held_keys(call.k, call.v, call.pattern.mask, call.pattern.end)
    budget = layer.run.budget
    options: dict[str, Any] = {
        "tolerance": budget.tolerance,
        "density": budget.density,
        "precision": _exact.precision_of(call, budget.precision),
        "causal": call.pattern.right == 0,
        "key_lengths": lengths,
        "mask": mask,
        "scale": call.scale,
    }
    out: torch.Tensor
    if can_wait_for(call.q):  # else a graph is being made, whose runs nothing would count
        out, report = adaptive.attention(call.q, k, v, return_report=True, **options)
        layer.tally.add(report)
    else:
        out = adaptive.attention(call.q, k, v, **options)
    return out


def _decode(
    q: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    layer: Layer,
    cached: SketchedLayer,
) -> torch.Tensor:
    if not is_dynamo_compiling():
        layer.decode_steps += 1
    # Past the Python of `adaptive.decode`, whose checks would take 1% of an eager step.
    out = q.new_empty((*q.shape[:3], cached.v.shape[3]))
    tables = cached.page_table, cached.lengths, mask
    scale = None if scale is None else float(scale)
    adaptive._decode(q, *cached.pages, *tables, out, None, layer.run.keys, scale, None, None)
    return out
