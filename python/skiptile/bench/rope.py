"""Benchmark cases for skiptile.rope."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .. import rope
from .._tools.models import QWEN3_VL, ROPE_MODELS, WAN, RopeModel, VideoModel
from . import data
from .case import Call, Case, Method, Workload

_MAX_POSITION = 32768
_CACHE_WIDTH = 128

Rotation = Callable[[Tensor, Tensor, Tensor], None]


def _rotate_pairs(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> None:
    x_sin = x * sin
    x.mul_(cos).addcmul_(y, sin, value=-1)
    torch.addcmul(x_sin, y, cos, out=y)


def _rotate_halves(channels: Tensor, cos: Tensor, sin: Tensor) -> None:
    x, y = channels.chunk(2, dim=-1)
    _rotate_pairs(x, y, cos, sin)


def _rotate_adjacent(channels: Tensor, cos: Tensor, sin: Tensor) -> None:
    _rotate_pairs(channels[..., 0::2], channels[..., 1::2], cos, sin)


def _rotate_complex(channels: Tensor, cos: Tensor, sin: Tensor) -> None:
    wide = channels.float()
    wide.view(torch.complex64).mul_(torch.complex(cos.float(), sin.float()))
    channels.copy_(wide)


_ROTATIONS: dict[str, dict[str, Rotation]] = {
    "half": {"addcmul": _rotate_halves},
    "adjacent": {"addcmul": _rotate_adjacent, "complex product": _rotate_complex},
}


def _rotated_bytes_per_token(model: RopeModel) -> int:
    return (model.heads + model.kv_heads) * 2 * model.frequencies * torch.bfloat16.itemsize


def packed_qkv(device: str, model: RopeModel, tokens: int) -> Workload:
    heads = [model.heads, model.kv_heads, model.kv_heads]
    qkv = data.random(tokens, sum(heads), model.head_dim, device=device)
    q, k, _ = qkv.split_with_sizes(heads, dim=1)
    cos_sin = data.cos_sin(_MAX_POSITION, model.frequencies, device).bfloat16()
    positions = torch.randint(min(tokens, _MAX_POSITION), (3, tokens), device=device)
    axes = rope.axis_map(model.layout, model.sections)
    axis_of_column = torch.tensor(axes + axes, device=device)
    rotated = [x[..., : 2 * model.frequencies] for x in (q, k)]

    def run() -> Tensor:
        rope.apply_(q, k, cos_sin, positions, axes=axes, pairing=model.pairing)
        return qkv

    def eager(rotate: Rotation) -> Tensor:
        rows = positions.T.index_select(1, axis_of_column)
        cos, sin = cos_sin.gather(0, rows).unsqueeze(1).chunk(2, dim=-1)
        for channels in rotated:
            rotate(channels, cos, sin)
        return qkv

    return Workload(
        shape=data.shape_text(tokens, model.heads + model.kv_heads, model.head_dim),
        output="in place",
        run=run,
        baselines={name: partial(eager, way) for name, way in _ROTATIONS[model.pairing].items()},
        bytes_moved=2 * tokens * _rotated_bytes_per_token(model),
    )


def per_token_tables(device: str, model: VideoModel, tokens: int) -> Workload:
    qk = data.random(2, model.batch, tokens, model.heads, model.head_dim, device=device)
    q, k = qk.unbind()
    cos, sin = data.cos_sin(tokens, model.head_dim // 2, device).chunk(2, dim=1)

    def run() -> Tensor:
        rope.apply_(q, k, (cos, sin), None, pairing="adjacent")
        return qk

    def eager(rotate: Rotation) -> Tensor:
        for channels in (q, k):
            rotate(channels, cos.unsqueeze(1), sin.unsqueeze(1))
        return qk

    return Workload(
        shape=data.shape_text(model.batch, tokens, 2 * model.heads, model.head_dim),
        output="in place",
        run=run,
        baselines={name: partial(eager, way) for name, way in _ROTATIONS["adjacent"].items()},
        bytes_moved=2 * qk.nbytes,
    )


def gather_prefill(device: str, sequences: int, longest: int) -> Workload:
    cache = data.random(_MAX_POSITION, _CACHE_WIDTH, device=device)
    lengths = torch.randint(1, longest + 1, (sequences,), device=device)
    total = int(lengths.sum())
    out = cache.new_empty(total, _CACHE_WIDTH)

    def concatenate() -> Tensor:
        return torch.cat([cache[:length] for length in lengths.tolist()], out=out)

    def index() -> Tensor:
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths, output_size=total)
        return torch.index_select(cache, 0, torch.arange(total, device=device) - starts, out=out)

    return Workload(
        shape=data.shape_text(*out.shape),
        output="out=",
        run=lambda: rope.gather_prefill(cache, lengths, out=out),
        baselines={"cat": concatenate, "index_select": index},
        # The sequences share their rows of the cache, so each counts once.
        bytes_moved=out.nbytes + cache[: int(lengths.max())].nbytes,
    )


def gather_decode(device: str, sequences: int) -> Workload:
    cache = data.random(_MAX_POSITION, _CACHE_WIDTH, device=device)
    # No length is 0, which spares the baselines a mask for padding slots.
    lengths = torch.randint(1, _MAX_POSITION + 1, (sequences,), device=device)
    baselines: dict[str, Call] = {
        "index_select": lambda: cache.index_select(0, lengths - 1),
        "indexing": lambda: cache[lengths - 1],
    }
    return Workload(
        shape=data.shape_text(sequences, _CACHE_WIDTH),
        output="allocated",
        run=lambda: rope.gather_decode(cache, lengths),
        baselines=baselines,
        bytes_moved=2 * cache[:sequences].nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    def tokens(on_gpu: int, bytes_per_token: int) -> int:
        if device == "cuda":
            return on_gpu
        return 256 * -(-data.beyond_cpu_cache() // (256 * bytes_per_token))

    for model in ROPE_MODELS:
        count = tokens(8192, _rotated_bytes_per_token(model))
        yield Case("rope.apply_", model.name, partial(packed_qkv, device, model, count))
    count = tokens(WAN.layout.tokens, 2 * WAN.heads * WAN.head_dim * torch.bfloat16.itemsize)
    yield Case("rope.apply_", "Wan, fp32 tables", partial(per_token_tables, device, WAN, count))
    yield Case(
        "rope.apply_", "Qwen3-VL decode", partial(packed_qkv, device, QWEN3_VL, 16), Method.PER_CALL
    )
    sequences = 256 if device == "cuda" else 64
    yield Case(
        "rope.gather_prefill",
        f"{sequences} prompts",
        partial(gather_prefill, device, sequences, 8192),
    )
    yield Case(
        "rope.gather_decode", "64 slots", partial(gather_decode, device, 64), Method.PER_CALL
    )
