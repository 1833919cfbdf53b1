"""Finds a model's blocks, and what it passes to each, so that one can be run without the rest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._tools.errors import UsageError, summarize

_PROBE_TOKENS = 8


@dataclass(frozen=True)
class Call:
    """What a block gets besides its hidden states: masks, positions and the like."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self, block: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        """On the device of `hidden`, and in at least its precision."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            is_narrow = tensor.is_floating_point() and tensor.itemsize < hidden.itemsize
            return tensor.to(hidden.device, hidden.dtype if is_narrow else tensor.dtype)

        arguments, keywords = tree_map_only(torch.Tensor, moved, (self.arguments, self.keywords))
        # A copy, because a block may add to its input in place.
        return _hidden_of(block(hidden.clone(), *arguments, **keywords))


@dataclass(frozen=True)
class Window:
    """One window of tokens, on its way through the blocks."""

    hidden: torch.Tensor  # what the first block gets
    calls: list[Call]  # one for each block


def _hidden_of(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden


def _like(output: Any, hidden: torch.Tensor) -> Any:
    return (hidden, *[None] * (len(output) - 1)) if isinstance(output, tuple | list) else hidden


def _find_list(model: Any, layer_names: Collection[str]) -> str:
    """The outermost list of modules, of those that hold most of the layers."""
    counts: dict[str, int] = {
        name: sum(layer.startswith(f"{name}.") for layer in layer_names)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    }
    if not any(counts.values()):
        raise ValueError("it has no list of blocks that holds its linear layers")
    return max(counts, key=counts.__getitem__)


class Chain:
    """The blocks of a model on the CPU. Each is shown to need only the output of the one before."""

    def __init__(self, model: Any, layer_names: Collection[str]) -> None:
        self._model = model
        try:
            list_name = _find_list(model, layer_names)
            self.blocks = {
                f"{list_name}.{index}": block
                for index, block in enumerate(model.get_submodule(list_name))
            }
            self._probe()
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            reason = error if type(error) is ValueError else summarize(error)
            raise UsageError(
                f"--method sparsegpt cannot run {type(model).__name__} a block at a time: "
                f"{reason}. Use --method wanda."
            ) from None

    def _run_model(self, tokens: torch.Tensor, stand_in: Callable[..., Any]) -> None:
        """With `stand_in(name, *arguments)` in place of each block's forward pass."""
        for name, block in self.blocks.items():
            block.forward = partial(stand_in, name)
        try:
            self._model.base_model(input_ids=tokens[None], use_cache=False)
        finally:
            for block in self.blocks.values():
                vars(block).pop("forward", None)

    @torch.no_grad()
    def _probe(self) -> None:
        tokens = torch.arange(_PROBE_TOKENS) % self._model.get_input_embeddings().num_embeddings
        seen: list[tuple[str, torch.Tensor, Any]] = []

        def watch(name: str, hidden: torch.Tensor, /, *arguments: Any, **keywords: Any) -> Any:
            block, before = self.blocks[name], hidden.clone()
            output = type(block).forward(block, hidden, *arguments, **keywords)
            seen.append((name, before, _like(output, _hidden_of(output).clone())))
            return output

        self._run_model(tokens, watch)
        if [name for name, _, _ in seen] != list(self.blocks):
            raise ValueError("it does not call each block once, in order")
        self._outputs = {name: output for name, _, output in seen}

        window = self.window(tokens)
        inputs = [window.hidden, *map(_hidden_of, self._outputs.values())]
        # Last first, so that a block which reads what an earlier one left aside is found out.
        for index, (name, hidden, _) in reversed(list(enumerate(seen))):
            if not _is_close(hidden, inputs[index]):
                raise ValueError(f"the input of {name} is not the output of the block before")
            try:
                alone = window.calls[index].run(self.blocks[name], hidden)
            except LookupError:
                alone = None
            if alone is None or not _is_close(alone, inputs[index + 1]):
                raise ValueError(f"{name} needs more than the output of the block before")

    @torch.no_grad()
    def window(self, tokens: torch.Tensor) -> Window:
        """This runs the embedding, but no block."""
        inputs, calls = [], []

        def record(name: str, hidden: torch.Tensor, /, *arguments: Any, **keywords: Any) -> Any:
            inputs.append(hidden)
            calls.append(Call(arguments, keywords))
            return _like(self._outputs[name], hidden)

        self._run_model(tokens, record)
        return Window(inputs[0], calls)


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-3, 1e-5, True)
