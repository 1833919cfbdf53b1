"""Swaps a model's dense layers for sparse ones."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from .._checks import instance
from ._format import compress
from ._module import FP8, SparseLinear, kernel_problem
from ._owners import weight_reader
from ._shared import SharedInput
from ._siblings import called_together

NOT_SPARSE = "its weight is not 2:4"
TIED = "it is tied to another module"
_NAMES_SHOWN = 3


@dataclass
class Report:
    """What became of each linear layer, by its name in the model."""

    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why each stays dense

    def __str__(self) -> str:
        total = len(self.converted) + len(self.skipped)
        lines = [f"{len(self.converted)} of {total} linear layers are 2:4."]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, own in self.skipped.items() if own == reason]
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"Left dense: {', '.join(names[:_NAMES_SHOWN])}{more} ({reason})")
        return "\n".join(lines)


def _own_obstacle(layer: torch.nn.Linear) -> str:
    if type(layer) is not torch.nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than torch.nn.Linear"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which a new layer would lose"
    if extra := sorted({*layer._parameters, *layer._buffers, *layer._modules} - {"weight", "bias"}):
        return f"it also holds {', '.join(extra)}"
    if type(layer.weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(layer.weight).__name__}"
    if layer.weight.shape[1] % 4:
        return f"it has {layer.weight.shape[1]} input features, which is not a multiple of 4"
    return ""


def obstacles(operation: str, model: torch.nn.Module, skip: Iterable[str]) -> dict[str, str]:
    """For each dense layer, why it must stay so whatever its values; empty if it need not."""
    instance(operation, "model", model, torch.nn.Module)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: one for name, one in modules.items() if isinstance(one, torch.nn.Linear)}
    unwanted: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        instance(operation, "each pattern of skip", pattern, str)
        if not (matches := [name for name in layers if fnmatchcase(name, pattern)]):
            example = f", such as {next(iter(layers))!r}" if layers else ""
            raise ValueError(
                f"{operation}: skip has {pattern!r}, but must match a linear layer's name{example}"
            )
        unwanted.update(matches)
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))

    def obstacle(name: str, layer: torch.nn.Linear) -> str:
        if name in unwanted:
            return "it matches a pattern to skip"
        if not name:
            return "it is the model itself; use SparseLinear.from_weight"
        if own := _own_obstacle(layer):
            return own
        if any(uses[id(parameter)] > 1 for parameter in layer.parameters()):
            return TIED
        reader = weight_reader(model, name)
        return f"{reader.__name__} reads its weight directly" if reader else ""

    return {name: obstacle(name, layer) for name, layer in layers.items()}


def compress_if_sparse(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    try:
        return compress(weight.detach())
    except ValueError as error:
        if "more than two non-zeros" not in str(error):
            raise
        return None


def replace_layer(model: torch.nn.Module, name: str, layer: SparseLinear) -> None:
    model.set_submodule(name, layer.train(model.get_submodule(name).training))


def _sharing_sets(owner: torch.nn.Module) -> Iterator[list[SparseLinear]]:
    kind: type = type(owner)
    for names in called_together(kind):
        alike: dict[object, list[SparseLinear]] = {}
        for layer in dict.fromkeys(map(owner._modules.get, names)):
            # A subclass may do more than multiply.
            if type(layer) is SparseLinear:
                key = layer.in_features, layer.dtype == FP8, layer.bias is None
                alike.setdefault(key, []).append(layer)
        yield from (layers for layers in alike.values() if len(layers) > 1)


def share_inputs(model: torch.nn.Module) -> None:
    """Make one product of the 2:4 layers that their owner calls with the same tensor."""
    for owner in model.modules():
        for layers in _sharing_sets(owner):
            # Those that already share stay where they are, since a CUDA graph may hold them.
            if len(free := [layer for layer in layers if layer._shared is None]) > 1:
                shared = SharedInput(len(free))
                for index, layer in enumerate(free):
                    layer._share(shared, index)


def _convert_layer(model: torch.nn.Module, name: str) -> str:
    """Why the layer stays dense; empty if it was swapped."""
    layer = model.get_submodule(name)
    assert isinstance(layer, torch.nn.Linear)
    if layer.weight.is_meta:
        return "it is on the meta device, so it has no values"
    if problem := kernel_problem(layer.weight.dtype, layer.weight.device):
        return problem
    if (pair := compress_if_sparse(layer.weight)) is None:
        return NOT_SPARSE
    replace_layer(model, name, SparseLinear.from_weight(pair, layer.bias))
    return ""


def convert(model: torch.nn.Module, *, skip: Iterable[str] = ()) -> Report:
    """Swap, in place, each `nn.Linear` whose weight is already 2:4 for a `SparseLinear`.

    Nothing is pruned. `skip` holds shell patterns for the names of layers to leave alone.
    """
    report = Report()
    for name, obstacle in obstacles("sparse24.convert", model, skip).items():
        if reason := obstacle or _convert_layer(model, name):
            report.skipped[name] = reason
        else:
            report.converted.append(name)
    share_inputs(model)
    return report
