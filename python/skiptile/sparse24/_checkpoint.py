"""Loads a checkpoint into a model: first every check, then every change."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ._convert import (
    NOT_SPARSE,
    TIED,
    Report,
    compress_if_sparse,
    obstacles,
    replace_layer,
    share_inputs,
)
from ._module import FP8, SparseLinear, kernel_problem
from ._names import as_in_model, is_transformers_model
from ._stored import WEIGHT_DTYPES, Stored, missing_tensor, read_checkpoint

_FLOATS = (*WEIGHT_DTYPES, torch.float64)


@dataclass
class _Target:
    """A tensor that the model needs. Tied tensors are one target with several names."""

    names: list[str]
    shape: list[int]
    dtype: torch.dtype
    device: torch.device


def _member(module_name: str, name: str) -> str:
    return f"{module_name}.{name}" if module_name else name


def _targets(model: torch.nn.Module) -> list[_Target]:
    by_identity: dict[int, _Target] = {}

    def add(name: str, holder: torch.Tensor | SparseLinear, shape: Iterable[int]) -> None:
        device = torch.device("cpu") if holder.device.type == "meta" else holder.device
        target = _Target([], list(shape), holder.dtype, device)
        by_identity.setdefault(id(holder), target).names.append(name)

    for module_name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, SparseLinear):
            add(_member(module_name, "weight"), module, (module.out_features, module.in_features))
        for name, tensor in {**module._parameters, **module._buffers}.items():
            if tensor is None:
                continue
            if name not in module._non_persistent_buffers_set:
                add(_member(module_name, name), tensor, tensor.shape)
            elif tensor.is_meta and not isinstance(module, SparseLinear):
                raise ValueError(
                    f"sparse24.load: the buffer {_member(module_name, name)} is on the meta "
                    "device, but no checkpoint holds it; build the model under "
                    "accelerate.init_empty_weights(), which leaves buffers on the CPU"
                )
    return list(by_identity.values())


def _with_declared_ties(
    model: torch.nn.Module, targets: list[_Target], tensors: dict[str, Stored]
) -> list[_Target]:
    """Join what a transformers model says is tied: building it with empty weights unties it."""
    named = {name: target for target in targets for name in target.names}
    for alias, original in getattr(model, "all_tied_weights_keys", {}).items():
        if alias in named and original in named and not (alias in tensors and original in tensors):
            joined, kept = named[alias], named[original]
            if joined is not kept:
                kept.names += joined.names
                named.update(dict.fromkeys(joined.names, kept))
    return list({id(target): target for target in named.values()}.values())


def _read_for(model: torch.nn.Module, targets: list[_Target], path: Path) -> dict[str, Stored]:
    """The checkpoint's tensors, by the names that they have in the model."""
    needed = {name for target in targets for name in target.names}
    tensors = read_checkpoint(path, needed)
    own = needed | {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if tensors.keys() <= own or not is_transformers_model(model):
        return tensors
    return as_in_model(model, tensors, own)


def _source(path: Path, tensors: dict[str, Stored], target: _Target) -> Stored:
    """Take the target's tensor out of `tensors`."""
    found = [tensors.pop(name) for name in target.names if name in tensors]
    if not found:
        raise missing_tensor(path, tensors, target.names[0])
    source, *copies = found
    source.require_shape(target.shape)
    if target.dtype.is_floating_point:
        source.require_dtype(_FLOATS)
    for copy in copies:
        if not torch.equal(copy.dense(torch.float32), source.dense(torch.float32)):
            raise copy.error(f"differs from '{source.name}', but the model ties the two")
    return source


def _compressed(source: Stored) -> Stored | None:
    if source.meta is not None:
        return source
    source.require_dtype(WEIGHT_DTYPES)
    pair = compress_if_sparse(source.data)
    return None if pair is None else replace(source, data=pair[0], meta=pair[1])


def _sparse_dtype(source: Stored, target: _Target) -> torch.dtype:
    """An fp8 weight stays fp8. Any other takes the dtype of the model."""
    if source.scale is not None:
        return FP8
    if target.dtype == FP8:
        source.require_dtype([FP8])
    return target.dtype


def _set_dense(model: torch.nn.Module, source: Stored, target: _Target) -> None:
    owners = [name.rpartition(".") for name in target.names]
    tensor = getattr(model.get_submodule(owners[0][0]), owners[0][2])
    data = source.dense(target.dtype)
    if not tensor.is_meta:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(data)
    elif isinstance(tensor, torch.nn.Parameter):
        # A clone, so that the model outlives the mapped file.
        tensor = torch.nn.Parameter(data.clone(), tensor.requires_grad)
    else:
        tensor = data.clone()
    for module_name, _, name in owners:
        setattr(model.get_submodule(module_name), name, tensor)


def _set_sparse(model: torch.nn.Module, source: Stored, target: _Target) -> None:
    name = target.names[0].rpartition(".")[0]
    layer = model.get_submodule(name)
    if isinstance(layer, SparseLinear):
        sparse = layer
    else:
        assert isinstance(layer, torch.nn.Linear)
        sparse = SparseLinear(target.shape[1], target.shape[0], bias=False, device="meta")
        if layer.bias is not None:
            sparse.bias = layer.bias
            sparse.bias.requires_grad = False
    assert source.meta is not None
    values = source.data.to(target.device, _sparse_dtype(source, target))
    sparse._set_weight(values, source.meta, source.scale)
    if sparse is layer:
        sparse._weight_changed()
    else:
        replace_layer(model, name, sparse)


def load(
    model: torch.nn.Module, path: str | os.PathLike[str], *, skip: Iterable[str] = ()
) -> Report:
    """Load a whole checkpoint into `model`, and make each layer with a 2:4 weight sparse.

    `path` is a safetensors file, an index of shards, or a folder with either. Tensors take the
    model's dtype and device, or the CPU in place of the meta device. `skip` is as in `convert`.
    If the files are damaged or do not fit the model, it raises with the model unchanged.
    """
    layers = obstacles("sparse24.load", model, skip)
    targets = _targets(model)
    path = Path(path)
    tensors = _read_for(model, targets, path)
    targets = _with_declared_ties(model, targets, tensors)
    tied = {name for target in targets if len(target.names) > 1 for name in target.names}
    layers |= {name: layers[name] or TIED for name in layers if f"{name}.weight" in tied}
    report = Report()
    steps = []
    for target in targets:
        source = _source(path, tensors, target)
        name, _, member = target.names[0].rpartition(".")
        is_sparse = member == "weight" and isinstance(model.get_submodule(name), SparseLinear)
        may_be_sparse = member == "weight" and layers.get(name) == ""
        if (is_sparse or may_be_sparse) and (compressed := _compressed(source)):
            if problem := kernel_problem(_sparse_dtype(source, target), target.device):
                raise source.error(f"cannot be loaded: {problem}")
            steps.append((_set_sparse, compressed, target))
            report.converted.append(name)
        elif is_sparse:
            raise source.error("is not 2:4, but the model's layer is a SparseLinear")
        else:
            steps.append((_set_dense, source, target))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        # Older files hold buffers that the model now works out for itself.
        if name in tensors and tensors[name].shape == list(buffer.shape):
            del tensors[name]
    for surplus in tensors.values():
        raise surplus.error("has no place in the model")

    converted = set(report.converted)
    report.skipped = {
        name: obstacle or NOT_SPARSE for name, obstacle in layers.items() if name not in converted
    }
    with torch.no_grad():
        while steps:  # popped, so that each compressed copy is freed once it is packed
            change, source, target = steps.pop()
            change(model, source, target)
    share_inputs(model)
    return report
