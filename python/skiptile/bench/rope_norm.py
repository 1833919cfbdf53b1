"""Benchmark cases for rope.norm_apply_."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import rope
from .._tools.models import QWEN3_VL, WAN
from . import data
from .case import Case, Method, Workload
from .rotation import in_rotation

_EPS = 1e-6
_PAGE_SIZE = 64
_DECODE_LAYERS = 32


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, _EPS)


class _DecoderLayer:
    """Qwen3-VL's: a norm for each head, three position axes, and a paged cache."""

    def __init__(self, device: str, tokens: int) -> None:
        model, random = QWEN3_VL, partial(data.random, device=device)
        self.heads = [model.heads, model.kv_heads, model.kv_heads]
        self.qkv = random(tokens, sum(self.heads), model.head_dim)
        self.weights = [1 + random(model.head_dim) / 64 for _ in "qk"]
        self.cos_sin = data.cos_sin(tokens, model.frequencies, device).bfloat16()
        self.positions = torch.randint(tokens, (3, tokens), device=device)
        self.axes = rope.axis_map(model.layout, model.sections)
        self.axis_of_column = torch.tensor(self.axes * 2, device=device)
        pages = tokens // _PAGE_SIZE + 1
        self.cache = [random(pages, _PAGE_SIZE, model.kv_heads, model.head_dim) for _ in "kv"]
        self.slots = torch.randperm(pages * _PAGE_SIZE, device=device)[:tokens]

    def fused(self) -> Tensor:
        q, k, v = self.qkv.split_with_sizes(self.heads, dim=1)
        q_weight, k_weight = self.weights
        rope.norm_apply_(
            q,
            k,
            q_weight,
            k_weight,
            self.cos_sin,
            self.positions,
            axes=self.axes,
            v=v,
            cache=self.cache,
            slots=self.slots,
        )
        return q

    def plain(self) -> Tensor:
        """It writes nothing back and knows no padding slots, which only spares PyTorch work."""
        q, k, v = self.qkv.split_with_sizes(self.heads, dim=1)
        rows = self.positions.T.index_select(1, self.axis_of_column)
        cos, sin = self.cos_sin.gather(0, rows).unsqueeze(1).chunk(2, dim=-1)

        def turned(channels: Tensor, weight: Tensor) -> Tensor:
            x, y = _normed(channels, weight).chunk(2, dim=-1)
            return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)

        for pages, new in zip(self.cache, (turned(k, self.weights[1]), v), strict=True):
            pages.flatten(0, 1)[self.slots] = new
        return turned(q, self.weights[0])


def prefill(device: str, tokens: int) -> Workload:
    layer = _DecoderLayer(device, tokens)
    q, k, v = layer.qkv.split_with_sizes(layer.heads, dim=1)
    return Workload(
        shape=data.shape_text(*layer.qkv.shape),
        output="in place",
        run=layer.fused,
        baselines={"eager": layer.plain},
        bytes_moved=2 * q.nbytes + 3 * k.nbytes + 2 * v.nbytes,
    )


def decode(device: str, tokens: int) -> Workload:
    layers = [_DecoderLayer(device, tokens) for _ in range(_DECODE_LAYERS)]
    rivals: dict[str, Callable[[_DecoderLayer], Tensor]] = {
        "torch.compile": torch.compile(_DecoderLayer.plain, dynamic=False, fullgraph=True),
        "eager": _DecoderLayer.plain,
    }
    return replace(
        prefill(device, tokens),
        run=in_rotation(device, _DecoderLayer.fused, layers),
        baselines={name: in_rotation(device, rival, layers) for name, rival in rivals.items()},
        calls=_DECODE_LAYERS,
    )


def across_heads(device: str, tokens: int) -> Workload:
    qk = data.random(2, tokens, WAN.heads, WAN.head_dim, device=device)
    q, k = qk
    q_weight, k_weight = 1 + data.random(2, WAN.heads * WAN.head_dim, device=device) / 64
    cos, sin = data.cos_sin(tokens, WAN.head_dim // 2, device).chunk(2, dim=1)

    def run() -> Tensor:
        rope.norm_apply_(
            q, k, q_weight, k_weight, (cos, sin), None, across_heads=True, pairing="adjacent"
        )
        return qk

    def eager() -> Tensor:
        for x, weight in ((q, q_weight), (k, k_weight)):
            wide = _normed(x.flatten(1), weight).view_as(x).float()
            wide.view(torch.complex64).mul_(torch.complex(cos, sin).unsqueeze(1))
            x.copy_(wide)
        return qk

    return Workload(
        shape=data.shape_text(tokens, 2 * WAN.heads, WAN.head_dim),
        output="in place",
        run=run,
        baselines={"eager": eager},
        bytes_moved=2 * qk.nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    operation, tokens = "rope.norm_apply_", 8192 if device == "cuda" else 4096
    yield Case(operation, "Qwen3-VL, cached", partial(prefill, device, tokens))
    yield Case(operation, "Wan, across heads", partial(across_heads, device, tokens))
    if device == "cuda":
        yield Case(operation, "Qwen3-VL decode", partial(decode, device, 16), Method.ROTATED)
