"""One attention processor for each model. diffusers passes their arguments by these names."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.attention_processor import FusedCogVideoXAttnProcessor2_0
from torch import Tensor

from ._prologue import Norms, Table, norm_and_rotate
from ._schedule import OPERATION, Schedule


def _split_heads(attn: Any, projections: Iterable[Tensor]) -> list[Tensor]:
    return [torch.unflatten(x, 2, (attn.heads, -1)) for x in projections]


def _project(attn: Any, x: Tensor, *, fused: bool = False) -> list[Tensor]:
    """q, k and v, each [batch, tokens, heads, head_dim]."""
    if fused:
        packed = attn.to_qkv(x)
        width = packed.shape[2] // 3
        return _split_heads(attn, [packed.narrow(2, part * width, width) for part in range(3)])
    return _split_heads(attn, [attn.to_q(x), attn.to_k(x), attn.to_v(x)])


def _project_out(attn: Any, x: Tensor) -> Tensor:
    for module in attn.to_out:
        x = module(x)
    return x


def _refuse(name: str, argument: Tensor | None) -> None:
    if argument is not None:
        raise ValueError(
            f"{OPERATION}: a self-attention layer got {name}, "
            "which sparse attention does not support in this model"
        )


def _check_servable(q: Tensor) -> None:
    if q.requires_grad:
        raise ValueError(
            f"{OPERATION}: the model's weights or inputs require a gradient, but skiptile has "
            "no backward pass; call it under torch.no_grad()"
        )
    if q.is_cuda and q.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"{OPERATION}: the model computes in {q.dtype}, "
            "but a GPU needs torch.bfloat16 or torch.float16"
        )


class Processor:
    """Stands in for `stock`, in one layer."""

    def __init__(self, stock: object, schedule: Schedule, density: float) -> None:
        self.stock = stock
        self.schedule = schedule
        self.density = density


class HunyuanVideoProcessor(Processor):
    """Text follows the video. Dual-stream blocks give it projections and norms of its own."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Table | None = None,
    ) -> tuple[Tensor, Tensor]:
        video, text = hidden_states, encoder_hidden_states
        video_tokens = video.shape[1]
        dual_stream = attn.add_q_proj is not None
        q, k, v = _project(attn, video if dual_stream else torch.cat([video, text], dim=1))
        _check_servable(q)
        norms = Norms(attn.norm_q, attn.norm_k)
        q, k = norm_and_rotate(q, k, norms, image_rotary_emb, text_tokens=q.shape[1] - video_tokens)
        if dual_stream:
            text_q, text_k, text_v = self._text_heads(attn, text)
            q, k, v = (torch.cat(pair, dim=1) for pair in ((q, text_q), (k, text_k), (v, text_v)))

        # The model's mask is [batch, 1, 1, keys], and hides only what follows each prompt.
        lengths = None if attention_mask is None else attention_mask[:, 0, 0, video_tokens:].sum(1)
        out = self.schedule.attend(q, k, v, video_tokens, self.density, text_lengths=lengths)
        video, text = out[:, :video_tokens], out[:, video_tokens:]
        return (_project_out(attn, video), attn.to_add_out(text)) if dual_stream else (video, text)

    @staticmethod
    def _text_heads(attn: Any, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projections = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj
        q, k, v = _split_heads(attn, [projection(text) for projection in projections])
        q, k = norm_and_rotate(q, k, Norms(attn.norm_added_q, attn.norm_added_k), None)
        return q, k, v


class WanProcessor(Processor):
    """Video alone, with a sink of one frame's length. Text comes in by cross-attention."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Table | None = None,
    ) -> Tensor:
        _refuse("encoder_hidden_states", encoder_hidden_states)
        _refuse("attention_mask", attention_mask)
        q, k, v = _project(attn, hidden_states, fused=attn.fused_projections)
        _check_servable(q)
        q, k = norm_and_rotate(q, k, Norms(attn.norm_q, attn.norm_k, across_heads=True), rotary_emb)
        out = self.schedule.attend(q, k, v, hidden_states.shape[1], self.density, sink_frames=1)
        return _project_out(attn, out)


class CogVideoXProcessor(Processor):
    """Text precedes the video, and its padding is attended like any other token."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Table | None = None,
    ) -> tuple[Tensor, Tensor]:
        _refuse("attention_mask", attention_mask)
        text_tokens = encoder_hidden_states.shape[1]
        # The layer's own flag stays set after unfuse_qkv_projections.
        fused = isinstance(self.stock, FusedCogVideoXAttnProcessor2_0)
        tokens = torch.cat([encoder_hidden_states, hidden_states], dim=1)
        q, k, v = _project(attn, tokens, fused=fused)
        _check_servable(q)
        norms = Norms(attn.norm_q, attn.norm_k)
        q, k = norm_and_rotate(
            q, k, norms, image_rotary_emb, text_tokens=text_tokens, text_first=True
        )
        out = self.schedule.attend(q, k, v, hidden_states.shape[1], self.density, text_first=True)
        out = _project_out(attn, out)
        return out[:, text_tokens:], out[:, :text_tokens]
