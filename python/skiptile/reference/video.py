"""Reference for `skiptile.video`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
