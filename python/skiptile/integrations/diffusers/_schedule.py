"""Counts denoising steps, and attends densely or sparsely by that count.

The count and the grid live in a CPU tensor that only two opaque operations touch. So torch.compile
has no Python value to specialise on, and one graph serves every step and every size of video.
"""

import math
import warnings
from typing import cast

import torch
from torch import Tensor

from ... import _native, attention, video
from ..._checks import Precision
from .._precision import precision_for
from ._steps import next_step, why_every_step_is_dense

OPERATION = "diffusers.enable_sparse_attention"
_READS_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)
# The entries of a state tensor.
_LAST_TIMESTEP, _STEP, _FRAMES, _FRAME_TOKENS, _WARNED_OF_STEPS, _WARNED_OF_DENSITY = range(6)
_DENSITY_TOLERANCE = 0.1  # relative; a video of a real size comes within a few percent


def _warn_once(state: Tensor, entry: int, message: str) -> None:
    if not state[entry]:
        state[entry] = 1
        warnings.warn(f"{OPERATION}: {message}", stacklevel=2)


def _count_step(state: Tensor, now: float, dense_steps: int, video_steps: int) -> None:
    last, step = float(state[_LAST_TIMESTEP]), int(state[_STEP])
    if now == last:
        return
    state[_LAST_TIMESTEP], state[_STEP] = now, next_step(step, last, now)
    if cause := why_every_step_is_dense(step, last, now, dense_steps, video_steps):
        message = f"dense_steps is {dense_steps}, but {cause}, so it runs at a density of 1"
        _warn_once(state, _WARNED_OF_STEPS, f"{message}; lower dense_steps")


@torch.library.custom_op(
    "skiptile_diffusers::begin_call", mutates_args=["state"], tags=_READS_ON_THE_HOST
)
def _begin_call(
    state: Tensor,
    frames: int,
    frame_tokens: int,
    timestep: Tensor,
    dense_steps: int,
    video_steps: int,
) -> None:
    state[_FRAMES], state[_FRAME_TOKENS] = frames, frame_tokens
    if dense_steps:  # reading the timestep waits for the GPU
        now = float(timestep.max())  # a conditioning frame's tokens stay at 0
        _count_step(state, now, dense_steps, video_steps)


def _warn_of_another_density(
    state: Tensor, layout: video.Layout, density: float, half_width: int, sink: int
) -> None:
    sizes = layout.frames, layout.frame_tokens, layout.text_tokens
    real = _native.function("video_density")(*sizes, half_width, sink)
    if abs(real - density) > _DENSITY_TOLERANCE * density:
        _warn_once(
            state,
            _WARNED_OF_DENSITY,
            f"density is {density:g}, but {layout.frames} frames of {layout.frame_tokens} tokens "
            f"run at a density of {real:.2f}: the text and the sink are always seen, and the band "
            "widens in steps of 128 tokens",
        )


@torch.library.custom_op(
    "skiptile_diffusers::attend", mutates_args=["state"], tags=_READS_ON_THE_HOST
)
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text_lengths: Tensor | None,
    state: Tensor,
    dense_steps: int,
    video_tokens: int,
    text_first: bool,
    density: float,
    sink_frames: int,
    wanted: str | None = None,  # a `Precision`, which a schema cannot name
) -> Tensor:
    frames, frame_tokens = int(state[_FRAMES]), int(state[_FRAME_TOKENS])
    if video_tokens != frames * frame_tokens:
        raise RuntimeError(
            f"{OPERATION}: a layer got {video_tokens} video tokens, but the hook saw "
            f"{frames * frame_tokens}; call the model itself, not its forward method, and do not "
            "put back processors that were replaced"
        )
    precision = precision_for(cast(Precision, wanted), q.shape[1], k.shape[1])
    if not dense_steps or state[_STEP] >= dense_steps:
        layout = video.Layout(frames, frame_tokens, q.shape[1] - video_tokens, text_first)
        sink = sink_frames * frame_tokens
        half_width = video.half_width(layout, density, sink=sink)
        _warn_of_another_density(state, layout, density, half_width, sink)
        if half_width < video_tokens:
            return video.attention(
                q,
                k,
                v,
                layout,
                half_width=half_width,
                sink=sink,
                text_lengths=text_lengths,
                precision=precision,
            )
    key_lengths = None if text_lengths is None else video_tokens + text_lengths
    return attention.dense(q, k, v, key_lengths=key_lengths, precision=precision)


@_attend.register_fake
def _attend_fake(q: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape)


class Schedule:
    """The grid and the step of the model's current call, shared by its processors."""

    def __init__(self, dense_steps: int, precision: Precision) -> None:
        self._dense_steps = dense_steps
        self._precision = precision
        with torch.inference_mode(False):  # an inference tensor could not be updated outside it
            self._state = torch.zeros(_WARNED_OF_DENSITY + 1, dtype=torch.float64, device="cpu")
        self._state[_LAST_TIMESTEP], self._state[_STEP] = -math.inf, -1
        # Under dynamic=True its size would share a symbol with any equal size of the first video.
        torch._dynamo.mark_static(self._state)

    def forget_grid(self) -> None:
        self._state[_FRAMES] = 0

    def begin_call(self, frames: int, frame_tokens: int, timestep: Tensor, steps: int) -> None:
        """`steps` is the number that the video has, or 0 if that is not known."""
        _begin_call(self._state, frames, frame_tokens, timestep, self._dense_steps, steps)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        video_tokens: int,
        density: float,
        *,
        sink_frames: int = 0,
        text_first: bool = False,
        text_lengths: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, heads * head_dim]. Only text that follows the video can have lengths."""
        timing = self._state, self._dense_steps
        mask = video_tokens, text_first, density, sink_frames
        heads: Tensor = _attend(q, k, v, text_lengths, *timing, *mask, self._precision)
        return heads.flatten(2)
