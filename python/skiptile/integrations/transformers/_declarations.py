"""What the model classes of a config say about their attention.

transformers lets a model load with any registered implementation, whatever the model supports.
"""

import functools
from collections.abc import Iterator
from typing import Any

import transformers

from ..._dispatch import constant_when_compiled


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _models(config_class: type) -> list[Any]:
    every = _descendants(transformers.PreTrainedModel)
    return [model for model in every if model.config_class is config_class]


@constant_when_compiled
def has_own_attention(config_class: type) -> bool:
    """Whether its layers never call a function of the attention interface."""
    models = _models(config_class)
    return bool(models) and not any(model._can_set_attn_implementation() for model in models)


@constant_when_compiled
def is_eager_only(config_class: type) -> bool:
    """Eager attention never reads a layer's `is_causal`, so in such a model it may be wrong."""
    models = _models(config_class)
    return bool(models) and not any(m._supports_sdpa or m._supports_flash_attn for m in models)
