"""Counts denoising steps, and attends densely or sparsely by that count.

The count lives in a CPU tensor that only two opaque operations touch. So torch.compile has no
Python value to specialise on, and one graph serves every step.
"""

import math

import torch
from torch import Tensor

from ... import attention, video

_OPERATION = "diffusers.enable_sparse_attention"
_LAST_TIMESTEP, _STEP = 0, 1  # the entries of a progress tensor
_READS_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op(
    "skiptile_diffusers::count_step", mutates_args=["progress"], tags=_READS_ON_THE_HOST
)
def _count_step(timestep: Tensor, progress: Tensor) -> None:
    """Timesteps fall within a video, and repeat when guidance calls the model twice a step."""
    now = float(timestep.max())  # a conditioning frame's tokens stay at 0
    last = float(progress[_LAST_TIMESTEP])
    if now > last:
        progress[_STEP] = 0
    elif now < last:
        progress[_STEP] += 1
    progress[_LAST_TIMESTEP] = now


@torch.library.custom_op("skiptile_diffusers::attend", mutates_args=(), tags=_READS_ON_THE_HOST)
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text_lengths: Tensor | None,
    progress: Tensor,
    dense_steps: int,
    frames: int,
    frame_tokens: int,
    text_first: bool,
    density: float,
    sink: int,
) -> Tensor:
    video_tokens = frames * frame_tokens
    layout = video.Layout(frames, frame_tokens, q.shape[1] - video_tokens, text_first)
    half_width = video.half_width(layout, density, sink=sink)
    if half_width < video_tokens and float(progress[_STEP]) >= dense_steps:
        return video.attention(
            q, k, v, layout, half_width=half_width, sink=sink, text_lengths=text_lengths
        )
    key_lengths = None if text_lengths is None else video_tokens + text_lengths
    return attention.dense(q, k, v, key_lengths=key_lengths)


@_attend.register_fake
def _attend_fake(q: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape)


class Schedule:
    """The grid and the step of the model's current call, shared by its processors."""

    def __init__(self, dense_steps: int) -> None:
        self._dense_steps = dense_steps
        with torch.inference_mode(False):  # an inference tensor could not be updated outside it
            self._progress = torch.tensor([-math.inf, 0], dtype=torch.float64, device="cpu")
        self.forget_grid()

    def forget_grid(self) -> None:
        self.frames = self.frame_tokens = 0

    def begin_call(self, frames: int, frame_tokens: int, timestep: Tensor) -> None:
        self.frames, self.frame_tokens = frames, frame_tokens
        if self._dense_steps:  # reading the timestep waits for the GPU
            _count_step(timestep, self._progress)

    def check_input(self, video_tokens: int, q: Tensor) -> None:
        if video_tokens != self.frames * self.frame_tokens:
            raise RuntimeError(
                f"{_OPERATION}: a layer got {video_tokens} video tokens, but the hook saw "
                f"{self.frames * self.frame_tokens}; call the model itself, not its forward "
                "method, and do not put back processors that were replaced"
            )
        if q.requires_grad:
            raise ValueError(
                f"{_OPERATION}: the model's weights or inputs require a gradient, but skiptile has "
                "no backward pass; call it under torch.no_grad()"
            )
        if q.is_cuda and q.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(
                f"{_OPERATION}: the model computes in {q.dtype}, "
                "but a GPU needs torch.bfloat16 or torch.float16"
            )

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        density: float,
        *,
        sink: int = 0,
        text_first: bool = False,
        text_lengths: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, heads * head_dim]. Only text that follows the video can have lengths."""
        timing = self._progress, self._dense_steps
        mask = self.frames, self.frame_tokens, text_first, density, sink
        heads: Tensor = _attend(q, k, v, text_lengths, *timing, *mask)
        return heads.flatten(2)
