"""Lets transformers' `from_pretrained` and `save_pretrained` read and write 2:4 models.

Importing this registers the quantization method "skiptile".
"""

from collections.abc import Set
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._convert import TIED, obstacles, replace_layer, share_inputs
from ._files import VERSION, VERSION_KEY, check_version, read_tensors
from ._module import FP8, SparseLinear, kernel_problem
from ._names import matches_any, places
from ._stored import WEIGHT_DTYPES, Stored, join_portable, missing_tensor

METHOD = "skiptile"
_CONFIG = "skiptile's quantization_config in config.json"


@register_quantization_config(METHOD)
class Sparse24Config(QuantizationConfigMixin):
    """Any other entry, such as `source` or `method`, is a record that is kept as it is."""

    def __init__(self, version: Any = None, layers: Any = None, **records: Any) -> None:
        if version is None:
            raise ValueError(f"{_CONFIG}: has no version")
        check_version(_CONFIG, str(version))
        if not isinstance(layers, list) or not all(isinstance(name, str) for name in layers):
            raise ValueError(f"{_CONFIG}: layers is {layers!r}, but must be a list of names")
        self.version, self.layers = version, layers
        vars(self).update(records, quant_method=METHOD)


def _read_headers(files: list[Path], layers: list[str]) -> dict[str, Stored]:
    """The files are mapped, so the tensors' data is not read."""
    tensors = {
        name: Stored(file, name, data) for path in files for file, name, data in read_tensors(path)
    }
    join_portable(tensors)
    for layer in layers:
        if (weight := tensors.get(f"{layer}.weight")) is None:
            lost = "meta" if f"{layer}.values" in tensors else "values"
            raise missing_tensor(files[0].parent, tensors, f"{layer}.{lost}")
        if weight.meta is None:
            raise weight.error(f"is dense, but {_CONFIG} lists its layer as 2:4")
    return tensors


def _renamed(
    model: Any, tensors: dict[str, Stored], own: Set[str]
) -> tuple[list[Any], dict[str, Stored]]:
    """The rules that the files need, and their tensors by the model's names.

    transformers' rules are for a model's first format, and can disarrange its own. They help only
    if another class wrote the files, as when a vision model's text decoder is loaded alone.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    every = get_model_conversion_mapping(model)
    options = [
        (rules, {to.name: tensors[name] for name, to in places(model, tensors, own, rules).items()})
        for rules in ([], [rule for rule in every if isinstance(rule, WeightRenaming)])
    ]
    return max(options, key=lambda option: len(own & option[1].keys()))


def _require_complete(model: Any, folder: Path, tensors: dict[str, Stored]) -> None:
    """transformers would fill what is missing with random numbers."""
    if model.config.architectures and type(model).__name__ not in model.config.architectures:
        return  # a class with another head, which is meant to start so
    present = set(tensors)
    for pair in model.all_tied_weights_keys.items():
        if present.intersection(pair):
            present.update(pair)
    for name in model.state_dict():
        if name not in present and not matches_any(name, model._keys_to_ignore_on_load_missing):
            raise missing_tensor(folder, tensors, name)


def _expect_portable(layer: torch.nn.Module, stored: Stored) -> None:
    """Make a dense layer on the meta device ask for the tensors that the files hold."""
    assert stored.meta is not None
    weight = layer.get_parameter("weight").detach()
    del layer.weight
    # No longer a parameter, but many models look for it as they initialise themselves.
    vars(weight)["_is_hf_initialized"] = True
    layer.weight = weight
    dtype = weight.dtype if stored.scale is None else FP8
    layer.register_buffer("values", weight.new_empty(stored.data.shape, dtype=dtype))
    layer.register_buffer("meta", weight.new_empty(stored.meta.shape, dtype=torch.int32))
    if stored.scale is not None:
        layer.register_buffer("scale", weight.new_empty(len(weight), dtype=torch.float32))


def _packed(layer: torch.nn.Linear, stored: Stored) -> SparseLinear:
    values, meta = layer.get_buffer("values"), layer.get_buffer("meta")
    if stored.scale is not None:
        values = values.to(FP8)
    if problem := kernel_problem(values.dtype, values.device):
        raise stored.error(f"cannot be loaded: {problem}")
    scale = None if stored.scale is None else stored.scale.to(values.device)
    try:
        return SparseLinear.from_weight((values, meta), layer.bias, scale=scale)
    except ValueError as error:
        raise stored.meta_error(error) from None


@register_quantizer(METHOD)
class Sparse24Quantizer(HfQuantizer):
    """transformers loads `values` and `meta` as it does any tensor, and then they are packed."""

    requires_calibration = True  # so that a dense checkpoint is refused: nothing here prunes
    quantization_config: Sparse24Config

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ValueError(
                f"skiptile: device_map has {sorted(devices)}, but 2:4 layers cannot be offloaded; "
                "put the whole model on GPUs, or on the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **arguments: Any) -> None:
        if not (files := [Path(file) for file in arguments["checkpoint_files"] or ()]):
            raise ValueError("skiptile: a 2:4 model loads from its files, not from a state_dict")
        tensors = _read_headers(files, self.quantization_config.layers)
        state = model.state_dict()
        self._renamings, tensors = _renamed(model, tensors, state.keys())
        _require_complete(model, files[0].parent, tensors)

        layers = obstacles("from_pretrained", model, ())
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        self._sparse: dict[str, Stored] = {}
        for name in filter(state.__contains__, tensors):
            stored, layer = tensors[name], name.removesuffix(".weight")
            stored.require_shape(list(state[name].shape))
            if stored.meta is None:
                if layer in layers:  # transformers would cast integers without their scales
                    stored.require_dtype([dtype for dtype in WEIGHT_DTYPES if dtype != FP8])
                continue
            if obstacle := TIED if name in tied else layers.get(layer, "it is not a linear layer"):
                raise stored.error(f"is 2:4, but {layer} must stay dense: {obstacle}")
            _expect_portable(model.get_submodule(layer), stored)
            self._sparse[layer] = stored

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        return self._renamings

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        while self._sparse:  # popped, so that each portable copy is freed once it is packed
            name, stored = self._sparse.popitem()
            layer = model.get_submodule(name)
            sparse = _packed(layer, stored)
            if hook := getattr(layer, "_hf_hook", None):  # brings inputs from another GPU
                from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

                add_hook_to_module(sparse, hook)
            replace_layer(model, name, sparse)
        share_inputs(model)
        model._weight_conversions = []  # so that it is saved under its own names
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """Called before the config is saved, whose layers may have changed since it was read."""
        layers = [name for name, one in model.named_modules() if isinstance(one, SparseLinear)]
        self.quantization_config.layers = layers
        return None, {VERSION_KEY: str(VERSION)}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
