"""Benchmark cases for video.profile and video.attention."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from .. import video
from .._tools.models import VIDEO_MODELS, VideoModel
from . import attention_baselines as baselines
from . import data
from .case import Case, Method, Workload

_FLEX_BLOCK = 128
_MATCH_LOGIT = 12  # a few matching keys then outweigh 100,000 others
_CPU_MODEL = VideoModel("8k", 1, 2, 128, video.Layout(8, 1000, 192), density=0.25)


def _video_range(layout: video.Layout) -> tuple[int, int]:
    first = layout.text_tokens if layout.text_first else 0
    return first, first + layout.frames * layout.frame_tokens


def planted_inputs(device: str, model: VideoModel) -> tuple[Tensor, Tensor, Tensor]:
    """Even heads attend to their own frame, and odd heads to their own patch in every frame."""
    layout, head_dim = model.layout, model.head_dim
    random = partial(data.random, device=device, dtype=data.attention_dtype(device))
    q, k, v = (random(model.batch, layout.tokens, model.heads, head_dim) for _ in "qkv")
    gain = (_MATCH_LOGIT / head_dim**0.5) ** 0.5
    of_frame = gain * random(layout.frames, 1, 1, head_dim)
    of_patch = gain * random(1, layout.frame_tokens, 1, head_dim)
    for x in (q, k):
        frames = x.mul_(0.5)[:, slice(*_video_range(layout))]
        grid = torch.unflatten(frames, 1, (layout.frames, layout.frame_tokens))
        grid[..., 0::2, :] += of_frame
        grid[..., 1::2, :] += of_patch
    return q, k, v


def _keys_seen(layout: video.Layout, half_width: int, sink: int, ends: Tensor) -> Tensor:
    """[tokens, len(ends)]: how many of the keys before each end a query sees, after placement."""
    first, last = _video_range(layout)
    query = torch.arange(layout.tokens, device=ends.device).unsqueeze(1) - first
    video_keys = ends.clamp(first, last) - first
    window_start = (query - half_width + 1).clamp(min=sink)
    in_window = (torch.minimum(query + half_width, video_keys) - window_start).clamp(min=0)
    seen = ends - video_keys + video_keys.clamp(max=sink) + in_window
    return torch.where((query >= 0) & (query < last - first), seen, ends)


def visible_pairs(layout: video.Layout, half_width: int, sink: int) -> int:
    return int(_keys_seen(layout, half_width, sink, torch.tensor([layout.tokens])).sum())


def flex_mask(device: str, layout: video.Layout, half_width: int, sink: int) -> BlockMask:
    first, last = _video_range(layout)
    sink_end = first + sink

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        text = (query < first) | (query >= last) | (key >= last)
        return text | (key < sink_end) | ((query - key).abs() < half_width)

    blocks = -(-layout.tokens // _FLEX_BLOCK)
    ends = (_FLEX_BLOCK * torch.arange(blocks + 1, device=device)).clamp(max=layout.tokens)
    pairs = torch.zeros(blocks, blocks, dtype=torch.int64, device=device)
    query_blocks = torch.arange(layout.tokens, device=device) // _FLEX_BLOCK
    pairs.index_add_(0, query_blocks, _keys_seen(layout, half_width, sink, ends).diff())
    touched, full = pairs[None, None] > 0, pairs[None, None] == _FLEX_BLOCK**2
    return baselines.flex_mask(touched, full, layout.tokens, _FLEX_BLOCK, sees)


def step(device: str, model: VideoModel) -> Workload:
    """The whole step. FlexAttention gets the same mask, but neither profiles nor moves tokens."""
    q, k, v = planted_inputs(device, model)
    layout, sink = model.layout, model.sink
    half_width = video.half_width(layout, model.density, sink=sink)
    kinds = video.profile(q, k, v, layout, half_width=half_width, sink=sink)
    rivals = baselines.in_place_of_sparse(q, k, v)
    if device == "cuda":
        mask = flex_mask(device, layout, half_width, sink)
        rivals["FlexAttention"] = partial(baselines.flex, q, k, v, mask)
    pairs = model.batch * model.heads * visible_pairs(layout, half_width, sink)
    return Workload(
        shape=f"{data.shape_text(*q.shape)}, {int(kinds.sum())} temporal",
        output="allocated",
        run=lambda: video.attention(q, k, v, layout, half_width=half_width, sink=sink),
        baselines=rivals,
        flops=4 * pairs * model.head_dim,
    )


def profile(device: str, model: VideoModel) -> Workload:
    q, k, v = planted_inputs(device, model)
    half_width = video.half_width(model.layout, model.density, sink=model.sink)
    return Workload(
        shape=data.shape_text(*q.shape),
        output="allocated",
        run=lambda: video.profile(q, k, v, model.layout, half_width=half_width, sink=model.sink),
        baselines={},
        bytes_moved=k.nbytes + v.nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    models = VIDEO_MODELS if device == "cuda" else (_CPU_MODEL,)
    for model in models:
        yield Case("video.profile", model.name, partial(profile, device, model))
    for model in models:
        yield Case("video.attention", model.name, partial(step, device, model), Method.ALTERNATING)
