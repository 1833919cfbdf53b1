"""The 2:4 helpers of CUTLASS's examples, on PyTorch tensors: 2-D when L is 1, else with L first."""

import numpy as np
import torch
from torch import Tensor

from .. import _checks, sparse24
from .._arrays import shape_of

_NIBBLES = (0x4, 0x8, 0x9, 0xC, 0xD, 0xE)
_CUTLASS_TYPES = {
    "Float32": torch.float32,
    "Float16": torch.float16,
    "BFloat16": torch.bfloat16,
    "Int8": torch.int8,
    "Float8E4M3FN": torch.float8_e4m3fn,
}


def _sizes(owner: str, **sizes: int) -> list[int]:
    checked = {name: _checks.integer(owner, name, size, 0) for name, size in sizes.items()}
    if checked["K"] % 4:
        raise ValueError(f"{owner}: K is {checked['K']}, but must be a multiple of 4")
    return list(checked.values())


def _shape(batch: int, rows: int, columns: int) -> tuple[int, ...]:
    return (rows, columns) if batch == 1 else (batch, rows, columns)


def _check_shape(owner: str, name: str, tensor: Tensor, wanted: tuple[int, ...]) -> None:
    shape = shape_of(owner, name, tensor, len(wanted))
    if shape != wanted:
        raise ValueError(f"{owner}: {name} has shape {list(shape)}, but must be {list(wanted)}")


def _check_device(owner: str, a: Tensor, run_on_cpu: bool) -> None:
    wanted = "cpu" if run_on_cpu else "cuda"
    if a.device.type != wanted:
        raise ValueError(f"{owner}: a must be on {wanted} when run_on_cpu is {run_on_cpu}")


class Compressor:
    """Compresses a 2:4 matrix [M, K] into tensors of the caller's."""

    def __init__(self, M: int, K: int, L: int) -> None:
        self.M, self.K, self.L = _sizes("Compressor", M=M, K=K, L=L)
        self.pos_map = {nibble: [nibble & 3, nibble >> 2] for nibble in _NIBBLES}

    def compress(self, a: Tensor, a_compressed: Tensor, meta: Tensor, run_on_cpu: bool) -> None:
        _check_shape("Compressor.compress", "a", a, _shape(self.L, self.M, self.K))
        _check_device("Compressor.compress", a, run_on_cpu)
        sparse24.compress(a, out=(a_compressed, meta))


class SparseEmulation:
    """Adds A [M, K], given as values `a` and meta `e`, times b [N, K] transposed to d [M, N]."""

    def __init__(self, M: int, N: int, K: int, L: int) -> None:
        self.M, self.N, self.K, self.L = _sizes("SparseEmulation", M=M, N=N, K=K, L=L)

    def __call__(self, a: Tensor, b: Tensor, d: Tensor, e: Tensor) -> None:
        _check_shape("SparseEmulation", "a", a, _shape(self.L, self.M, self.K // 2))
        _check_shape("SparseEmulation", "b", b, _shape(self.L, self.N, self.K))
        sparse24.add_product_(d, a, e, b)


class SparseUtils:
    """Makes 2:4 test matrices by `meta_data`, which holds one nibble for each group of four."""

    def __init__(self, M: int, K: int, L: int, dtype: object) -> None:
        self.M, self.K, self.L = _sizes("SparseUtils", M=M, K=K, L=L)
        self.dtype = dtype
        name = getattr(dtype, "__name__", str(dtype))
        torch_dtype = dtype if isinstance(dtype, torch.dtype) else _CUTLASS_TYPES.get(name)
        if torch_dtype is None or torch_dtype not in _CUTLASS_TYPES.values():
            raise ValueError(
                f"SparseUtils: dtype is {name}, but must be {', '.join(_CUTLASS_TYPES)} "
                "or the same type of PyTorch's"
            )
        self._torch_dtype = torch_dtype
        # NumPy's global generator, so that np.random.seed keeps governing the pattern.
        pattern = np.random.choice(_NIBBLES, _shape(self.L, self.M, self.K // 4))
        self.meta_data = torch.from_numpy(pattern.astype(np.uint8))

    def use_specific_meta_data(self, meta_data: Tensor | None = None) -> None:
        if meta_data is not None:
            self._check_meta_data(meta_data)
            self.meta_data = meta_data

    def generate_sparse_4_2_tensor_with_tensor(self, a: Tensor, run_on_cpu: bool) -> Tensor:
        """Zero, in place, what `meta_data` does not keep. Returns a."""
        _check_shape("SparseUtils", "a", a, _shape(self.L, self.M, self.K))
        _check_device("SparseUtils", a, run_on_cpu)
        return sparse24.mask_(a, self._pack_meta_data().to(a.device))

    def generate_4_2_sparse_tensor(self, run_on_cpu: bool) -> Tensor:
        """Random integers from -5 to 4, masked by `meta_data`."""
        dense = torch.randint(-5, 5, _shape(self.L, self.M, self.K)).float()
        a = dense.to("cpu" if run_on_cpu else "cuda", self._torch_dtype)
        return self.generate_sparse_4_2_tensor_with_tensor(a, run_on_cpu)

    def _check_meta_data(self, meta_data: Tensor) -> None:
        _check_shape("SparseUtils", "meta_data", meta_data, _shape(self.L, self.M, self.K // 4))
        nibbles = meta_data.cpu().numpy()
        for index in np.argwhere(~np.isin(nibbles, _NIBBLES))[:1]:
            raise ValueError(
                f"SparseUtils: meta_data{index.tolist()} is {nibbles[tuple(index)]}, "
                f"but must be one of {_NIBBLES}"
            )

    def _pack_meta_data(self) -> Tensor:
        """`meta_data` as the portable format's words."""
        self._check_meta_data(self.meta_data)
        *rows, groups = self.meta_data.shape
        words = -(-groups // 8)
        nibbles = np.full((*rows, 8 * words), 0xE, np.uint32)
        nibbles[..., :groups] = self.meta_data.cpu().numpy()
        shifted = nibbles.reshape(*rows, words, 8) << np.arange(0, 32, 4, dtype=np.uint32)
        return torch.from_numpy(shifted.sum(axis=-1, dtype=np.uint32))
