"""Reads float tensors from a safetensors file, with or without PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from .._tools.errors import UsageError

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def _check_entries(path: Path, names: Sequence[str]) -> None:
    """From the header alone, since a wrong file may be a whole model."""
    with safetensors.safe_open(path, "np") as file:
        present = file.keys()
        for name in names:
            subject = f"{path}: tensor '{name}'"
            if name not in present:
                raise UsageError(
                    f"{subject} is missing; examples/capture.py writes a file "
                    f"with {', '.join(names)}"
                )
            entry = file.get_slice(name)
            if (dtype := entry.get_dtype()) not in _STORED_AS:
                raise UsageError(
                    f"{subject} has dtype {dtype}, but must be one of {', '.join(_STORED_AS)}"
                )
            if 0 in (shape := entry.get_shape()):
                raise UsageError(f"{subject} has shape {shape}, but must not be empty")


def _widened(tensor: dict[str, Any]) -> NDArray[np.float32]:
    values = np.frombuffer(tensor["data"], _STORED_AS[tensor["dtype"]]).reshape(tensor["shape"])
    if tensor["dtype"] == "BF16":  # the upper half of an fp32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def read(path: Path, names: Sequence[str]) -> dict[str, NDArray[np.float32]]:
    """The named tensors, widened to fp32."""
    wanted = f"{path}: cannot read tensors {', '.join(names)}"
    try:
        with path.open("rb") as file:
            _check_entries(path, names)
            tensors = dict(safetensors.deserialize(file.read()))  # as bytes: NumPy has no bf16
    except OSError as error:
        raise UsageError(f"{wanted}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise UsageError(
            f"{wanted}: it is truncated, or is not a safetensors file ({error})"
        ) from None
    return {name: _widened(tensors[name]) for name in names}
