"""Benchmark cases for adaptive.attention."""

from collections.abc import Iterator
from functools import partial

from .. import adaptive
from . import attention_baselines as baselines
from . import data
from .case import Case, Method, Workload

_CPU_SHAPE = (16384, 2, 128)


def on_noise(
    device: str,
    tokens: int,
    heads: int,
    head_dim: int,
    *,
    tolerance: float | None = None,
    density: float | None = None,
) -> Workload:
    """The whole call, choosing included.

    A density takes the same time on any data. A tolerance can skip next to nothing of noise, so
    its time shows what choosing in vain costs.
    """
    random = partial(data.random, device=device, dtype=data.attention_dtype(device))
    q, k, v = (random(1, tokens, heads, head_dim) for _ in "qkv")
    _, report = adaptive.attention(
        q, k, v, tolerance=tolerance, density=density, return_report=True
    )
    computed = float(report.density)
    return Workload(
        shape=f"{data.shape_text(*q.shape)}, density {computed:.2f}",
        output="allocated",
        run=lambda: adaptive.attention(q, k, v, tolerance=tolerance, density=density),
        baselines=baselines.in_place_of_sparse(q, k, v),
        flops=round(4 * computed * heads * tokens**2 * head_dim),
    )


def cases(device: str) -> Iterator[Case]:
    if device != "cpu":  # adaptive attention has no other back end
        return
    workload = partial(on_noise, device, *_CPU_SHAPE)
    for variant, build in (
        ("16k, density 0.10", partial(workload, density=0.1)),
        ("16k, tolerance 0.05 on noise", partial(workload, tolerance=0.05)),
    ):
        yield Case("adaptive.attention", variant, build, Method.ALTERNATING)
