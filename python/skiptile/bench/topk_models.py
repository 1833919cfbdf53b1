"""Benchmark cases for the whole layers of the models that were trained sparse."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from .. import topk
from .._tools.models import MINIMAX_M3, NSA, QWEN4, TopkModel
from . import data
from .case import Case, Method, Workload
from .topk_attention import against_dense, random_qkv

_TOKENS = {"cpu": [16384], "cuda": [16384, 32768, 131072]}


def nsa(device: str, model: TopkModel, tokens: int) -> Workload:
    q, k, v = qkv = random_qkv(device, model, tokens)
    k_compressed, v_compressed = (topk.compress_keys(x, model.config)[0] for x in (k, v))
    gates = torch.rand_like(q[..., :3])
    return against_dense(
        qkv, lambda: topk.nsa(q, k, v, k_compressed, v_compressed, gates, model.config)
    )


def indexed(device: str, model: TopkModel, tokens: int) -> Workload:
    """Selection, then attention. The indexer's heads are as wide as the model's."""
    q, k, v = qkv = random_qkv(device, model, tokens)
    config = model.config
    heads = model.kv_heads if config.indexer == "logit" else model.heads
    index_q, index_k = (
        data.random(*rows, model.head_dim, device=device, dtype=q.dtype)
        for rows in ((tokens, heads), (tokens // config.stride, 1))
    )
    return against_dense(
        qkv, lambda: topk.attend(q, k, v, topk.select_indexed(index_q, index_k, config), config)
    )


def cases(device: str) -> Iterator[Case]:
    for operation, build, model in (
        ("nsa", nsa, NSA),
        ("select_indexed", indexed, MINIMAX_M3),
        ("select_indexed", indexed, QWEN4),
    ):
        if device == "cpu":
            model = replace(model, heads=model.heads // model.kv_heads, kv_heads=1)
        for tokens in _TOKENS[device]:
            variant = f"{model.name} {tokens // 1024}k" + ", one kv head" * (device == "cpu")
            variant += ", with attend" * (build is indexed)
            workload = partial(build, device, model, tokens)
            yield Case(f"topk.{operation}", variant, workload, Method.ALTERNATING)
