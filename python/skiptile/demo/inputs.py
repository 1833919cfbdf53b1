"""The tensors that every check derives its arguments from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._tools.errors import UsageError
from . import tensor_file

Floats = NDArray[np.float32]

_MIN_TOKENS = 16
_MIN_HEAD_DIM = 8
_MAX_ELEMENTS = 2_500_000  # of q; the float64 reference takes most of the demo's time


@dataclass(frozen=True)
class Inputs:
    source: str
    q: Floats  # [tokens, heads, head_dim]
    k: Floats  # [tokens, kv_heads, head_dim]
    v: Floats  # like k
    weight: Floats  # [N, K]

    @classmethod
    def seeded(cls) -> "Inputs":
        random = np.random.default_rng(0)
        shapes = (4096, 8, 128), (4096, 2, 128), (4096, 2, 128), (768, 1000)
        q, k, v, weight = (random.standard_normal(shape, np.float32) for shape in shapes)
        return cls("seeded random tensors", q, k, v, weight)

    @classmethod
    def from_file(cls, path: Path) -> "Inputs":
        tensors = tensor_file.read(path, ("q", "k", "v", "weight"))
        _validate(path, tensors)
        return cls(str(path), **tensors)

    def describe(self) -> str:
        q, k, weight = (list(tensor.shape) for tensor in (self.q, self.k, self.weight))
        return f"{self.source}; q {q}, k and v {k}, weight {weight}"

    def shortened(self) -> "Inputs":
        """The first tokens: as many as the reference gets through in a fraction of a second."""
        tokens = max(_MAX_ELEMENTS // self.q[0].size, _MIN_TOKENS)
        return replace(self, q=self.q[:tokens], k=self.k[:tokens], v=self.v[:tokens])


def _validate(path: Path, tensors: dict[str, Floats]) -> None:
    def require(name: str, holds: bool, need: str) -> None:
        if not holds:
            shape = list(tensors[name].shape)
            raise UsageError(f"{path}: tensor '{name}' has shape {shape}, but {need}")

    q, k, v, weight = tensors["q"], tensors["k"], tensors["v"], tensors["weight"]
    for name in "qkv":
        require(name, tensors[name].ndim == 3, "must be [tokens, heads, head_dim]")
    tokens, heads, head_dim = q.shape
    require("q", tokens >= _MIN_TOKENS, f"needs at least {_MIN_TOKENS} tokens")
    require("q", head_dim >= _MIN_HEAD_DIM, f"needs a head_dim of at least {_MIN_HEAD_DIM}")
    require("k", k.shape[::2] == (tokens, head_dim), f"must be [{tokens}, kv_heads, {head_dim}]")
    require("k", heads % k.shape[1] == 0, f"its heads must divide q's {heads}")
    require("v", v.shape == k.shape, f"must have k's shape {list(k.shape)}")
    require("weight", weight.ndim == 2, "must be [N, K]")
    require("weight", weight.shape[1] % 4 == 0, "K must be a multiple of 4")
    for name, values in tensors.items():
        if not np.isfinite(values).all():
            raise UsageError(f"{path}: tensor '{name}' holds NaN or Inf, but must be finite")
