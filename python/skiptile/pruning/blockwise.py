"""Prunes a model a block at a time, each on the outputs of the blocks already pruned."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from .._tools.errors import UsageError
from . import sparsegpt
from .blocks import Call, Chain
from .progress import Track
from .refit import Example, refit


def _grams(
    block: torch.nn.Module, layers: Sequence[str], examples: Sequence[Example], device: str
) -> dict[str, torch.Tensor]:
    """XᵀX for the inputs X of each layer that the text reaches."""
    grams: dict[str, torch.Tensor] = {}
    last_input = last_product = torch.empty(0)

    def record(name: str, layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        nonlocal last_input, last_product
        (x,) = arguments
        if not x.numel():
            return
        if x is not last_input:  # q, k and v share theirs, as do gate and up
            rows = x.reshape(-1, x.shape[-1])
            last_input, last_product = x, rows.T @ rows
        grams[name] = grams[name].add_(last_product) if name in grams else last_product.clone()

    hooks = [
        block.get_submodule(name).register_forward_pre_hook(partial(record, name))
        for name in layers
    ]
    for example in examples:
        example.call.run(block, example.hidden.to(device))
    for hook in hooks:
        hook.remove()
    return grams


def _advance(
    block: torch.nn.Module, calls: Sequence[Call], states: list[torch.Tensor], device: str
) -> None:
    for index, call in enumerate(calls):
        states[index] = call.run(block, states[index].to(device)).cpu()


def _own_vectors(model: torch.nn.Module, block: torch.nn.Module) -> list[str]:
    """The names of the norms' weights, the biases and the like, that no other module shares."""
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    return [name for name, one in block.named_parameters() if one.dim() == 1 and uses[id(one)] == 1]


@torch.no_grad()
def prune(
    model: Any,
    chain: Chain,
    layer_names: Sequence[str],
    token_windows: Sequence[torch.Tensor],
    *,
    epochs: int,
    dtype: torch.dtype,
    device: str,
    track: Track,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter that changes, in `dtype` on the CPU. The model is left as it is."""
    windows = [chain.window(tokens) for tokens in token_windows]
    dense = [window.hidden.float() for window in windows]
    sparse = list(dense)
    calls_of_blocks = list(zip(*(window.calls for window in windows), strict=True))
    del windows

    steps = list(zip(chain.blocks.items(), calls_of_blocks, strict=True))
    for (block_name, original), calls in track(steps, "Pruning blocks"):
        prefix = f"{block_name}."
        layers = [name.removeprefix(prefix) for name in layer_names if name.startswith(prefix)]
        block = copy.deepcopy(original).to(device, torch.float32).requires_grad_(False)
        # The targets are the dense model's, so that a block also repairs the error before it.
        _advance(block, calls, dense, device)
        examples = list(map(Example, calls, sparse, dense))

        masks: dict[str, torch.Tensor | None] = {}
        for layer, gram in _grams(block, layers, examples, device).items():
            if not gram.isfinite().all():
                raise UsageError(
                    f"the calibration text gives {prefix}{layer} inputs that are not finite"
                )
            weight = block.get_parameter(f"{layer}.weight")
            weight.data, masks[f"{layer}.weight"] = sparsegpt.prune(weight, gram)
        if masks and epochs:
            masks |= dict.fromkeys(_own_vectors(model, original))
            refit(
                block, {block.get_parameter(name): masks[name] for name in masks}, examples, epochs
            )
        del examples

        for name in masks:
            parameter = block.get_parameter(name)
            stored = parameter.detach().to(dtype)
            if not stored.isfinite().all():
                raise UsageError(f"pruning gives {prefix}{name} values that are not finite")
            parameter.copy_(stored)  # the next block sees the rounding too
            yield prefix + name, stored.cpu()
        _advance(block, calls, sparse, device)
        del block, masks
