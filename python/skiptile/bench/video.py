"""Benchmark cases for skiptile.video."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import video
from .._tools.models import HUNYUAN_VIDEO, VIDEO_MODELS, VideoModel
from . import data
from .case import Case, Workload


class _EagerPlacement:
    """Placement in PyTorch. What depends on the shapes alone is prepared here, and not timed."""

    def __init__(self, x: Tensor, out: Tensor, layout: video.Layout, restore: bool) -> None:
        self.x, self.out = x, out
        first = layout.text_tokens if layout.text_first else 0
        self.video = slice(first, first + layout.frames * layout.frame_tokens)
        self.text = slice(0, first) if layout.text_first else slice(self.video.stop, None)
        grid = layout.frames, layout.frame_tokens
        self.source_grid = grid[::-1] if restore else grid

        # The index in memory of each row of head_dim channels, and of its source if temporal.
        head_dim = x.shape[3]
        rows = torch.arange(x.numel() // head_dim, device=x.device)
        self.rows = rows.as_strided(x.shape[:3], [stride // head_dim for stride in x.stride()[:3]])
        self.temporal_rows = self.rows.clone()
        video_rows = torch.unflatten(self.rows[:, self.video], 1, self.source_grid)
        self.temporal_rows[:, self.video] = video_rows.transpose(1, 2).flatten(1, 2)
        self.sources = torch.empty_like(self.rows)

    def index_rows(self, head_kinds: Tensor) -> Tensor:
        torch.where(head_kinds.unsqueeze(1) != 0, self.temporal_rows, self.rows, out=self.sources)
        count, head_dim = self.sources.numel(), self.x.shape[3]
        x, out = (
            whole.as_strided((count, head_dim), (head_dim, 1)) for whole in (self.x, self.out)
        )
        torch.index_select(x, 0, self.sources.as_strided((count,), (1,)), out=out)
        return self.out

    def copy_heads(self, head_kinds: Tensor) -> Tensor:
        # A strided copy moves one element at a time, so wide elements make it faster.
        x, out = self.x.view(torch.int64), self.out.view(torch.int64)
        out[:, self.text] = x[:, self.text]
        for batch, kinds in enumerate(head_kinds.tolist()):
            for head, temporal in enumerate(kinds):
                source, target = x[batch, self.video, head], out[batch, self.video, head]
                if temporal:
                    source = torch.unflatten(source, 0, self.source_grid).transpose(0, 1)
                target.view(source.shape).copy_(source)
        return self.out


def placement(device: str, model: VideoModel, *, restore: bool, heads_first: bool) -> Workload:
    batch, tokens, heads, head_dim = model.batch, model.layout.tokens, model.heads, model.head_dim
    if heads_first:
        x = data.random(batch, heads, tokens, head_dim, device=device).transpose(1, 2)
    else:
        x = data.random(batch, tokens, heads, head_dim, device=device)
    out = torch.empty_like(x)
    head_kinds = (torch.randperm(batch * heads) % 2).view(batch, heads).to(device, torch.int32)
    move = video.restore if restore else video.place
    eager = _EagerPlacement(x, out, model.layout, restore)
    return Workload(
        shape=data.shape_text(*x.shape),
        output="out=",
        run=lambda: move(x, model.layout, head_kinds, out=out),
        baselines={
            "index_select": partial(eager.index_rows, head_kinds),
            "copy_ per head": partial(eager.copy_heads, head_kinds),
        },
        bytes_moved=2 * x.nbytes,
    )


def _with_smaller_frames(model: VideoModel) -> VideoModel:
    """Keeps the number of frames, which sets the pattern of accesses."""
    token_bytes = model.batch * model.heads * model.head_dim * torch.bfloat16.itemsize
    frame_tokens = -(-data.beyond_cpu_cache() // (token_bytes * model.layout.frames))
    return replace(model, layout=replace(model.layout, frame_tokens=frame_tokens))


def cases(device: str) -> Iterator[Case]:
    variants = [(model, False) for model in VIDEO_MODELS] + [(HUNYUAN_VIDEO, True)]
    for operation, restore in (("video.place", False), ("video.restore", True)):
        for model, heads_first in variants:
            sized = model if device == "cuda" else _with_smaller_frames(model)
            yield Case(
                operation,
                f"{model.name} {'BHSD' if heads_first else 'BSHD'}",
                partial(placement, device, sized, restore=restore, heads_first=heads_first),
            )
