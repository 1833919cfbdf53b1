"""Benchmark cases for skiptile.sparse24."""

from collections.abc import Iterator
from functools import partial

import torch

from .. import sparse24
from . import data, sparse24_eager
from .case import Case, Method, Workload


def prune(device: str, rows: int, columns: int, dtype: torch.dtype) -> Workload:
    weight = data.random(rows, columns, device=device, dtype=dtype)
    out = torch.empty_like(weight)
    return Workload(
        shape=data.shape_text(rows, columns),
        output="out=",
        run=lambda: sparse24.prune(weight, out=out),
        baselines={"compare, where": lambda: sparse24_eager.prune(weight, out)},
        bytes_moved=2 * weight.nbytes,
    )


def compress(device: str, rows: int, columns: int, dtype: torch.dtype) -> Workload:
    weight = sparse24.prune(data.random(rows, columns, device=device, dtype=dtype))
    values = weight.new_empty(rows, columns // 2)
    meta = weight.new_empty(rows, columns // 32, dtype=torch.int32)
    eager = sparse24_eager.Format(device)
    return Workload(
        shape=data.shape_text(rows, columns),
        output="out=",
        run=lambda: sparse24.compress(weight, out=(values, meta)),
        baselines={"table, gather": lambda: eager.compress(weight, values, meta)},
        bytes_moved=weight.nbytes + values.nbytes + meta.nbytes,
    )


def decompress(device: str, rows: int, columns: int, dtype: torch.dtype) -> Workload:
    out = data.random(rows, columns, device=device, dtype=dtype)
    values, meta = sparse24.compress(sparse24.prune(out))
    eager = sparse24_eager.Format(device)
    return Workload(
        shape=data.shape_text(rows, columns),
        output="out=",
        run=lambda: sparse24.decompress(values, meta, out=out),
        baselines={"table, scatter_": lambda: eager.decompress(values, meta, out)},
        bytes_moved=values.nbytes + meta.nbytes + out.nbytes,
    )


def mask(device: str, rows: int, columns: int, dtype: torch.dtype) -> Workload:
    weight = data.random(rows, columns, device=device, dtype=dtype)
    _, meta = sparse24.compress(sparse24.prune(weight))
    eager = sparse24_eager.Format(device)
    return Workload(
        shape=data.shape_text(rows, columns),
        output="in place",
        run=lambda: sparse24.mask_(weight, meta),
        baselines={"table, masked_fill_": lambda: eager.mask_(weight, meta)},
        bytes_moved=2 * weight.nbytes + meta.nbytes,
    )


def add_product(device: str, rows: int, columns: int, dtype: torch.dtype, tokens: int) -> Workload:
    scratch = data.random(rows, columns, device=device, dtype=dtype)
    values, meta = sparse24.compress(sparse24.prune(scratch))
    b = data.random(tokens, columns, device=device, dtype=dtype)
    d = data.random(rows, tokens, device=device, dtype=dtype)
    eager = sparse24_eager.Format(device)
    return Workload(
        shape=data.shape_text(rows, tokens, columns),
        output="in place",
        run=lambda: sparse24.add_product_(d, values, meta, b),
        baselines={
            "scatter_, addmm_": lambda: d.addmm_(eager.decompress(values, meta, scratch), b.T)
        },
        # Those of the dense product that it replaces, as sparse rates are usually given.
        flops=2 * rows * tokens * columns,
    )


def cases(device: str) -> Iterator[Case]:
    width = 8192 if device == "cuda" else 2048
    weights = {
        "bf16": (width, width, torch.bfloat16),
        "bf16 MLP": (width * 7 // 2, width, torch.bfloat16),
        "fp32": (width, width, torch.float32),
        "int8": (width, width, torch.int8),
    }
    builders = {"prune": prune, "compress": compress, "decompress": decompress, "mask_": mask}
    for operation, build in builders.items():
        for variant, weight in weights.items():
            yield Case(f"sparse24.{operation}", variant, partial(build, device, *weight))
            if operation == "compress" and device == "cuda":
                yield Case(
                    "sparse24.compress",
                    f"{variant}, kernel",
                    partial(build, device, *weight),
                    Method.KERNELS_ONLY,
                )
    side, tokens = (4096, 1024) if device == "cuda" else (2048, 128)
    for variant, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        yield Case(
            "sparse24.add_product_",
            variant,
            partial(add_product, device, side, side, dtype, tokens),
        )
