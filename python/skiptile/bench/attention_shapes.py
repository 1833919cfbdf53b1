"""Benchmark cases for attention.dense on twelve everyday shapes, beside cuDNN."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from .. import attention
from . import attention_baselines as baselines
from . import data
from .case import Call, Case, Method, Workload
from .rotation import in_rotation

_GROUP = "attention.dense, twelve shapes"
_BEYOND_GPU_CACHE = 2**30
_MAX_LAYERS = 64


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False

    def __str__(self) -> str:
        q = data.shape_text(self.batch, self.queries, self.heads, self.head_dim)
        return f"{q}, {self.keys} keys, {self.kv_heads} kv"

    @property
    def method(self) -> Method:
        return Method.ROTATED if self.queries == 1 else Method.ALTERNATING

    @property
    def flops(self) -> int:
        hidden = self.queries * (self.queries - 1) // 2 if self.causal else 0
        return 4 * self.batch * self.heads * (self.queries * self.keys - hidden) * self.head_dim

    def inputs(self, device: str) -> tuple[Tensor, Tensor, Tensor]:
        random = partial(data.random, self.batch, device=device, dtype=data.attention_dtype(device))
        k, v = (random(self.keys, self.kv_heads, self.head_dim) for _ in "kv")
        return random(self.queries, self.heads, self.head_dim), k, v


SHAPES = {
    "short": Shape(32, 512, 512, 16, 16, 128),
    "1k causal": Shape(16, 1024, 1024, 32, 8, 128, causal=True),
    "4k causal": Shape(4, 4096, 4096, 32, 8, 128, causal=True),
    "flux": Shape(1, 4608, 4608, 24, 24, 128),
    "cross": Shape(1, 32760, 512, 12, 12, 128),
    "head 64": Shape(2, 4096, 4096, 20, 20, 64),
    "head 72": Shape(2, 4096, 4096, 16, 16, 72),
    "head 96": Shape(1, 8192, 8192, 32, 32, 96, causal=True),
    "head 256": Shape(1, 8192, 8192, 16, 4, 256, causal=True),
    # PyTorch can ask cuDNN to align to the last key only with an explicit mask, which would slow
    # it. So neither side hides the 0.8% of the pairs that a causal chunk would.
    "chunk": Shape(1, 512, 32768, 32, 8, 128),
    "decode one": Shape(1, 1, 32768, 32, 8, 128),
    "decode many": Shape(64, 1, 4096, 32, 8, 128),
}

# skiptile's call and each baseline, on one layer's q, k and v.
Contest = Callable[[Tensor, Tensor, Tensor], tuple[Call, Mapping[str, Call]]]


def _rotation(device: str, calls: Sequence[Call]) -> Call:
    return in_rotation(device, lambda call: call(), calls)


def workload(device: str, shape: Shape, contest: Contest, key_bytes: int = 0) -> Workload:
    """Decoding rotates through layers, as in a model, so that no key is read from the cache.

    `key_bytes` is the size of the elements that skiptile reads, if not those of k.
    """
    q, k, v = shape.inputs(device)
    run, rivals = contest(q, k, v)
    if shape.method is not Method.ROTATED:
        return Workload(str(shape), "allocated", run, rivals, flops=shape.flops)
    kv_bytes = (k.numel() + v.numel()) * (key_bytes or k.itemsize)
    beyond_cache = _BEYOND_GPU_CACHE if device == "cuda" else data.beyond_cpu_cache()
    count = min(beyond_cache // kv_bytes + 1, _MAX_LAYERS)
    layers = [(run, rivals), *(contest(*shape.inputs(device)) for _ in range(count - 1))]
    return Workload(
        shape=str(shape),
        output="allocated",
        run=_rotation(device, [run for run, _ in layers]),
        baselines={name: _rotation(device, [each[name] for _, each in layers]) for name in rivals},
        bytes_moved=kv_bytes + 2 * q.nbytes,
        calls=count,
    )


def dense(device: str, shape: Shape) -> Workload:
    def contest(q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Mapping[str, Call]]:
        rivals = baselines.fastest_dense(q, k, v, shape.causal)
        if shape.queries == 1:
            # A group's heads stand in for queries, so that each key is read once.
            folded = q.view(shape.batch, shape.kv_heads, -1, shape.head_dim).transpose(1, 2)
            for name, call in baselines.fastest_dense(folded, k, v).items():
                rivals[f"{name}, folded heads"] = call
        return partial(attention.dense, q, k, v, causal=shape.causal), rivals

    return workload(device, shape, contest)


def cases(device: str) -> Iterator[Case]:
    if device == "cuda":
        for name, shape in SHAPES.items():
            build = partial(dense, device, shape)
            yield Case("attention.dense", f"shape {name}", build, shape.method, _GROUP)
