"""What other libraries find when they look for a `SparseLinear`'s dense weight."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch


def _refuse(use: str) -> NoReturn:
    raise AttributeError(
        f"sparse24.SparseLinear: {use} needs the dense weight, which a 2:4 layer does not hold. "
        "Keep a LoRA unmerged and without DoRA, or leave the layer dense with skip="
    )


@dataclass(frozen=True)
class WeightDescription:
    """Enough for PEFT to put an adapter beside the layer. It has no elements."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"weight.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(getattr(function, "__name__", "an operation"))

    # Python looks for operators on the class, past __getattr__.
    def _operator(self, *_: Any) -> NoReturn:
        _refuse("arithmetic on weight")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __getitem__ = _operator
