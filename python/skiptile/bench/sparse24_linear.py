"""Benchmark cases for packed 2:4 weights: pack, unpack and linear."""

import functools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .. import sparse24
from .._tools import devices
from . import data
from .case import Case, Method, Workload
from .rotation import in_rotation

_WEIGHTS = (8192, 8192), (14336, 4096), (4096, 14336), (12288, 3072)
_SMALL_WEIGHTS = (4096, 4096), (1024, 4096), (2048, 2048), (1536, 576)
_LAYERS = 4
_ROUNDS_IN_A_GRAPH = 5  # so that launching it is a small part of its time
_MOST_TOKENS_BOUND_BY_BYTES = 128
_CUSPARSELT_TOKEN_MULTIPLE = 16
_FP8 = torch.float8_e4m3fn


class _Layer:
    """A pruned weight, in the form that each library reads."""

    def __init__(self, device: str, rows: int, columns: int, dtype: torch.dtype) -> None:
        self.dense = sparse24.prune(data.random(rows, columns, device=device)).to(dtype)
        self.scale = torch.rand(rows, device=device) if dtype == _FP8 else None
        self.packed = sparse24.pack(self.dense, scale=self.scale)

    @functools.cached_property
    def compressed(self) -> Tensor:
        """Made on first use, so that a failure is the baseline's alone."""
        return torch._cslt_compress(self.dense)


_Product = Callable[[_Layer], Tensor]


def _cusparselt(x: Tensor, searched: _Layer, *, row_major: bool) -> _Product:
    """With the algorithm that its own search picks. Its result is [N, tokens] by default."""
    padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % _CUSPARSELT_TOKEN_MULTIPLE)).T

    @functools.cache
    def algorithm() -> tuple[int, int, int]:
        # torch._cslt_sparse_mm_search would drop the split of K that the search has found.
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        number, splits, mode, _ = search(searched.compressed, padded, None, None, None, row_major)
        return number, splits, mode

    def product(layer: _Layer) -> Tensor:
        out = torch._cslt_sparse_mm(
            layer.compressed, padded, None, None, None, row_major, *algorithm()
        )
        return (out if row_major else out.T)[: len(x)]

    return product


def _scaled_mm(x: Tensor, x_scale: Tensor, layer: _Layer, *, fast: bool) -> Tensor:
    assert layer.scale is not None
    scales = x_scale[:, None], layer.scale[None]
    return torch._scaled_mm(
        x, layer.dense.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def _rivals(x: Tensor, x_scale: Tensor | None, first: _Layer) -> dict[str, _Product]:
    def dense(layer: _Layer) -> Tensor:
        return torch.nn.functional.linear(x, layer.dense)

    if x_scale is not None:
        return {
            "_scaled_mm": partial(_scaled_mm, x, x_scale, fast=False),
            "_scaled_mm fast_accum": partial(_scaled_mm, x, x_scale, fast=True),
        }
    if not x.is_cuda:
        return {"dense": dense}
    return {
        "cuBLAS": dense,
        "cuSPARSELt": _cusparselt(x, first, row_major=True),
        "cuSPARSELt transposed": _cusparselt(x, first, row_major=False),
    }


def linear(device: str, tokens: int, rows: int, columns: int, dtype: torch.dtype) -> Workload:
    layers = [_Layer(device, rows, columns, dtype) for _ in range(_LAYERS)]
    x = data.random(tokens, columns, device=device).to(dtype)
    x_scale = torch.rand(tokens, device=device) if dtype == _FP8 else None
    rounds = _ROUNDS_IN_A_GRAPH if device == "cuda" else 1
    rotated = partial(in_rotation, device, layers=layers, rounds=rounds)
    bytes_moved = layers[0].packed.data.nbytes + x.nbytes + tokens * rows * max(x.itemsize, 2)
    bound_by_bytes = tokens <= _MOST_TOKENS_BOUND_BY_BYTES
    return Workload(
        shape=data.shape_text(tokens, rows, columns),
        output="allocated",
        run=rotated(lambda layer: sparse24.linear(x, layer.packed, x_scale=x_scale)),
        baselines={name: rotated(rival) for name, rival in _rivals(x, x_scale, layers[0]).items()},
        bytes_moved=bytes_moved if bound_by_bytes else 0,
        # Those of the dense product that it replaces, as sparse rates are usually given.
        flops=0 if bound_by_bytes else 2 * tokens * rows * columns,
        calls=rounds * _LAYERS,
    )


def eager_call(device: str) -> Workload:
    layer = _Layer(device, 256, 256, torch.bfloat16)
    x, bias = data.random(1, 256, device=device), data.random(256, device=device)
    return Workload(
        shape=data.shape_text(1, 256, 256),
        output="allocated",
        run=lambda: sparse24.linear(x, layer.packed, bias),
        baselines={"dense": lambda: torch.nn.functional.linear(x, layer.dense, bias)},
    )


def pack(device: str, side: int) -> Workload:
    layer = _Layer(device, side, side, torch.bfloat16)
    rivals = {"cuSPARSELt": partial(torch._cslt_compress, layer.dense)}
    return Workload(
        shape=data.shape_text(side, side),
        output="allocated",
        run=lambda: sparse24.pack(layer.dense),
        baselines=rivals if device == "cuda" else {},
        bytes_moved=layer.dense.nbytes + layer.packed.data.nbytes,
    )


def unpack(device: str, side: int) -> Workload:
    packed = _Layer(device, side, side, torch.bfloat16).packed
    return Workload(
        shape=data.shape_text(side, side),
        output="allocated",
        run=lambda: sparse24.unpack(packed),
        baselines={},
        bytes_moved=2 * packed.data.nbytes,
    )


def _linear_cases(
    device: str, name: str, dtype: torch.dtype, tokens: int, *, small: bool = False
) -> Iterator[Case]:
    weights = (_SMALL_WEIGHTS if small else _WEIGHTS) if device == "cuda" else ((4096, 4096),)
    label = f"{name} {tokens} {'token' if tokens == 1 else 'tokens'}{' on small weights' * small}"
    group = f"sparse24.linear {label}" if len(weights) > 1 else ""
    for weight in weights:
        variant = f"{label}, {data.shape_text(*weight)}"
        build = partial(linear, device, tokens, *weight, dtype)
        yield Case("sparse24.linear", variant, build, Method.ROTATED, group)


def cases(device: str) -> Iterator[Case]:
    side = 8192 if device == "cuda" else 2048
    yield Case("sparse24.pack", "bf16", partial(pack, device, side))
    yield Case("sparse24.unpack", "bf16", partial(unpack, device, side))
    if device == "cpu":
        yield from _linear_cases(device, "fp32", torch.float32, 1)
        for tokens in (1, 16, 64, 512, 2048):
            yield from _linear_cases(device, "bf16", torch.bfloat16, tokens)
        return
    for tokens in (1, 16, 128, 160, 256, 512, 1024, 8192):
        yield from _linear_cases(device, "bf16", torch.bfloat16, tokens)
    for tokens in (16, 160, 600):
        yield from _linear_cases(device, "bf16", torch.bfloat16, tokens, small=True)
    if devices.multiplies_fp8(device):
        for tokens in (16, 8192):
            yield from _linear_cases(device, "fp8", _FP8, tokens)
    yield Case("sparse24.linear", "eager call", partial(eager_call, device), Method.PER_CALL)
