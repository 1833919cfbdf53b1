"""Benchmark cases for transformers' generate(), with 2:4 layers and with the same ones dense."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import sparse24
from . import generation
from .case import Case, Method, Workload


@torch.no_grad()
def converted(dense: Any) -> Any:
    """Prunes `dense` in place, all but its output layer, and returns its sparse twin."""
    for layer in dense.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(sparse24.prune(layer.weight))
    model = generation.on_same_weights(dense)
    sparse24.convert(model.base_model)
    return model


def _on_llama(device: str, workload: Callable[..., Workload], tokens: int) -> Workload:
    dense = generation.llama_8b(device)
    return workload(converted(dense), dense, tokens)


def cases(device: str) -> Iterator[Case]:
    if not generation.can_run(device, "2:4 model"):
        return
    kinds: list[tuple[str, Callable[..., Workload], int]] = [
        ("first token, 8k", generation.first_token, 8192),
        ("eager, 512", generation.new_tokens, 512),
        ("compiled, 512", partial(generation.new_tokens, compiled=True), 512),
    ]
    for kind, workload, tokens in kinds:
        build = partial(_on_llama, device, workload, tokens)
        yield Case("sparse24.linear", f"2:4 model, {kind}", build, Method.ALTERNATING)
