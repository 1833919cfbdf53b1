"""Lets PEFT put a LoRA beside a `SparseLinear`.

PEFT knows layers by their class, and its only extension point is a config that is not saved.
"""

import warnings
from typing import Any

from ._module import SparseLinear


def extend(lora_model: Any) -> None:
    """`lora_model` is the module that picks a LoRA layer for each target."""
    from peft.tuners.lora.layer import Linear

    dispatch_default = lora_model.dispatch_default

    def dispatch(target: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(target, SparseLinear):
            return dispatch_default(target, *arguments, **options)
        target._is_adapted = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            return Linear(target, *arguments, **options)

    lora_model.dispatch_default = dispatch
