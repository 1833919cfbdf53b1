"""Demo checks for skiptile.video."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference, video
from .._tools.models import VIDEO_MODELS, VideoModel
from .arrays import Arrays, to_float64
from .attention import Operands, token_count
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


def _alternating_kinds(heads: int) -> NDArray[Any]:
    return (np.arange(1, heads + 1, dtype=np.int32) % 2)[None]


def _move(inputs: Inputs, arrays: Arrays, name: str, layout: video.Layout) -> Verdict:
    x = arrays.put(inputs.q[None, : layout.tokens])
    head_kinds = _alternating_kinds(x.shape[2])
    return bit_exact(
        getattr(video, name)(x, layout, arrays.put(head_kinds)),
        getattr(reference.video, name)(to_float64(x), layout, head_kinds),
    )


def _half_width(model: VideoModel) -> Verdict:
    width = video.half_width(model.layout, model.density, sink=model.sink)
    expected = reference.video.half_width(model.layout, model.density, sink=model.sink)
    passed = width == expected
    return Verdict(passed, "exact" if passed else f"should be {expected}", str(width))


def _window(layout: video.Layout) -> dict[str, Any]:
    """Without text, the first frame is the sink, as in Wan."""
    return {
        "half_width": layout.frame_tokens,
        "sink": 0 if layout.text_tokens else layout.frame_tokens,
    }


def _kinds(x: Operands, layout: video.Layout) -> tuple[NDArray[Any], NDArray[Any]]:
    """The reference's kind of each head, and whether rounding could make it the other one."""
    errors = reference.video.profile_errors(x.q, x.k, x.v, layout, **_window(layout))
    spatial, temporal = errors[..., 0], errors[..., 1]
    noise = 0.01 * np.maximum(spatial, temporal) + 2.0**-16 * np.square(x.v).mean()
    return temporal < spatial, np.abs(temporal - spatial) <= noise


def _profile(inputs: Inputs, arrays: Arrays, layout: video.Layout) -> Verdict:
    x = Operands(inputs, arrays, layout.tokens)
    q, k, v = x.on_device
    result = video.profile(q, k, v, layout, **_window(layout))
    kinds, too_close = _kinds(x, layout)
    return bit_exact(result, np.where(too_close, to_float64(result) == 1, kinds))


def _attention(inputs: Inputs, arrays: Arrays, layout: video.Layout, profiled: bool) -> Verdict:
    x = Operands(inputs, arrays, layout.tokens)
    q, k, v = x.on_device
    options = _window(layout)
    exact = partial(reference.video.attention, x.q, x.k, x.v_and_magnitude, layout, **options)
    if not profiled:
        kinds = _alternating_kinds(x.q.shape[2])
        result = video.attention(q, k, v, layout, head_kinds=arrays.put(kinds), **options)
        return x.judge(result, exact(head_kinds=kinds))

    result = video.attention(q, k, v, layout, **options)
    kinds, too_close = _kinds(x, layout)
    expected = exact(head_kinds=kinds)
    if too_close.any():  # such a head may be of either kind, so it is held to the nearer result
        other = exact(head_kinds=kinds ^ too_close)
        misses = [
            np.square(to_float64(result) - both[..., : x.q.shape[3]]).sum((1, 3), keepdims=True)
            for both in (expected, other)
        ]
        expected = np.where(misses[0] <= misses[1], expected, other)
    return x.judge(result, expected)


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    inputs = inputs.shortened()
    for name in ("place", "restore"):
        for variant, layout in _layouts(len(inputs.q)).items():
            yield Check(f"video.{name}", variant, partial(_move, inputs, arrays, name, layout))
    for model in VIDEO_MODELS:
        yield Check("video.half_width", model.name, partial(_half_width, model))
    layouts = _layouts(token_count(inputs))
    for variant, layout in layouts.items():
        yield Check("video.profile", variant, partial(_profile, inputs, arrays, layout))
    for variant, layout in layouts.items():
        profiled = not layout.text_first
        label = f"{variant}, {'profiled' if profiled else 'kinds given'}"
        yield Check("video.attention", label, partial(_attention, inputs, arrays, layout, profiled))
