"""Where each supported transformer keeps its layers and its grid, and its default settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from diffusers.models.attention_processor import (
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
)
from diffusers.models.transformers import (
    cogvideox_transformer_3d,
    transformer_hunyuan_video,
    transformer_wan,
)

from ._processors import CogVideoXProcessor, HunyuanVideoProcessor, Processor, WanProcessor


@dataclass(frozen=True)
class Family:
    transformer: type
    stock_processors: tuple[type, ...]
    processor: type[Processor]
    layers: Callable[[Any], list[Any]]  # the self-attention modules, in the order that they run
    grid: Callable[[Any, Sequence[int]], tuple[int, int]]  # frames, and the tokens of one
    timestep_position: int  # among the arguments of forward
    density: float
    dense_steps: int
    dense_layers: int


def _hunyuan_video_layers(model: Any) -> list[Any]:
    return [block.attn for block in (*model.transformer_blocks, *model.single_transformer_blocks)]


def _hunyuan_video_grid(config: Any, latent_shape: Sequence[int]) -> tuple[int, int]:
    _, _, frames, height, width = latent_shape
    patch = config.patch_size
    return frames // config.patch_size_t, (height // patch) * (width // patch)


def _wan_layers(model: Any) -> list[Any]:
    return [block.attn1 for block in model.blocks]


def _wan_grid(config: Any, latent_shape: Sequence[int]) -> tuple[int, int]:
    _, _, frames, height, width = latent_shape
    patch_frames, patch_height, patch_width = config.patch_size
    return frames // patch_frames, (height // patch_height) * (width // patch_width)


def _cogvideox_layers(model: Any) -> list[Any]:
    return [block.attn1 for block in model.transformer_blocks]


def _cogvideox_grid(config: Any, latent_shape: Sequence[int]) -> tuple[int, int]:
    _, frames, _, height, width = latent_shape
    patch = config.patch_size
    return frames // (config.patch_size_t or 1), (height // patch) * (width // patch)


_FAMILIES = (
    Family(
        transformer=transformer_hunyuan_video.HunyuanVideoTransformer3DModel,
        stock_processors=(transformer_hunyuan_video.HunyuanVideoAttnProcessor2_0,),
        processor=HunyuanVideoProcessor,
        layers=_hunyuan_video_layers,
        grid=_hunyuan_video_grid,
        timestep_position=1,
        density=0.249,
        dense_steps=5,
        dense_layers=0,
    ),
    Family(
        transformer=transformer_wan.WanTransformer3DModel,
        stock_processors=(transformer_wan.WanAttnProcessor,),
        processor=WanProcessor,
        layers=_wan_layers,
        grid=_wan_grid,
        timestep_position=1,
        density=0.34,
        dense_steps=10,
        dense_layers=0,
    ),
    Family(
        transformer=cogvideox_transformer_3d.CogVideoXTransformer3DModel,
        stock_processors=(CogVideoXAttnProcessor2_0, FusedCogVideoXAttnProcessor2_0),
        processor=CogVideoXProcessor,
        layers=_cogvideox_layers,
        grid=_cogvideox_grid,
        timestep_position=2,
        density=0.25,
        dense_steps=10,
        dense_layers=2,
    ),
)


def family_of(operation: str, model: object) -> Family:
    for family in _FAMILIES:
        if isinstance(model, family.transformer):
            return family
    names = ", ".join(family.transformer.__name__ for family in _FAMILIES)
    raise TypeError(
        f"{operation}: the model is a {type(model).__name__}, but must be one of {names}, "
        "or a pipeline with one"
    )
