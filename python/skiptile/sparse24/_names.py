"""Matches a checkpoint's tensors to a transformers model, by that library's own rules.

It stores many models under the names, and in the arrangement, of their first release.
"""

import copy
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ._stored import Stored


class Place(NamedTuple):
    name: str  # in the model; the first, if a converter makes several tensors
    converter: Any = None  # stacks, splits or permutes what it is given
    pattern: str | None = None  # which of the converter's inputs this is


def is_transformers_model(model: torch.nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def matches_any(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def places(
    model: Any, stored: Iterable[str], own: Iterable[str], rules: list[Any]
) -> dict[str, Place]:
    """Where each stored name belongs among the model's `own`, with or without its prefix."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, prefix = dict.fromkeys(own, True), model.base_model_prefix

    def place(name: str) -> Place:
        renamed, pattern = rename_source_key(name, renamings, converters, prefix, known)
        if renamed not in known:
            return Place(rename_source_key(name, [], [], prefix, known)[0])
        return Place(renamed, pattern and converter_of[pattern], pattern)

    return {name: place(name) for name in stored}


def _converted(model: Any, inputs: list[tuple[Place, Stored]]) -> dict[str, Stored]:
    place, first = inputs[0]
    converter = copy.deepcopy(place.converter)
    for own_place, stored in inputs:
        data = stored.unscaled() if stored.scale is None else stored.dense(torch.float32)
        converter.add_tensor(place.name, stored.name, own_place.pattern, data)
    try:
        results = converter.convert(place.name, model=model, config=model.config)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise first.error(f"and those beside it do not make up '{place.name}': {error}") from None
    return {
        name: replace(
            first, data=data[0] if isinstance(data, list) else data, meta=None, scale=None
        )
        for name, data in results.items()
    }


def as_in_model(model: Any, tensors: dict[str, Stored], own: Collection[str]) -> dict[str, Stored]:
    """The tensors with the names and shapes of the model's `own`, less those that it ignores."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    stored = sorted(tensors, key=dot_natural_key)  # the order in which experts are stacked
    inputs: dict[str, list[tuple[Place, Stored]]] = {}
    for name, place in places(model, stored, own, get_model_conversion_mapping(model)).items():
        if place.name in own or not matches_any(name, model._keys_to_ignore_on_load_unexpected):
            inputs.setdefault(place.name, []).append((place, tensors[name]))
    result: dict[str, Stored] = {}
    for name, parts in inputs.items():
        if all(place.converter for place, _ in parts):
            result |= _converted(model, parts)
        elif len(parts) > 1:
            raise parts[0][1].error(
                f"and tensor '{parts[1][1].name}' are both the model's '{name}'"
            )
        else:
            result[name] = parts[0][1]
    return result
