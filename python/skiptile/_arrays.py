"""Treats PyTorch tensors and NumPy arrays alike, with or without PyTorch installed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

try:
    import torch

    HAS_TORCH = True
except ImportError:
    HAS_TORCH = False

if TYPE_CHECKING:
    AnyArray: TypeAlias = torch.Tensor | np.ndarray[Any, Any]
    Array = TypeVar("Array", torch.Tensor, np.ndarray[Any, Any])
else:
    AnyArray = torch.Tensor | np.ndarray if HAS_TORCH else np.ndarray
    Array = TypeVar("Array", bound=AnyArray)

ARRAY_TYPES = (torch.Tensor, np.ndarray) if HAS_TORCH else (np.ndarray,)
ALLOCATION_ERRORS = MemoryError, RuntimeError  # NumPy's and PyTorch's


def dtype_name(dtype: object) -> str:
    """The same for a PyTorch dtype and its NumPy twin."""
    return str(dtype).removeprefix("torch.")


def not_an_array(operation: str, name: str, value: object) -> TypeError:
    return TypeError(
        f"{operation}: {name} is a {type(value).__name__}, "
        "but must be a PyTorch tensor or a NumPy array"
    )


def shape_of(operation: str, name: str, array: AnyArray, *ranks: int) -> tuple[int, ...]:
    """The shape of an argument that sizes a result, before the library has checked it."""
    if not isinstance(array, ARRAY_TYPES):
        raise not_an_array(operation, name, array)
    shape: tuple[int, ...] = array.shape
    if len(shape) not in ranks:
        wanted = " or ".join(str(rank) for rank in ranks)
        raise ValueError(
            f"{operation}: {name} has shape {list(shape)}, but must have {wanted} dimensions"
        )
    return shape


class Unallocated:
    """Stands in for a result that did not fit in memory, so that its operation can look for why.

    Input past a limit then gets the error that names the limit. `view` repeats a single element.
    """

    def __init__(self, view: AnyArray, error: BaseException) -> None:
        self.view = view
        self.error = error


def unallocated(like: Array, shape: Sequence[int], dtype: Any, error: BaseException) -> Array:
    """An `Unallocated`, which only an operation may receive."""
    view: AnyArray
    if isinstance(like, np.ndarray):
        view = np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, [0] * len(shape))
    else:
        view = like.new_empty((), dtype=dtype).expand(shape)
    return cast(Array, Unallocated(view, error))


def empty(like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """A contiguous array in the framework of `like` and on its device, for an operation to fill."""
    kind: Any = like.dtype
    if dtype is not None:
        kind = dtype if isinstance(like, np.ndarray) else getattr(torch, dtype)
    try:
        if isinstance(like, np.ndarray):
            return np.empty(shape, kind)
        return like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=kind)
    except ALLOCATION_ERRORS as error:
        return unallocated(like, shape, kind, error)


def page_scale(like: AnyArray, scale: "AnyArray | float | None") -> "AnyArray | None":
    """A number as fp32 on the device of `like`. The library checks anything else."""
    if not isinstance(scale, (int, float)):
        return scale
    if isinstance(like, np.ndarray):
        return np.full(1, scale, np.float32)
    return (
        like.new_full((1,), scale, dtype=torch.float32) if isinstance(like, ARRAY_TYPES) else None
    )


def empty_like(like: Array) -> Array:
    """As `empty`, with the dimensions in the order that those of `like` have in memory."""
    try:
        return np.empty_like(like) if isinstance(like, np.ndarray) else torch.empty_like(like)
    except ALLOCATION_ERRORS as error:
        return unallocated(like, like.shape, like.dtype, error)
