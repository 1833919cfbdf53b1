"""Reads float tensors from a safetensors file.

The safetensors package is not used here: it needs PyTorch for bf16, and does not say which tensor a
truncated file has lost.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._tools.errors import UsageError

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def _read_header(file: BinaryIO) -> dict[str, Any] | None:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    try:
        header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else None
    except (ValueError, RecursionError):
        return None
    return header if isinstance(header, dict) else None


def _is_well_formed(entry: object) -> bool:
    match entry:
        case {"dtype": str(), "shape": [*shape], "data_offsets": [begin, end]}:
            return all(type(size) is int and size >= 0 for size in (*shape, begin, end))
    return False


def _read_tensor(file: BinaryIO, data_start: int, entry: Any, subject: str) -> NDArray[np.float32]:
    if not _is_well_formed(entry):
        raise UsageError(f"{subject} has a damaged entry in the header")
    dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if dtype not in _STORED_AS:
        raise UsageError(f"{subject} has dtype {dtype}, but must be one of {', '.join(_STORED_AS)}")
    stored = np.dtype(_STORED_AS[dtype])
    size = math.prod(shape) * stored.itemsize
    if size == 0:
        raise UsageError(f"{subject} has shape {shape}, but must not be empty")
    if end - begin != size:
        raise UsageError(f"{subject} has {end - begin} bytes, but its shape {shape} needs {size}")
    if (file_size := file.seek(0, 2)) < data_start + end:
        raise UsageError(
            f"{subject} is truncated: it ends at byte {data_start + end}, "
            f"but the file has {file_size}"
        )
    file.seek(data_start + begin)
    values = np.frombuffer(file.read(size), stored).reshape(shape)
    if dtype == "BF16":  # the upper half of an fp32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def read(path: Path, names: Sequence[str]) -> dict[str, NDArray[np.float32]]:
    """The named tensors, widened to fp32."""
    wanted = f"{path}: cannot read tensors {', '.join(names)}"
    try:
        with path.open("rb") as file:
            header = _read_header(file)
            if header is None:
                raise UsageError(f"{wanted}: not a safetensors file, or its header is truncated")
            for name in names:
                if name not in header:
                    raise UsageError(
                        f"{path}: tensor '{name}' is missing; examples/capture.py writes a file "
                        f"with {', '.join(names)}"
                    )
            data_start = file.tell()
            return {
                name: _read_tensor(file, data_start, header[name], f"{path}: tensor '{name}'")
                for name in names
            }
    except OSError as error:
        raise UsageError(f"{wanted}: {error.strerror or error}") from None
