"""Benchmark cases for precision="int8" and e4m3 pages, beside our own 16 bits."""

import importlib
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from .. import adaptive, attention, video
from .._tools.models import VIDEO_MODELS, VideoModel
from . import attention_baselines as baselines
from . import attention_options, versions, video_attention
from .attention import with_mma_sync
from .attention_shapes import SHAPES, Shape, workload
from .case import OWN_16_BITS, SAGE_ATTENTION, Call, Case, Method, Workload

_CHANNELS = 2048  # of all heads
_LENGTHS = {"4k": (8, 4096), "8k": (4, 8192), "32k": (1, 32768), "75k": (1, 75600)}  # with a batch
_WAN = Shape(1, 75600, 75600, 40, 40, 128)


def _sage_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> object:
    sageattn = importlib.import_module("sageattention").sageattn
    return sageattn(q, k, v, tensor_layout="NHD", is_causal=causal)


def dense(device: str, shape: Shape, *, mma_sync: bool = False) -> Workload:
    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        own = partial(attention.dense, q, k, v, causal=shape.causal)
        run = partial(own, precision="int8")
        if mma_sync:
            return partial(with_mma_sync, run), {OWN_16_BITS: partial(with_mma_sync, own)}
        rivals = baselines.fastest_dense(q, k, v, shape.causal) | {OWN_16_BITS: own}
        if q.is_cuda and versions.installed("sageattention"):
            rivals[SAGE_ATTENTION] = partial(_sage_attention, q, k, v, shape.causal)
        return run, rivals

    return workload(device, shape, contest)


def _sparse(shape: str, own: "partial[Tensor]", flops: int, causal: bool = False) -> Workload:
    q, k, v = own.args[:3]
    dense = baselines.fastest_dense(q, k, v, causal)
    rivals = {f"{name} dense": call for name, call in dense.items()} | {OWN_16_BITS: own}
    return Workload(shape, "allocated", partial(own, precision="int8"), rivals, flops=flops)


def at_density(device: str, shape: Shape, density: float) -> Workload:
    own = partial(adaptive.attention, *shape.inputs(device), density=density, causal=shape.causal)
    return _sparse(str(shape), own, round(density * shape.flops), shape.causal)


def video_step(device: str, model: VideoModel) -> Workload:
    q, k, v = video_attention.planted_inputs(device, model)
    layout, sink = model.layout, model.sink
    half_width = video.half_width(layout, model.density, sink=sink)
    own = partial(video.attention, q, k, v, layout, half_width=half_width, sink=sink)
    pairs = model.batch * model.heads * video_attention.visible_pairs(layout, half_width, sink)
    return _sparse(model.name, own, 4 * pairs * model.head_dim)


def float8_pages(device: str, shape: Shape) -> Workload:
    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        *wide, table, lengths = attention_options.on_shuffled_pages(k, v)
        k_pages, v_pages = (pages.to(torch.float8_e4m3fn) for pages in wide)
        scale = torch.ones(1, device=device)
        run = partial(attention.paged, q, k_pages, v_pages, table, lengths)
        own = partial(attention.paged, q, wide[0], wide[1], table, lengths)
        return partial(run, k_scale=scale, v_scale=scale), {OWN_16_BITS: own}

    return workload(device, shape, contest, key_bytes=1)


def cases(device: str) -> Iterator[Case]:
    if device != "cuda":  # the CPU rounds alike, for judging quality, and gains nothing
        return
    timed = partial(Case, method=Method.ALTERNATING)
    for length, (batch, tokens) in _LENGTHS.items():
        for head_dim in (128, 64):
            for causal in (False, True):
                heads = _CHANNELS // head_dim
                build = partial(
                    dense, device, Shape(batch, tokens, tokens, heads, heads, head_dim, causal)
                )
                variant = f"{length} d{head_dim} {'causal' if causal else 'full'}"
                yield timed("attention.dense", f"int8 {variant}", build)
                if length == "32k":
                    on_mma_sync = partial(build, mma_sync=True)
                    yield timed("attention.dense", f"int8 mma.sync {variant}", on_mma_sync)
    prefill = Shape(1, 131072, 131072, 32, 8, 128, causal=True)
    for name, shape, density in (("Wan 14B", _WAN, 0.1), ("prefill 128k", prefill, 0.15)):
        build = partial(at_density, device, shape, density)
        yield timed("adaptive.attention", f"int8 {name}, density {density:.2f}", build)
    for model in VIDEO_MODELS:
        yield timed("video.attention", f"int8 {model.name}", partial(video_step, device, model))
    for name in ("decode many", "decode one", "4k causal"):
        build = partial(float8_pages, device, SHAPES[name])
        yield Case("attention.paged", f"e4m3 {name}", build, SHAPES[name].method)
