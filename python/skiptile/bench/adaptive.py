"""Benchmark cases for adaptive.attention."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import adaptive
from . import attention_baselines as baselines
from . import data
from .case import OWN_DENSITY, Case, Method, Workload

_CPU_SHAPE = (16384, 2, 128)
_GPU_SHAPES = {
    "Wan 14B": (75600, 40, 128),
    "Wan 1.3B": (32760, 12, 128),
    "32k d64": (32768, 16, 64),
    "16k": (16384, 24, 128),
}
_TOPIC_TOKENS = 512


def _around_topics(noise: Tensor) -> Tensor:
    """Like real tokens, these leave a tolerance something to skip."""
    tokens = noise.shape[1]
    topics = noise[:, torch.randint(tokens // _TOPIC_TOKENS, (tokens,), device=noise.device)]
    return topics + 0.75 * noise


def on_tensors(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    tolerance: float | None,
    density: float | None,
    causal: bool = False,
) -> Workload:
    """Choosing is included, and the report is not."""
    _, report = adaptive.attention(
        q, k, v, tolerance=tolerance, density=density, causal=causal, return_report=True
    )
    computed = float(report.density)
    attend = partial(adaptive.attention, q, k, v, causal=causal)
    rivals = baselines.in_place_of_sparse(q, k, v, causal)
    if density is None and computed < 1:
        rivals[OWN_DENSITY] = partial(attend, density=computed)
    _, tokens, heads, head_dim = q.shape
    pairs = tokens * (tokens + 1) // 2 if causal else tokens**2
    kv_heads = f"{k.shape[2]} kv heads, " if k.shape[2] != heads else ""
    return Workload(
        shape=f"{data.shape_text(*q.shape)}, {kv_heads}density {computed:.2f}",
        output="allocated",
        run=partial(attend, tolerance=tolerance, density=density),
        baselines=rivals,
        flops=round(4 * computed * heads * pairs * head_dim),
    )


def whole_call(
    device: str,
    tokens: int,
    heads: int,
    head_dim: int,
    *,
    tolerance: float | None = None,
    density: float | None = None,
    clustered: bool = False,
) -> Workload:
    """A density takes about the same time on any data.

    A tolerance can skip next to nothing of noise, so its time there shows what choosing in vain
    costs.
    """
    random = partial(data.random, device=device, dtype=data.attention_dtype(device))
    q, k, v = (random(1, tokens, heads, head_dim) for _ in "qkv")
    if clustered:
        q, k, v = map(_around_topics, (q, k, v))
    return on_tensors(q, k, v, tolerance=tolerance, density=density)


def cases(device: str) -> Iterator[Case]:
    for name, shape in (_GPU_SHAPES if device == "cuda" else {"16k": _CPU_SHAPE}).items():
        workload = partial(whole_call, device, *shape)
        variants = {
            "density 0.10": partial(workload, density=0.1),
            "tolerance 0.05 on noise": partial(workload, tolerance=0.05),
        }
        if device == "cuda":
            variants["density 0.25"] = partial(workload, density=0.25)
            variants["tolerance 0.05 on clusters"] = partial(
                workload, tolerance=0.05, clustered=True
            )
        for variant, build in variants.items():
            yield Case("adaptive.attention", f"{name}, {variant}", build, Method.ALTERNATING)
