"""Sparse attention for video models (Sparse VideoGen). See docs/video.md."""

from collections.abc import Callable
from dataclasses import dataclass

from . import _checks, _native
from ._arrays import AnyArray, Array, empty, empty_like, shape_of
from ._checks import Precision
from ._dispatch import constant_when_compiled, define

__all__ = ["Layout", "attention", "half_width", "place", "profile", "restore"]

_LAYOUT = "SymInt frames, SymInt frame_tokens, SymInt text_tokens, bool text_first"
_place = define(
    "video.place", f"video_place(Tensor x, Tensor head_kinds, Tensor(a!) out, {_LAYOUT}) -> ()"
)
_restore = define(
    "video.restore", f"video_restore(Tensor x, Tensor head_kinds, Tensor(a!) out, {_LAYOUT}) -> ()"
)
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? text_lengths"
_OPTIONS = "SymInt half_width, SymInt sink, float? scale, SymInt samples, SymInt seed"
_profile = define(
    "video.profile", f"video_profile({_INPUTS}, Tensor(a!) out, {_LAYOUT}, {_OPTIONS}) -> ()"
)
_attention = define(
    "video.attention",
    f"video_attention({_INPUTS}, Tensor? head_kinds, Tensor(a!) out, {_LAYOUT}, {_OPTIONS}, "
    "int precision=0) -> ()",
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


@constant_when_compiled
def _half_width(frames: int, frame_tokens: int, text_tokens: int, density: float, sink: int) -> int:
    return int(
        _native.function("video_half_width")(frames, frame_tokens, text_tokens, density, sink)
    )


def half_width(layout: Layout, density: float, *, sink: int = 0) -> int:
    """The multiple of 128 whose mask covers the share of all pairs that is nearest to `density`.

    The text and the sink count towards that share. A density of 1 gives dense attention.
    """
    operation = "video.half_width"
    frames, frame_tokens, text_tokens, _ = _fields(operation, layout)
    density = _checks.real(operation, "density", density)
    sink = _checks.integer(operation, "sink", sink, 0)
    return int(_half_width(frames, frame_tokens, text_tokens, density, sink))


def _options(
    operation: str, half_width: int, sink: int, scale: float | None, samples: int, seed: int
) -> tuple[int, int, float | None, int, int]:
    return (
        _checks.integer(operation, "half_width", half_width, 1),
        _checks.integer(operation, "sink", sink, 0),
        _checks.optional_real(operation, "scale", scale),
        _checks.integer(operation, "samples", samples, 1),
        _checks.integer(operation, "seed", seed, 0),
    )


def profile(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    layout: Layout,
    *,
    half_width: int,
    sink: int = 0,
    text_lengths: AnyArray | None = None,
    scale: float | None = None,
    samples: int = 64,
    seed: int = 0,
    out: Array | None = None,
) -> Array:
    """Whether each head comes closer to dense attention as a spatial (0) or a temporal (1) one.

    Judges by `samples` video queries drawn from `seed`, and returns int32 [batch, heads]. The other
    arguments are those of `attention`.
    """
    fields = _fields("video.profile", layout)
    options = _options("video.profile", half_width, sink, scale, samples, seed)
    if out is None:
        batch, _, heads, _ = shape_of("video.profile", "q", q, 4)
        out = empty(q, (batch, heads), "int32")
    _profile(q, k, v, text_lengths, out, *fields, *options)
    return out


def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    layout: Layout,
    *,
    half_width: int,
    sink: int = 0,
    text_lengths: AnyArray | None = None,
    head_kinds: AnyArray | None = None,
    scale: float | None = None,
    samples: int = 64,
    seed: int = 0,
    precision: Precision = None,
    out: Array | None = None,
) -> Array:
    """Sparse attention over a video and its text, with tokens in their original order.

    Args:
        q, k, v: [batch, tokens, heads, head_dim]; k and v may have fewer heads.
        half_width, sink: after placement, video query i sees video key j if |i - j| < half_width
            or j < sink. Text queries see every video key.
        text_lengths: [batch]; every query sees that many text keys. By default, all of them.
        head_kinds: [batch, heads], as for `place`. By default, `profile` chooses them with
            `samples` and `seed`.
        precision: "int8" multiplies in 8 bits, as in `attention.dense`.
    """
    fields = _fields("video.attention", layout)
    options = _options("video.attention", half_width, sink, scale, samples, seed)
    code = _checks.precision("video.attention", precision)
    if out is None:
        out = empty(q, shape_of("video.attention", "q", q, 4))
    _attention(q, k, v, text_lengths, head_kinds, out, *fields, *options, code)
    return out
