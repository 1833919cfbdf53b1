"""Chooses the layers to prune, and turns their weights into the portable format."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._tools.errors import UsageError
from ..sparse24 import compress, prune
from ..sparse24._convert import NOT_SPARSE, Report, compress_if_sparse, obstacles
from ..sparse24._stored import Stored
from .progress import Track

_UNREACHED = "the calibration text never reaches it"


def layer_obstacles(model: Any, skip: Sequence[str]) -> dict[str, str]:
    """For each linear layer, why it must stay dense; empty if it need not."""
    try:
        layers = obstacles("prune", model, skip)
    except ValueError as error:
        raise UsageError(str(error).replace("prune: skip", "--skip", 1)) from None
    for name in layers:
        if model.get_submodule(name) is model.get_output_embeddings():
            layers[name] = "it is the output head"
    return layers


def distinct_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with each tied tensor under its first name alone."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first.values()}


def compress_layers(
    dense: dict[str, torch.Tensor],
    fp8_weights: dict[str, Stored],
    layers: dict[str, str],
    method: str,
    input_norms: dict[str, torch.Tensor] | None,
    track: Track,
) -> tuple[dict[str, torch.Tensor], Report]:
    """The tensors to write. `layers` is what `layer_obstacles` gives."""
    tensors = dict(dense)

    def compress_layer(name: str) -> str:
        # A row's scale is the same for all its weights, so it does not change their ranks.
        fp8 = fp8_weights.get(f"{name}.weight")
        weight = fp8.unscaled() if fp8 else dense[f"{name}.weight"]
        if input_norms is not None:
            if name not in input_norms:
                return _UNREACHED
            weight = prune(weight, weight.float().abs() * input_norms[name])
        elif method == "magnitude":
            weight = prune(weight)
        if (pair := compress_if_sparse(weight)) is None:
            return NOT_SPARSE
        del tensors[f"{name}.weight"]
        tensors[f"{name}.values"], tensors[f"{name}.meta"] = pair
        if fp8 and fp8.scale is not None:
            tensors[f"{name}.scale"] = fp8.scale
        return ""

    report = Report()
    for name in track(layers, "Compressing" if method == "none" else "Pruning"):
        if reason := layers[name] or compress_layer(name):
            report.skipped[name] = reason
        else:
            report.converted.append(name)
    return tensors, report


def compress_changed(
    dense: dict[str, torch.Tensor],
    changed: Iterable[tuple[str, torch.Tensor]],
    layers: dict[str, str],
) -> tuple[dict[str, torch.Tensor], Report]:
    """As `compress_layers`, for weights that arrive pruned, among other `changed` tensors."""
    tensors = dict(dense)
    for name, tensor in changed:
        layer = name.removesuffix(".weight")
        if layer in layers:
            del tensors[name]
            tensors[f"{layer}.values"], tensors[f"{layer}.meta"] = compress(tensor)
        else:
            tensors[name] = tensor
    converted = [name for name in layers if f"{name}.values" in tensors]
    skipped = {name: layers[name] or _UNREACHED for name in layers if name not in converted}
    return tensors, Report(converted, skipped)
