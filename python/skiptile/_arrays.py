"""Treats PyTorch tensors and NumPy arrays alike, with or without PyTorch installed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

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


def empty(like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """A contiguous array in the framework of `like` and on its device."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype or like.dtype)
    if dtype is None:
        return like.new_empty(shape)
    return like.new_empty(shape, dtype=getattr(torch, dtype))


def empty_like(like: Array) -> Array:
    """An array like `like`, with its dimensions in the same order in memory."""
    return np.empty_like(like) if isinstance(like, np.ndarray) else torch.empty_like(like)
