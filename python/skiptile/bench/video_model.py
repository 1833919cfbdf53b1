"""Benchmark cases for whole transformers of diffusers, with and without sparse attention."""

import copy
import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._tools.models import HUNYUAN_VIDEO, WAN, VideoModel
from . import data
from .case import Case, Method, Workload

_PATCH_ROWS = 45  # of a 720p frame
_WAN_TEXT_TOKENS = 512


class _WithoutMask:
    """The stock processor on one fused kernel, which a mask would slow down or rule out."""

    def __init__(self, stock: Any, back_end: SDPBackend) -> None:
        self._stock = stock
        self._back_end = back_end

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> object:
        with sdpa_kernel(self._back_end):
            return self._stock(attn, hidden_states, encoder_hidden_states, None, image_rotary_emb)


def _inputs(device: str, model: VideoModel, config: Any) -> dict[str, Tensor]:
    """The prompt fills the text slots, so dropping the mask changes nothing."""
    random = partial(data.random, model.batch, device=device, dtype=data.attention_dtype(device))
    layout, patch = model.layout, config.patch_size
    height, width = patch * _PATCH_ROWS, patch * (layout.frame_tokens // _PATCH_ROWS)
    return {
        "hidden_states": random(config.in_channels, layout.frames, height, width),
        "timestep": torch.full((model.batch,), 500.0, device=device),
        "encoder_hidden_states": random(layout.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": torch.ones_like(random(layout.text_tokens)),
        "pooled_projections": random(config.pooled_projection_dim),
        "guidance": torch.full((model.batch,), 6000.0, device=device),
    }


def two_blocks(device: str, model: VideoModel) -> Workload:
    """A sparse step of HunyuanVideo with one dual-stream and one single-stream block."""
    # Importing diffusers takes seconds, which the other cases should not pay.
    from diffusers import HunyuanVideoTransformer3DModel

    from ..integrations.diffusers import enable_sparse_attention

    with torch.device(device):
        stock: Any = HunyuanVideoTransformer3DModel(
            num_attention_heads=model.heads, num_layers=1, num_single_layers=1
        )
    stock.type(data.attention_dtype(device)).eval()
    sparse, unmasked = copy.deepcopy(stock), copy.deepcopy(stock)
    enable_sparse_attention(sparse, density=model.density, dense_steps=0, dense_layers=0)
    on_gpu = device == "cuda"
    back_end = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION
    for block in (*unmasked.transformer_blocks, *unmasked.single_transformer_blocks):
        block.attn.set_processor(_WithoutMask(block.attn.processor, back_end))
    inputs = _inputs(device, model, stock.config)

    @torch.no_grad()
    def forward(transformer: Any) -> object:
        return transformer(**inputs).sample

    shape = data.shape_text(model.batch, model.layout.tokens, model.heads, model.head_dim)
    return Workload(
        shape=f"{shape}, 2 blocks",
        output="allocated",
        run=partial(forward, sparse),
        baselines={
            f"stock on {'cuDNN' if on_gpu else 'SDPA'}, no mask": partial(forward, unmasked),
            "stock with its mask": partial(forward, stock),
        },
    )


def wan_block(device: str, model: VideoModel) -> Workload:
    """Wan with one block, on adaptive attention at density 0.10, its report included."""
    from diffusers import WanTransformer3DModel

    from ..integrations.diffusers import enable_adaptive_attention

    with torch.device(device):
        stock: Any = WanTransformer3DModel(num_attention_heads=model.heads, num_layers=1)
    stock.type(data.attention_dtype(device)).eval()
    sparse = copy.deepcopy(stock)
    enable_adaptive_attention(sparse, density=0.1, dense_steps=0, dense_layers=0)
    random = partial(data.random, model.batch, device=device, dtype=data.attention_dtype(device))
    layout, config = model.layout, stock.config
    height, width = 2 * _PATCH_ROWS, 2 * (layout.frame_tokens // _PATCH_ROWS)
    inputs = {
        "hidden_states": random(config.in_channels, layout.frames, height, width),
        "timestep": torch.full((model.batch,), 500.0, device=device),
        "encoder_hidden_states": random(_WAN_TEXT_TOKENS, config.text_dim),
    }

    @torch.no_grad()
    def forward(transformer: Any) -> object:
        return transformer(**inputs).sample

    shape = data.shape_text(model.batch, layout.tokens, model.heads, model.head_dim)
    return Workload(
        shape=f"{shape}, 1 block",
        output="allocated",
        run=partial(forward, sparse),
        baselines={"stock": partial(forward, stock)},
    )


def cases(device: str) -> Iterator[Case]:
    if device != "cuda":
        return
    for operation, name, build in (
        ("video.attention", "HunyuanVideo", partial(two_blocks, device, HUNYUAN_VIDEO)),
        ("adaptive.attention", "Wan 14B", partial(wan_block, device, WAN)),
    ):
        case = Case(operation, f"{name} in diffusers", build, Method.ALTERNATING)
        if importlib.util.find_spec("diffusers"):
            yield case
        else:
            print(f'Leaving out "{case.name}": pip install "skiptile[diffusers]"', file=sys.stderr)
