"""Moves values between NumPy, where the reference runs, and the device under test."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import HAS_TORCH

if HAS_TORCH:
    import torch


class Arrays:
    """Makes bf16 PyTorch tensors; without PyTorch, fp32 arrays, since NumPy has no bf16."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.name = "PyTorch tensors" if HAS_TORCH else "NumPy arrays"
        self.dtype = "bfloat16" if HAS_TORCH else "float32"

    def put(self, values: NDArray[Any], dtype: str | None = None) -> Any:
        """A contiguous copy on the device. Floats take `self.dtype` unless told otherwise."""
        dtype = dtype or (self.dtype if values.dtype.kind == "f" else values.dtype.name)
        if not HAS_TORCH:
            return np.array(values, dtype, order="C")
        return torch.from_numpy(values.copy()).to(getattr(torch, dtype)).to(self.device)


def to_float64(array: Any) -> NDArray[np.float64]:
    """A copy on the host. It is exact for every type that the operations return."""
    if HAS_TORCH and isinstance(array, torch.Tensor):
        array = array.cpu().double().numpy()
    return np.array(array, np.float64)
