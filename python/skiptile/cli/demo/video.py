"""Demo checks for skiptile.video."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import reference, video
from .arrays import Arrays, to_float64
from .check import Check, Verdict, bit_exact
from .inputs import Inputs

_FRAMES = 5


def _layouts(tokens: int) -> dict[str, video.Layout]:
    frame_tokens = tokens * 15 // 16 // _FRAMES
    text_tokens = tokens - _FRAMES * frame_tokens
    return {
        "text last": video.Layout(_FRAMES, frame_tokens, text_tokens),
        "text first": video.Layout(_FRAMES, frame_tokens, text_tokens, text_first=True),
        "no text": video.Layout(_FRAMES, tokens // _FRAMES),
    }


def _move(inputs: Inputs, arrays: Arrays, name: str, layout: video.Layout) -> Verdict:
    x = arrays.put(inputs.q[None, : layout.tokens])
    head_kinds = (np.arange(1, x.shape[2] + 1, dtype=np.int32) % 2)[None]
    return bit_exact(
        getattr(video, name)(x, layout, arrays.put(head_kinds)),
        getattr(reference.video, name)(to_float64(x), layout, head_kinds),
    )


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    inputs = inputs.shortened()
    for name in ("place", "restore"):
        for variant, layout in _layouts(len(inputs.q)).items():
            yield Check(f"video.{name}", variant, partial(_move, inputs, arrays, name, layout))
