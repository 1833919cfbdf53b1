"""Sparse VideoGen in the video transformers of diffusers. See docs/diffusers.md."""

import warnings
import weakref
from typing import Any

import torch
from diffusers import DiffusionPipeline

from ... import _checks
from ._models import Family, family_of
from ._processors import Processor
from ._schedule import OPERATION, Schedule

__all__ = ["disable", "enable_sparse_attention"]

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


def _restore(model: Any, family: Family) -> None:
    for layer in family.layers(model):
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
) -> None:
    """Make a HunyuanVideo, Wan or CogVideoX model attend with `video.attention`.

    A setting left at None takes the model's default. Calling this again replaces the settings.

    Args:
        density: the share of query-key pairs that a sparse layer computes, in (0, 1].
        dense_steps: how many denoising steps at the start of each video stay dense.
        dense_layers: how many layers at the start of each transformer stay dense.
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

    layers = max(len(family.layers(model)) for model, family in transformers)
    if density == 1 or dense_layers >= layers:
        dense_steps = 0  # no step differs from another
    if density < 1 and dense_layers >= layers:
        warnings.warn(
            f"{OPERATION}: dense_layers is {dense_layers}, but the model has {layers} layers, so "
            "it runs at a density of 1; lower dense_layers",
            stacklevel=2,
        )

    schedule = Schedule(dense_steps)  # one for all: a second transformer takes over in mid-video
    for model, family in transformers:
        _restore(model, family)
        for index, layer in enumerate(family.layers(model)):
            layer_density = 1.0 if index < dense_layers else density
            layer.set_processor(family.processor(layer.processor, schedule, layer_density))
        hook = _ReadCall(family, schedule, pipe_or_transformer)
        setattr(model, _HOOK_HANDLE, model.register_forward_pre_hook(hook, with_kwargs=True))


def disable(pipe_or_transformer: object) -> None:
    """Give the model its own attention processors back, if sparse attention is enabled."""
    for model, family in _transformers("diffusers.disable", pipe_or_transformer):
        _restore(model, family)
