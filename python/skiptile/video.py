"""Sparse attention for video models (Sparse VideoGen). See docs/video.md."""

from collections.abc import Callable
from dataclasses import dataclass

from . import _checks
from ._arrays import AnyArray, Array, empty_like, shape_of
from ._dispatch import define

__all__ = ["Layout", "place", "restore"]

_LAYOUT = "SymInt frames, SymInt frame_tokens, SymInt text_tokens, bool text_first"
_place = define(
    "video.place", f"video_place(Tensor x, Tensor head_kinds, Tensor(a!) out, {_LAYOUT}) -> ()"
)
_restore = define(
    "video.restore", f"video_restore(Tensor x, Tensor head_kinds, Tensor(a!) out, {_LAYOUT}) -> ()"
)


@dataclass(frozen=True)
class Layout:
    """A sequence of `frames` frames of `frame_tokens` tokens, with text before or after them."""

    frames: int
    frame_tokens: int
    text_tokens: int = 0
    text_first: bool = False

    def __post_init__(self) -> None:
        _checks.integer_fields("video.Layout", self, frames=0, frame_tokens=0, text_tokens=0)
        _checks.instance("video.Layout", "text_first", self.text_first, bool)

    @property
    def tokens(self) -> int:
        """Video and text tokens together."""
        return self.frames * self.frame_tokens + self.text_tokens


def _fields(operation: str, layout: Layout) -> tuple[int, int, int, bool]:
    _checks.instance(operation, "layout", layout, Layout)
    return layout.frames, layout.frame_tokens, layout.text_tokens, layout.text_first


def _move(
    operation: str,
    kernel: Callable[..., None],
    x: Array,
    layout: Layout,
    head_kinds: AnyArray,
    out: Array | None,
) -> Array:
    fields = _fields(operation, layout)
    if out is None:
        shape_of(operation, "x", x, 4)
        out = empty_like(x)
    kernel(x, head_kinds, out, *fields)
    return out


def place(x: Array, layout: Layout, head_kinds: AnyArray, *, out: Array | None = None) -> Array:
    """Copy x, moving video token (frame f, patch p) of each temporal head to p * frames + f.

    x is [batch, tokens, heads, head_dim]. `head_kinds` is [batch, heads]: 0 marks a spatial head,
    which stays as it is, and any other value a temporal one. Text tokens stay where they are.
    """
    return _move("video.place", _place, x, layout, head_kinds, out)


def restore(x: Array, layout: Layout, head_kinds: AnyArray, *, out: Array | None = None) -> Array:
    """The inverse of `place`."""
    return _move("video.restore", _restore, x, layout, head_kinds, out)
