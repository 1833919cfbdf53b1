"""Benchmark cases for what each of attention's options costs, beside our own plain `dense`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from .. import attention
from . import data
from .attention_baselines import own_dense
from .attention_shapes import SHAPES, Shape, workload
from .case import Call, Case, Workload

_PAGE_SIZE = 16
_TILE = 128
_LOW_LOGIT = -25
_LARGE_FACTOR = 16
_MIXED_LENGTHS = 8000, 130, 2900, 517, 6100, 1200, 45, 4096, 777, 3333, 1900, 260, 5000, 7100, 386
_LONG = Shape(1, 32768, 32768, 16, 16, 128)
_VIDEO = Shape(1, 75776, 75776, 16, 16, 128)
_CPU_DIVISOR = 8  # of the tokens and of the heads


def on_shuffled_pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pages, their table and the lengths, for keys that are a multiple of the page size."""
    batch, keys = k.shape[:2]
    order = torch.randperm(batch * keys // _PAGE_SIZE, device=k.device)
    k_pages, v_pages = (x.view(len(order), _PAGE_SIZE, *x.shape[2:])[order] for x in (k, v))
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=k.device)
    return k_pages, v_pages, order.argsort().int().view(batch, -1), lengths


def paged(device: str, shape: Shape) -> Workload:
    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        run = partial(attention.paged, q, *on_shuffled_pages(k, v), causal=shape.causal)
        return run, own_dense(q, k, v, shape.causal)

    return workload(device, shape, contest)


def varlen(device: str, shape: Shape, lengths: Sequence[int]) -> Workload:
    """`shape` gives the heads. `dense` gets equal sequences, with as many keys for a mean query."""

    def batch_of(count: int, length: int) -> Shape:
        return replace(shape, batch=count, queries=length, keys=length)

    total, longest = sum(lengths), max(lengths)
    q, k, v = (x[0] for x in batch_of(1, total).inputs(device))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    typical = sum(length**2 for length in lengths) // total
    typical = typical // _TILE * _TILE or typical  # whole tiles, where dense is at its best
    even = batch_of(total // typical, typical)
    flops = sum(batch_of(1, length).flops for length in lengths)
    run = partial(attention.varlen, q, k, v, offsets, offsets, longest, longest)
    return Workload(
        shape=f"{data.shape_text(*q.shape)}, {len(lengths)} sequences, {shape.kv_heads} kv",
        output="allocated",
        run=partial(run, causal=shape.causal),
        baselines=own_dense(*even.inputs(device), shape.causal),
        flops=flops,
        dense_flops=even.flops,
    )


def window(device: str, shape: Shape, size: int) -> Workload:
    """Each query of a causal `shape` sees the last `size` keys, its own included."""
    q, k, v = shape.inputs(device)
    pairs = int(torch.arange(1, shape.keys + 1).clamp(max=size).sum())
    return Workload(
        shape=f"{shape}, window {size}",
        output="allocated",
        run=partial(attention.dense, q, k, v, causal=True, window=(size - 1, None)),
        baselines=own_dense(q, k, v, causal=True),
        flops=4 * shape.batch * shape.heads * pairs * shape.head_dim,
        dense_flops=shape.flops,
    )


def padding_mask(device: str, shape: Shape, real_keys: int) -> Workload:
    """The baseline is given the real keys alone."""
    q, k, v = shape.inputs(device)
    mask = (torch.arange(shape.keys, device=device) < real_keys).repeat(shape.batch, 1, 1, 1)
    return Workload(
        shape=f"{shape}, {real_keys} real",
        output="allocated",
        run=partial(attention.dense, q, k, v, mask=mask),
        baselines=own_dense(q, k[:, :real_keys], v[:, :real_keys]),
        flops=replace(shape, keys=real_keys).flops,
    )


def block_sparse(device: str, shape: Shape, block_size: int, density: float) -> Workload:
    """The tokens are a multiple of `block_size`. Each head has its own random blocks."""
    q, k, v = shape.inputs(device)
    blocks = shape.batch, shape.heads, shape.queries // block_size, shape.keys // block_size
    block_mask = torch.rand(blocks, device=device) < density
    return Workload(
        shape=str(shape),
        output="allocated",
        run=partial(attention.block_sparse, q, k, v, block_mask, block_size=block_size),
        baselines=own_dense(q, k, v),
        flops=4 * int(block_mask.sum()) * block_size**2 * shape.head_dim,
        dense_flops=shape.flops,
    )


def low_logits(device: str, shape: Shape) -> Workload:
    """One channel adds the same to every logit. In the baseline it adds nothing."""

    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        size = (-_LOW_LOGIT * shape.head_dim**0.5) ** 0.5
        low_q = q.clone()
        q[..., 0], low_q[..., 0], k[..., 0] = 0, -size, size
        return partial(attention.dense, low_q, k, v), own_dense(q, k, v)

    return workload(device, shape, contest)


def large_logits(device: str, shape: Shape) -> Workload:
    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        return partial(attention.dense, _LARGE_FACTOR * q, k, v), own_dense(q, k, v)

    return workload(device, shape, contest)


def causal_chunk(device: str, shape: Shape) -> Workload:
    """The baseline is the call that is timed beside cuDNN, which hides no key."""
    q, k, v = shape.inputs(device)
    run = partial(attention.dense, q, k, v, causal=True)
    flops = replace(shape, causal=True).flops
    return Workload(str(shape), "allocated", run, own_dense(q, k, v), flops=flops)


def cases(device: str) -> Iterator[Case]:
    divisor = 1 if device == "cuda" else _CPU_DIVISOR

    def case(
        operation: str, name: str, build: Callable[..., Workload], shape: Shape, *options: object
    ) -> Case:
        sizes = shape.queries, shape.keys, shape.heads, shape.kv_heads
        queries, keys, heads, kv_heads = (max(size // divisor, 1) for size in sizes)
        shape = replace(shape, queries=queries, keys=keys, heads=heads, kv_heads=kv_heads)
        bound = partial(build, device, shape, *options)
        return Case(f"attention.{operation}", f"option {name}", bound, shape.method)

    prefill = SHAPES["4k causal"]
    yield case("paged", "prefill", paged, prefill)
    for name in ("decode one", "decode many"):
        yield case("paged", name, paged, SHAPES[name])
    yield case("varlen", "mixed", varlen, prefill, [each // divisor for each in _MIXED_LENGTHS])
    yield case("dense", "window", window, replace(_LONG, causal=True), 4096 // divisor)
    yield case("dense", "padding", padding_mask, replace(prefill, causal=False), 3900 // divisor)
    yield case("dense", "causal chunk", causal_chunk, SHAPES["chunk"])
    yield case("dense", "low logits", low_logits, _LONG)
    yield case("dense", "large logits", large_logits, _LONG)
    for block_size in (128, 64):
        for density in (0.05, 0.3):
            name = f"b{block_size} {density:.0%}"
            yield case("block_sparse", name, block_sparse, _VIDEO, block_size, density)
