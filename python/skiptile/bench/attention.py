"""Benchmark cases for skiptile.attention."""

import os
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import attention
from . import attention_baselines as baselines
from . import data
from .case import Call, Case, Method, Workload


def _inputs(
    device: str, tokens: int, heads: int, head_dim: int, dtype: torch.dtype | None = None
) -> list[Tensor]:
    dtype = dtype or data.attention_dtype(device)
    return [data.random(1, tokens, heads, head_dim, device=device, dtype=dtype) for _ in "qkv"]


def with_mma_sync(call: Call) -> object:
    before = os.environ.get("SKIPTILE_GPU_ISA", "")
    os.environ["SKIPTILE_GPU_ISA"] = "sm80"
    try:
        return call()
    finally:
        os.environ["SKIPTILE_GPU_ISA"] = before


def dense(
    device: str,
    tokens: int,
    heads: int,
    head_dim: int,
    *,
    causal: bool,
    mma_sync: bool = False,
    dtype: torch.dtype | None = None,
) -> Workload:
    q, k, v = _inputs(device, tokens, heads, head_dim, dtype)
    run = partial(attention.dense, q, k, v, causal=causal)
    rivals = {} if mma_sync and q.is_cuda else baselines.fastest_dense(q, k, v, causal)
    if q.is_cuda:
        rivals["FlashAttention-2"] = partial(baselines.sdpa, "FlashAttention-2", q, k, v, causal)
    pairs = tokens * (tokens + 1) // 2 if causal else tokens * tokens
    return Workload(
        shape=data.shape_text(*q.shape),
        output="allocated",
        run=partial(with_mma_sync, run) if mma_sync else run,
        baselines=rivals,
        flops=4 * heads * pairs * head_dim,
    )


def block_sparse(
    device: str, tokens: int, heads: int, head_dim: int, *, block_size: int, density: float = 0.1
) -> Workload:
    """`tokens` is a multiple of `block_size`."""
    q, k, v = _inputs(device, tokens, heads, head_dim)
    blocks = tokens // block_size
    block_mask = torch.rand(1, heads, blocks, blocks, device=device) < density
    rivals: dict[str, Call]
    if device == "cuda":
        flex_mask = baselines.flex_mask(block_mask, block_mask, tokens, block_size)
        rivals = {"FlexAttention": partial(baselines.flex, q, k, v, flex_mask)}
    else:
        visible = block_mask.repeat_interleave(block_size, 2).repeat_interleave(block_size, 3)
        rivals = {"masked SDPA": partial(baselines.sdpa, "SDPA", q, k, v, visible=visible)}
    return Workload(
        shape=data.shape_text(*q.shape),
        output="allocated",
        run=lambda: attention.block_sparse(q, k, v, block_mask, block_size=block_size),
        baselines=rivals | baselines.own_dense(q, k, v),
        flops=4 * int(block_mask.sum()) * block_size**2 * head_dim,
    )


def merge(device: str, tokens: int, heads: int, head_dim: int) -> Workload:
    outs = _inputs(device, tokens, heads, head_dim)[:2]
    lses = [data.random(1, heads, tokens, device=device, dtype=torch.float32) for _ in outs]

    def eager() -> tuple[Tensor, Tensor]:
        second_share = (lses[1] - lses[0]).sigmoid().mT.unsqueeze(-1).to(outs[0].dtype)
        return outs[0].lerp(outs[1], second_share), lses[0].logaddexp(lses[1])

    return Workload(
        shape=data.shape_text(len(outs), *outs[0].shape),
        output="allocated",
        run=lambda: attention.merge(outs, lses),
        baselines={"lerp": eager},
        bytes_moved=3 * (outs[0].nbytes + lses[0].nbytes),
    )


def cases(device: str) -> Iterator[Case]:
    on_gpu = device == "cuda"
    tokens, channels = (32768, 2048) if on_gpu else (4096, 256)
    length = f"{tokens // 1024}k"
    for mma_sync in (False, True) if on_gpu else (False,):
        for head_dim in (128, 64) if on_gpu else (128,):
            for causal in (False, True):
                shape = tokens, channels // head_dim, head_dim
                variant = f"{length} d{head_dim} {'causal' if causal else 'full'}"
                yield Case(
                    "attention.dense",
                    f"mma.sync {variant}" if mma_sync else variant,
                    partial(dense, device, *shape, causal=causal, mma_sync=mma_sync),
                    Method.ALTERNATING,
                )
    if not on_gpu:
        in_bf16 = partial(dense, device, tokens, 16, 128, causal=False, dtype=torch.bfloat16)
        yield Case("attention.dense", f"bf16 {length} d128 full", in_bf16, Method.ALTERNATING)
        one_long_head = partial(dense, device, 32768, 1, 128, causal=True)
        yield Case("attention.dense", "32k d128 causal", one_long_head, Method.ALTERNATING)
    for block_size in (128, 64):
        yield Case(
            "attention.block_sparse",
            f"{length} 10% of {block_size}-blocks",
            partial(block_sparse, device, tokens, channels // 128, 128, block_size=block_size),
            Method.ALTERNATING,
        )
    yield Case(
        "attention.merge", "two results", partial(merge, device, 32768, channels // 128, 128)
    )
