"""Checks of plain Python arguments. The compiled library checks the tensors."""

import numbers
import operator
from typing import Any, Literal, TypeAlias

from ._arrays import HAS_TORCH

if HAS_TORCH:
    import torch

Precision: TypeAlias = Literal["int8"] | None

_INTEGER_TYPES = (int, torch.SymInt) if HAS_TORCH else (int,)


def require_64_bits(operation: str, name: str, value: int) -> None:
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{operation}: {name} is {value}, but must fit 64 bits")


def integer(operation: str, name: str, value: Any, minimum: int) -> int:
    """`value` as an int. Sizes that torch.compile keeps symbolic stay so."""
    if not isinstance(value, _INTEGER_TYPES):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{operation}: {name} is {value!r}, but must be an integer") from None
    if value < minimum:
        raise ValueError(f"{operation}: {name} is {value}, but must be at least {minimum}")
    if type(value) is int and value >= 2**63:
        require_64_bits(operation, name, value)
    checked: int = value
    return checked


def real(operation: str, name: str, value: Any) -> float:
    """`value` as a float. A tensor is refused, because reading it would synchronise."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{operation}: {name} is {value!r}, but must be a number")
    return float(value)


def optional_real(operation: str, name: str, value: Any) -> float | None:
    return None if value is None else real(operation, name, value)


def integer_fields(operation: str, frozen: object, **minimums: int) -> None:
    """Check the named fields of a frozen dataclass, and store them as plain ints."""
    for name, minimum in minimums.items():
        object.__setattr__(frozen, name, integer(operation, name, getattr(frozen, name), minimum))


def instance(operation: str, name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{operation}: {name} is a {type(value).__name__}, but must be a {kind.__name__}"
        )


def precision(operation: str, value: object) -> int:
    """The number of the C++ `Precision` that a `precision` argument names."""
    if value is None:
        return 0
    if not isinstance(value, str) or value != "int8":
        raise ValueError(f"{operation}: precision is {value!r}, but must be None or 'int8'")
    return 1
