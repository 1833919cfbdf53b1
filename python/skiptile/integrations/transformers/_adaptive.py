"""Switches a model to adaptive attention and back, and reads what it ran."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache, StaticLayer

from .._adaptive import Budget
from .._report import Table
from ._adaptive_attention import OPERATION, Layer, Run, attend
from ._masks import make_pattern
from ._models import unshare_configs
from ._sketched_cache import needs_sketch, sketched

IMPLEMENTATION = "skiptile_adaptive"

transformers.AttentionInterface.register(IMPLEMENTATION, attend)
transformers.AttentionMaskInterface.register(
    IMPLEMENTATION, functools.partial(make_pattern, OPERATION)
)


class Row(NamedTuple):
    """`density` and `error` are means over the calls that are neither exact nor decode steps."""

    layer: str
    calls: int
    density: float
    error: float
    exact: dict[str, int]  # dense calls by their reason, which ends in "(int8)" if they rounded
    decode_steps: int


class _Undo(NamedTuple):
    implementations: list[tuple[Any, str]]  # configs, with what they named before
    hooks: list[RemovableHandle]


def _configured(module: Any, stack: Any = None) -> Iterator[tuple[Any, Any]]:
    """The modules that have a config, each with the innermost model that it is part of."""
    if isinstance(module, transformers.PreTrainedModel):
        stack = module
    if stack is not None and isinstance(vars(module).get("config"), transformers.PreTrainedConfig):
        yield module, stack
    for child in module.children():
        yield from _configured(child, stack)


def require_support(model: torch.nn.Module) -> None:
    for module, stack in _configured(model):
        source = sys.modules.get(type(module).__module__)
        if stack._can_set_attn_implementation() and hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
            return
    raise ValueError(
        f"{OPERATION}: model is a {type(model).__name__}, but must be a transformers model whose "
        "attention uses the AttentionInterface"
    )


def _with_parts(config: Any, held: set[int]) -> Iterator[Any]:
    """The config, and the parts of it that no module holds: generate() reads those too."""
    yield config
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, transformers.PreTrainedConfig) and id(part) not in held:
            yield from _with_parts(part, held)


def enable(model: torch.nn.Module, budget: Budget, keys: int) -> None:
    unshare_configs(model)
    stacks = dict(_configured(model))
    held = {id(module.config) for module in stacks}
    runs = {stack: Run(budget, keys) for stack in stacks.values()}
    for stack in runs:
        stack._skiptile_undo = _Undo([], [])
    for module, stack in stacks.items():
        index = getattr(module, "layer_idx", None)
        module._skiptile_adaptive = Layer(runs[stack], index if isinstance(index, int) else None)
        if not stack._can_set_attn_implementation():
            continue  # a tower with its own attention code
        for config in _with_parts(module.config, held):
            if config._attn_implementation != IMPLEMENTATION:
                stack._skiptile_undo.implementations.append((config, config._attn_implementation))
                config._attn_implementation_internal = IMPLEMENTATION  # of this config alone
    # On the innermost model, because wrappers such as PEFT's skip the hooks of the outer one.
    for stack in {stacks[module] for module in stacks if hasattr(module, "layer_idx")}:
        stack._skiptile_undo.hooks.append(
            stack.register_forward_pre_hook(_find_cache, with_kwargs=True)
        )
        stack._skiptile_undo.hooks.append(
            stack.register_forward_hook(_release_cache, always_call=True)
        )


def disable(model: torch.nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("_skiptile_adaptive", None)
        if undo := vars(module).pop("_skiptile_undo", None):
            for hook in undo.hooks:
                hook.remove()
            for config, implementation in undo.implementations:
                if config._attn_implementation == IMPLEMENTATION:
                    config._attn_implementation_internal = implementation


def report(model: torch.nn.Module) -> Table[Row]:
    modules = [each for each in model.named_modules() if "_skiptile_adaptive" in vars(each[1])]
    if not modules:
        raise ValueError("transformers.report: call enable_adaptive_attention on the model first")
    rows = []
    for name, module in modules:
        layer = vars(module)["_skiptile_adaptive"]
        _, calls, density, error, exact = layer.tally.row(name)
        if calls := calls + layer.decode_steps:
            rows.append(Row(name, calls, density, error, exact, layer.decode_steps))
    return Table(rows)


def _find_cache(stack: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A layer keeps its cache from the attention function, so the run has to hold it."""
    run = stack._skiptile_adaptive.run
    for value in (*arguments, *keywords.values()):
        if isinstance(value, Cache):
            cache: Any = getattr(value, "self_attention_cache", value)
            if not getattr(cache, "offloading", True):
                for layer in cache.layers:
                    if needs_sketch(layer, run.keys):
                        _add_sketches(cache.layers, run.keys)
                        break
                run.cache_layers = cache.layers
            return


def _release_cache(stack: Any, arguments: tuple[Any, ...], output: object) -> None:
    run = stack._skiptile_adaptive.run
    layers, run.cache_layers = run.cache_layers, None
    if layers is None or output is None or torch.compiler.is_compiling():
        return
    # A static layer gets its tensors from the prompt, and the next step may be compiled.
    if StaticLayer in map(type, layers):
        _add_sketches(layers, run.keys)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason=f"{OPERATION}: a cache gets its sketch outside graphs; run its first pass eagerly"
)
def _add_sketches(layers: list[Any], keys: int) -> None:
    for index, layer in enumerate(layers):
        if needs_sketch(layer, keys):
            layers[index] = sketched(layer)
