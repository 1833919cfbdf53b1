"""Reference for `skiptile.video`."""

from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .attention import masked

if TYPE_CHECKING:
    from ..video import Layout


def _transpose_grid(
    x: ArrayLike, layout: "Layout", head_kinds: ArrayLike, rows: int, columns: int
) -> NDArray[Any]:
    """Read each temporal head's video tokens as a rows x columns grid, and transpose it."""
    source = np.asarray(x)
    if source.shape[1] != rows * columns + layout.text_tokens:
        raise ValueError(f"reference.video: {source.shape[1]} tokens do not fit {layout}")
    start = layout.text_tokens if layout.text_first else 0
    video = np.arange(start, start + rows * columns)
    transposed = video.reshape(rows, columns).T.ravel()
    moved = source.copy()
    for batch, head in np.argwhere(np.asarray(head_kinds) != 0):
        moved[batch, video, head] = source[batch, transposed, head]
    return moved


def place(x: ArrayLike, layout: "Layout", head_kinds: ArrayLike) -> NDArray[Any]:
    """x [batch, tokens, heads, head_dim], with its temporal heads ordered by patch, then frame."""
    return _transpose_grid(x, layout, head_kinds, layout.frames, layout.frame_tokens)


def restore(x: ArrayLike, layout: "Layout", head_kinds: ArrayLike) -> NDArray[Any]:
    """The inverse of `place`."""
    return _transpose_grid(x, layout, head_kinds, layout.frame_tokens, layout.frames)


def mask(
    layout: "Layout",
    *,
    temporal: bool,
    half_width: int,
    sink: int = 0,
    text_length: int | None = None,
    rows: ArrayLike | None = None,
) -> NDArray[np.bool_]:
    """[rows, tokens]: whether each query sees each key, both in the original order."""
    video_tokens = layout.frames * layout.frame_tokens
    tokens = np.arange(video_tokens + layout.text_tokens)
    queries = tokens if rows is None else np.asarray(rows, np.int64)
    in_video = tokens - (layout.text_tokens if layout.text_first else 0)
    in_text = tokens - (0 if layout.text_first else video_tokens)
    is_video = (in_video >= 0) & (in_video < video_tokens)

    frame, patch = np.divmod(in_video, max(layout.frame_tokens, 1))
    placed = patch * layout.frames + frame if temporal else in_video
    near = np.abs(placed[queries, None] - placed) < half_width
    sees_video = near | (placed < sink) | ~is_video[queries, None]
    sees_text = in_text < (layout.text_tokens if text_length is None else text_length)
    return np.where(is_video, sees_video, sees_text)


def half_width(layout: "Layout", density: float, *, sink: int = 0) -> int:
    """The multiple of 128 whose mask comes nearest to `density`; of two such, the smaller."""
    video_tokens = layout.frames * layout.frame_tokens
    if density == 1:
        return max(video_tokens, 1)
    all_pairs = (video_tokens + layout.text_tokens) ** 2
    sink = min(sink, video_tokens)
    at_any_width = all_pairs - video_tokens**2 + video_tokens * sink

    # Pairs at each distance whose key is no sink: with the query before it, and after it.
    distance = np.arange(video_tokens)
    before = video_tokens - np.maximum(distance, sink)
    after = np.where(distance > 0, np.maximum(video_tokens - distance - sink, 0), 0)

    def miss(width: int) -> Fraction:
        pairs = at_any_width + int(before[:width].sum() + after[:width].sum())
        return abs(pairs - Fraction(density) * all_pairs)

    return min(range(128, video_tokens + 129, 128), key=miss)


def sample_rows(layout: "Layout", samples: int = 64, seed: int = 0) -> NDArray[np.int64]:
    """The queries that the profile judges: one from each run of video tokens, by SplitMix64."""
    video_tokens = layout.frames * layout.frame_tokens
    runs = min(samples, video_tokens)
    rows = []
    for run in range(runs):
        start, end = run * video_tokens // runs, (run + 1) * video_tokens // runs
        bits = (seed + (run + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        rows.append(start + (bits ^ bits >> 31) % (end - start))
    return np.array(rows, np.int64) + (layout.text_tokens if layout.text_first else 0)


def profile_errors(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    layout: "Layout",
    *,
    half_width: int,
    sink: int = 0,
    text_lengths: ArrayLike | None = None,
    scale: float | None = None,
    samples: int = 64,
    seed: int = 0,
) -> NDArray[np.float64]:
    """[batch, heads, kind]: the mean squared error of the samples against dense attention."""
    batch, tokens, heads, head_dim = np.shape(q)
    rows = sample_rows(layout, samples, seed)
    attend = partial(
        attention, q, k, v, layout, sink=sink, text_lengths=text_lengths, scale=scale, rows=rows
    )
    spatial, temporal = np.zeros((batch, heads)), np.ones((batch, heads))
    dense = attend(half_width=tokens, head_kinds=spatial)
    squares = [
        np.square(attend(half_width=half_width, head_kinds=kinds) - dense).sum(axis=(1, 3))
        for kinds in (spatial, temporal)
    ]
    return np.asarray(np.stack(squares, axis=-1) / max(len(rows) * head_dim, 1), np.float64)


def profile(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, layout: "Layout", **options: Any
) -> NDArray[np.int32]:
    """[batch, heads]: 1 where the temporal error of `profile_errors` is the smaller."""
    errors = profile_errors(q, k, v, layout, **options)
    return (errors[..., 1] < errors[..., 0]).astype(np.int32)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    layout: "Layout",
    *,
    half_width: int,
    sink: int = 0,
    text_lengths: ArrayLike | None = None,
    head_kinds: ArrayLike | None = None,
    scale: float | None = None,
    samples: int = 64,
    seed: int = 0,
    rows: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """[batch, rows, heads, channels]. No token moves here: the mask is in the original order."""
    if head_kinds is None:
        options = {"text_lengths": text_lengths, "scale": scale, "samples": samples, "seed": seed}
        head_kinds = profile(q, k, v, layout, half_width=half_width, sink=sink, **options)
    kinds = np.asarray(head_kinds)

    def head_mask(entry: int, head: int, rows: NDArray[Any]) -> NDArray[np.bool_]:
        return mask(
            layout,
            temporal=bool(kinds[entry, head]),
            half_width=half_width,
            sink=sink,
            text_length=None if text_lengths is None else int(np.asarray(text_lengths)[entry]),
            rows=rows,
        )

    return masked(q, k, v, head_mask, scale=scale, rows=rows).out
