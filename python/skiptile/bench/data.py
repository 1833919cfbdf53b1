"""Random inputs, and their sizes on the CPU."""

import contextlib
import functools
import os
from pathlib import Path

import torch

_MIB = 2**20


def random(*shape: int, device: str, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, device=device, dtype=dtype)
    largest = torch.iinfo(dtype).max
    return torch.randint(-largest, largest, shape, device=device, dtype=dtype)


def attention_dtype(device: str) -> torch.dtype:
    """On most CPUs PyTorch's attention is fastest in fp32."""
    return torch.bfloat16 if device == "cuda" else torch.float32


def shape_text(*shape: int) -> str:
    return "x".join(str(size) for size in shape)


@functools.cache
def beyond_cpu_cache() -> int:
    """A number of bytes that this process's last-level caches cannot hold."""
    sizes = {}  # by the cores that share the cache, since a chiplet CPU has several
    with contextlib.suppress(OSError, ValueError):
        for cpu in os.sched_getaffinity(0):
            cache = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3")
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[(cache / "shared_cpu_list").read_text()] = 1024 * kibibytes
    return min(max(2 * sum(sizes.values()), 64 * _MIB), 1024 * _MIB)


def cos_sin(rows: int, frequencies: int, device: str) -> torch.Tensor:
    """True cosines and sines, so that rotating again and again neither overflows nor decays."""
    angles = 2 * torch.pi * torch.rand(rows, frequencies, device=device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
