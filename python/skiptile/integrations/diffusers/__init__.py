"""Adaptive attention and Sparse VideoGen in the models of diffusers. See docs/diffusers.md."""

import numbers
import warnings
import weakref
from typing import Any

import torch
from diffusers import DiffusionPipeline

from ... import _checks
from ..._checks import Precision
from .. import _adaptive
from .._report import Row, Table
from . import _intercept, _run
from ._models import Family, family_of
from ._processors import Processor
from ._schedule import OPERATION, Schedule

__all__ = ["disable", "enable_adaptive_attention", "enable_sparse_attention", "report"]

_PIPELINE_COMPONENTS = "transformer", "transformer_2"
_HOOK_HANDLE = "_skiptile_hook_handle"
_LARGEST_HEAD_DIM = 256


def _transformers(operation: str, target: Any) -> list[tuple[Any, Family]]:
    models = [target]
    if isinstance(target, DiffusionPipeline):
        components = (getattr(target, name, None) for name in _PIPELINE_COMPONENTS)
        models = [model for model in components if model is not None] or models
    uncompiled = (getattr(model, "_orig_mod", model) for model in models)
    return [(model, family_of(operation, model)) for model in uncompiled]


def _check_not_parallel(model: Any) -> None:
    if model._parallel_config is not None:
        raise ValueError(
            f"{OPERATION}: the model is split by enable_parallelism, but each layer needs all of "
            "its tokens and heads"
        )


def _stock_processor(layer: Any) -> object:
    return layer.processor.stock if isinstance(layer.processor, Processor) else layer.processor


def _check_supported(model: Any, family: Family) -> None:
    _check_not_parallel(model)
    head_dim = model.config.attention_head_dim
    if head_dim % 8 or head_dim > _LARGEST_HEAD_DIM:
        raise ValueError(
            f"{OPERATION}: attention_head_dim is {head_dim}, "
            f"but must be a multiple of 8 up to {_LARGEST_HEAD_DIM}"
        )
    for index, layer in enumerate(family.layers(model)):
        kind = type(_stock_processor(layer))
        if kind not in family.stock_processors:
            raise ValueError(
                f"{OPERATION}: layer {index} has a {kind.__name__}, whose work would be lost; "
                f"it needs a {family.stock_processors[0].__name__}"
            )


class _ReadCall:
    """The forward pre-hook, which tells the schedule what the processors cannot see."""

    def __init__(self, family: Family, schedule: Schedule, target: object) -> None:
        self.family = family
        self.schedule = schedule
        self.pipeline = weakref.ref(target) if isinstance(target, DiffusionPipeline) else None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "pipeline": None}  # a copy of the model belongs to no pipeline

    def _video_steps(self) -> int:
        """0 if unknown. A graph must not depend on it."""
        if torch.compiler.is_compiling() or self.pipeline is None:
            return 0
        return getattr(self.pipeline(), "num_timesteps", 0)

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _check_not_parallel(model)
        for layer in self.family.layers(model):
            processor = layer.processor
            if not isinstance(processor, Processor) or processor.schedule is not self.schedule:
                raise RuntimeError(
                    f"{OPERATION}: the attention processors have been replaced since, as "
                    "fuse_qkv_projections does; enable sparse attention again, or disable it"
                )
        position = self.family.timestep_position
        latents = args[0] if args else kwargs.get("hidden_states")
        timestep = args[position] if len(args) > position else kwargs.get("timestep")
        if latents is not None and timestep is not None:  # else the model says what is missing
            grid = self.family.grid(model.config, latents.shape)
            self.schedule.begin_call(*grid, timestep, self._video_steps())


def _restore(model: Any) -> None:
    _intercept.remove(model)
    for _, layer in _intercept.attention_layers(model):
        if isinstance(layer.processor, Processor):
            layer.set_processor(layer.processor.stock)
    if handle := vars(model).pop(_HOOK_HANDLE, None):
        # CogVideoX's unfuse_qkv_projections can bring old processors back, with no hook.
        model._forward_pre_hooks[handle.id].schedule.forget_grid()
        handle.remove()


def enable_sparse_attention(
    pipe_or_transformer: object,
    *,
    density: float | None = None,
    dense_steps: int | None = None,
    dense_layers: int | None = None,
    precision: Precision = None,
) -> None:
    """Make a HunyuanVideo, Wan or CogVideoX model attend with `video.attention`.

    A setting left at None takes the model's default. Calling this again replaces the settings.

    Args:
        density: the share of query-key pairs that a sparse layer computes, in (0, 1].
        dense_steps: how many denoising steps at the start of each video stay dense.
        dense_layers: how many layers at the start of each transformer stay dense.
        precision: "int8" runs long self-attention in 8 bits, in dense steps and layers too.
    """
    transformers = _transformers(OPERATION, pipe_or_transformer)
    for model, family in transformers:
        _check_supported(model, family)
    defaults = transformers[0][1]
    density = _checks.real(OPERATION, "density", defaults.density if density is None else density)
    if not 0 < density <= 1:
        raise ValueError(f"{OPERATION}: density is {density}, but must be above 0 and at most 1")
    dense_steps = defaults.dense_steps if dense_steps is None else dense_steps
    dense_layers = defaults.dense_layers if dense_layers is None else dense_layers
    dense_steps = _checks.integer(OPERATION, "dense_steps", dense_steps, 0)
    dense_layers = _checks.integer(OPERATION, "dense_layers", dense_layers, 0)
    _checks.precision(OPERATION, precision)

    layers = max(len(family.layers(model)) for model, family in transformers)
    if density == 1 or dense_layers >= layers:
        dense_steps = 0  # no step differs from another
    if density < 1 and dense_layers >= layers:
        warnings.warn(
            f"{OPERATION}: dense_layers is {dense_layers}, but the model has {layers} layers, so "
            "it runs at a density of 1; lower dense_layers",
            stacklevel=2,
        )

    # One for all: a second transformer takes over in mid-video.
    schedule = Schedule(dense_steps, precision)
    for model, family in transformers:
        _restore(model)
        for index, layer in enumerate(family.layers(model)):
            layer_density = 1.0 if index < dense_layers else density
            layer.set_processor(family.processor(layer.processor, schedule, layer_density))
        hook = _ReadCall(family, schedule, pipe_or_transformer)
        setattr(model, _HOOK_HANDLE, model.register_forward_pre_hook(hook, with_kwargs=True))


def _denoisers(operation: str, target: object) -> dict[str, torch.nn.Module]:
    """By their names in the pipeline. A bare model's name is empty."""
    parts = {"": target}
    if not isinstance(target, torch.nn.Module):
        members = getattr(target, "__dict__", {}).items()
        parts = {name: part for name, part in members if "transformer" in name or "unet" in name}
    models: dict[str, torch.nn.Module] = {}
    for name, part in sorted(parts.items()):
        model = getattr(part, "_orig_mod", part)
        if not isinstance(model, torch.nn.Module) or model in models.values():
            continue
        if any(_intercept.attention_layers(model)):
            models[name] = model
    if not models:
        raise TypeError(
            f"{operation}: the model is a {type(target).__name__}, but must be a diffusers model "
            "with attention processors, or a pipeline with one"
        )
    return models


def _count_or_share(operation: str, dense_steps: object) -> int | float:
    if isinstance(dense_steps, numbers.Integral):
        return int(_checks.integer(operation, "dense_steps", dense_steps, 0))
    share = _checks.real(operation, "dense_steps", dense_steps)
    if not 0 <= share <= 1:
        raise ValueError(
            f"{operation}: dense_steps is {share}, but a share must be from 0 to 1; "
            "a count of steps is an int"
        )
    return share


def enable_adaptive_attention(
    pipe_or_transformer: object,
    *,
    tolerance: float | None = None,
    density: float | None = None,
    dense_steps: int | float = 0.2,
    dense_layers: int = 1,
    precision: Precision = None,
) -> None:
    """Make any model run its long self-attention on `adaptive.attention`.

    Calling this again replaces the settings, and starts a new `report`.

    Args:
        tolerance: the relative error allowed in each layer's attention; by default 0.05.
        density: in its place, the share of query-key pairs that a layer computes.
        dense_steps: the denoising steps at the start of each video that stay dense. An int is
            their number, and a float their share.
        dense_layers: how many of each transformer's first long self-attention layers stay dense.
        precision: "int8" runs long self-attention in 8 bits, which with `density=1` is the only
            change. A tolerance covers the rounding, and keeps dense steps and layers exact.
    """
    operation = _run.OPERATION
    models = _denoisers(operation, pipe_or_transformer)
    budget = _adaptive.checked_budget(operation, tolerance, density, precision)
    dense_steps = _count_or_share(operation, dense_steps)
    dense_layers = _checks.integer(operation, "dense_layers", dense_layers, 0)
    if budget.is_rounding_alone:
        dense_steps = dense_layers = 0  # no step or layer differs from another
    for model in models.values():
        for _, layer in _intercept.attention_layers(model):
            _intercept.check_backend(_stock_processor(layer))
        if dense_steps and _intercept.timestep_parameter(model) is None:
            raise ValueError(
                f"{operation}: dense_steps is {dense_steps}, but {type(model).__name__} takes no "
                "timestep to count steps by; pass dense_steps=0"
            )

    pipeline = None if "" in models else pipe_or_transformer
    run = _run.Run(budget, dense_steps, dense_layers, pipeline)
    for name, model in models.items():
        _restore(model)
        _intercept.install(model, name, run)


def report(pipe_or_transformer: object) -> Table[Row]:
    """Each attention layer's calls, density and measured error since `enable_adaptive_attention`.

    The result prints as a table. It is a tuple of rows (layer, calls, density, error, exact).
    """
    operation = "diffusers.report"
    table = Table(
        module._skiptile_layer.tally.row(f"{model_name}.{name}".strip("."))
        for model_name, model in _denoisers(operation, pipe_or_transformer).items()
        for name, module in _intercept.enabled_layers(model)
    )
    if not table:
        raise ValueError(f"{operation}: call enable_adaptive_attention on the model first")
    return table


def disable(pipe_or_transformer: object) -> None:
    """Give the model its own attention back, if adaptive or sparse attention is enabled."""
    for model in _denoisers("diffusers.disable", pipe_or_transformer).values():
        _restore(model)
