"""Benchmark cases for a language model's adaptive prefill and decode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import adaptive
from . import data
from .adaptive import on_tensors
from .case import Case, Method, Workload
from .history import History, steps_in_turn

Sizes = tuple[int, int, int]  # heads, kv heads and head_dim

_LLAMA, _CPU_SIZES = (32, 8, 128), (4, 1, 128)
_KEYS = 2048
_PASSAGE, _TOPICS = 64, 64


def _like_text(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Passages of queries look for passages of keys. On noise, the first tiles get the budget."""
    topics = k[:, :_TOPICS]
    tokens, group = q.shape[1], q.shape[2] // k.shape[2]
    passages = torch.randint(_TOPICS, (2, tokens // _PASSAGE + 1), device=q.device)
    sought, held = (topics[:, each] for each in passages.repeat_interleave(_PASSAGE, 1)[:, :tokens])
    return 0.8 * (q + sought.repeat_interleave(group, 2)), k + held


def prefill(
    device: str,
    tokens: int,
    sizes: Sizes,
    *,
    tolerance: float | None = None,
    density: float | None = None,
    noise: bool = False,
) -> Workload:
    heads, kv_heads, head_dim = sizes
    random = partial(data.random, 1, tokens, device=device, dtype=data.attention_dtype(device))
    q, k, v = (random(count, head_dim) for count in (heads, kv_heads, kv_heads))
    if not noise:
        q, k = _like_text(q, k)
        v = k.flip(-1)
    return on_tensors(q, k, v, tolerance=tolerance, density=density, causal=True)


class _Sketched(History):
    def __init__(self, device: str, sequences: int, tokens: int, sizes: Sizes) -> None:
        super().__init__(device, sequences, tokens, sizes)
        sketch = adaptive.new_sketch(self.k_pages)
        self.cache = adaptive.PagedCache(self.k_pages, self.v_pages, sketch)
        self.update()

    def update(self) -> None:
        adaptive.update_sketch_(self.cache, self.table, self.starts, self.lengths)

    def step(self) -> Tensor:
        adaptive.update_sketch_(self.cache, self.table, self.before_step, self.lengths)
        return adaptive.decode(self.q, self.cache, self.table, self.lengths, keys=_KEYS)


def decode(device: str, sequences: int, tokens: int, sizes: Sizes, caches: int) -> Workload:
    layers = [_Sketched(device, sequences, tokens, sizes) for _ in range(caches)]
    k, _, sketch = layers[0].cache
    picked_bytes = 2 * k.nbytes * min(_KEYS, tokens) // tokens
    return steps_in_turn(device, _Sketched.step, layers, sketch.nbytes + picked_bytes)


def update_sketch(device: str, tokens: int, sizes: Sizes) -> Workload:
    """PyTorch only finds the ranges, and makes no codes."""
    layer = _Sketched(device, 1, tokens, sizes)
    runs = layer.k_pages.unflatten(1, (-1, 64))
    return Workload(
        shape=data.shape_text(*layer.k.shape),
        output="in place",
        run=layer.update,
        baselines={"aminmax": lambda: runs.aminmax(dim=2)},
        bytes_moved=layer.k_pages.nbytes + layer.cache.sketch.nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    on_gpu = device == "cuda"
    sizes, longest = (_LLAMA, 131072) if on_gpu else (_CPU_SIZES, 8192)
    for tokens in (8192, 32768, longest) if on_gpu else (longest,):
        workload = partial(prefill, device, tokens, sizes)
        variants = {"density 0.15": partial(workload, density=0.15)}
        if tokens > 8192:
            variants["density 0.15 on noise"] = partial(workload, density=0.15, noise=True)
            variants["tolerance 0.05"] = partial(workload, tolerance=0.05)
            variants["tolerance 0.05 on noise"] = partial(workload, tolerance=0.05, noise=True)
        for variant, build in variants.items():
            name = f"causal {tokens // 1024}k, {variant}"
            yield Case("adaptive.attention", name, build, Method.ALTERNATING)
    for tokens in (8192, 32768, longest) if on_gpu else (8 * longest,):
        for sequences, caches in ((1, 4), (8, 1)) if on_gpu else ((1, 2),):
            count = caches * longest // tokens if on_gpu else caches
            build = partial(decode, device, sequences, tokens, sizes, count)
            yield Case(
                "adaptive.decode", f"{tokens // 1024}k, batch {sequences}", build, Method.ROTATED
            )
    build = partial(update_sketch, device, longest, sizes)
    yield Case("adaptive.update_sketch_", f"{longest // 1024}k", build)
