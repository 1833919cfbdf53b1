"""The PyTorch layer that multiplies by a 2:4 weight."""

from collections.abc import Callable
from typing import Any

import torch

from .._arrays import dtype_name
from .._checks import instance, integer
from ._linear import Packed, pack, unpack
from ._product import FP8 as FP8
from ._product import product
from ._shared import Joined, SharedInput, multiply_for_all, take_part
from ._weight import WeightDescription

_LAST_TWO_COLUMNS = 0xEEEEEEEE - (1 << 32)  # a word of meta, as an int32


def kernel_problem(dtype: torch.dtype, device: torch.device) -> str:
    """Why `linear` cannot multiply such a weight; empty if it can."""
    dtypes = []
    if device.type == "cpu":
        dtypes = [torch.float32, torch.bfloat16, torch.float16, FP8]
    elif device.type == "cuda" and (major := torch.cuda.get_device_capability(device)[0]) >= 8:
        dtypes = [torch.bfloat16, torch.float16, *([FP8] if major == 9 else [])]
    if dtype in dtypes:
        return ""
    if not dtypes:
        return f"there is no 2:4 kernel for the device {device}"
    return (
        f"there is no 2:4 kernel for {dtype_name(dtype)} on {device}, "
        f"only for {', '.join(map(dtype_name, dtypes))}"
    )


def _blank_meta(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    shape = rows, (columns + 31) // 32
    return torch.full(shape, _LAST_TWO_COLUMNS, dtype=torch.int32, device=device)


class SparseLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference with a 2:4 weight, which starts as zero.

    The state dict holds `values` and `meta` in the portable format, `scale` for fp8, and `bias`.
    """

    # The weight is in _packed, or else in _values and _meta while no kernel can multiply it, as
    # half way through `model.cuda().half()`.
    _packed: torch.Tensor | None
    _values: torch.Tensor | None
    _meta: torch.Tensor | None
    _scale: torch.Tensor | None
    bias: torch.nn.Parameter | None
    _shared: SharedInput | None = None
    _index = 0  # among the layers of _shared
    _joined: Joined | None = None
    _is_adapted = False  # by PEFT

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = integer("sparse24.SparseLinear", "in_features", in_features, 0)
        self.out_features = integer("sparse24.SparseLinear", "out_features", out_features, 0)
        if in_features % 4:
            raise ValueError(
                f"sparse24.SparseLinear: in_features is {in_features}, but must be a multiple of 4"
            )
        for name in ("_packed", "_values", "_meta", "_scale"):
            self.register_buffer(name, None, persistent=False)
        values = torch.zeros(out_features, in_features // 2, device=device, dtype=dtype)
        self._set_weight(values, _blank_meta(out_features, in_features, values.device))
        self.register_parameter("bias", None)
        if bias:
            zeros = values.new_zeros(out_features, dtype=torch.bfloat16 if dtype == FP8 else dtype)
            self.bias = torch.nn.Parameter(zeros, requires_grad=False)

    @classmethod
    @torch.no_grad()
    def from_weight(
        cls,
        weight_or_pair: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        bias: torch.Tensor | None = None,
        *,
        scale: torch.Tensor | None = None,
    ) -> "SparseLinear":
        """The layer for what `pack` takes: a 2:4 matrix or its (values, meta), and fp8's scale."""
        operation = "sparse24.SparseLinear.from_weight"
        packed = pack(weight_or_pair, scale=scale)
        instance(operation, "weight", packed.data, torch.Tensor)
        rows, columns = packed.shape
        layer = cls(columns, rows, bias=False, device="meta")
        layer._set_packed(packed)
        if bias is not None:
            instance(operation, "bias", bias, torch.Tensor)
            if bias.shape != (rows,):
                raise ValueError(
                    f"{operation}: bias has shape {list(bias.shape)}, but must have shape [{rows}]"
                )
            layer.bias = torch.nn.Parameter(bias.to(packed.device, copy=True), requires_grad=False)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Module's own look-up of these names would cost as much as the call.
        buffers = self._buffers
        if (data := buffers["_packed"]) is None:
            raise ValueError(f"sparse24.SparseLinear: {kernel_problem(self.dtype, self.device)}")
        bias = self._bias()
        if (joined := self._joined) is not None and joined.part is data:
            share = take_part if joined.place else multiply_for_all
            if (result := share(self, joined, bias, x)) is not None:
                return result
        return product(x, data, bias, buffers["_scale"], self.out_features, self.in_features)

    @property
    def weight(self) -> WeightDescription:
        """For PEFT alone: programs tell dense layers from sparse ones by this attribute."""
        if not self._is_adapted:
            raise AttributeError("weight")
        # Callers cast inputs and adapters to this dtype, and an fp8 layer takes any float.
        dtype = torch.float32 if self.dtype == FP8 else self.dtype
        shape = torch.Size((self.out_features, self.in_features))
        return WeightDescription(shape, dtype, self.device)

    @property
    def dtype(self) -> torch.dtype:
        """The weight's dtype."""
        return self._elements().dtype

    @property
    def device(self) -> torch.device:
        return self._elements().device

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype={self.dtype}"
        )

    def _bias(self) -> torch.Tensor | None:
        if "bias" in (parameters := self._parameters):
            return parameters["bias"]
        return self.bias  # a parametrization has made it a property

    def _share(self, shared: SharedInput, index: int) -> None:
        self._shared, self._index = shared if shared.enrol(index, self) else None, index
        self._weight_changed()

    def _weight_changed(self) -> None:
        if self._shared is not None:
            self._shared.refresh()

    def _as_packed(self) -> Packed[torch.Tensor]:
        return Packed(self._elements(), (self.out_features, self.in_features))

    def _elements(self) -> torch.Tensor:
        elements = self._values if self._packed is None else self._packed
        assert elements is not None
        return elements

    def _portable(self) -> dict[str, torch.Tensor]:
        values, meta = self._elements(), self._meta
        if meta is None:
            values, meta = unpack(self._as_packed())
        scale = {} if self._scale is None else {"scale": self._scale}
        return {"values": values, "meta": meta, **scale}

    def _set_weight(
        self, values: torch.Tensor, meta: torch.Tensor, scale: torch.Tensor | None = None
    ) -> None:
        """Take the weight's dtype and device from `values`."""
        meta = meta.to(values.device)
        if values.dtype == FP8:
            scale = values.new_ones(len(values), dtype=torch.float32) if scale is None else scale
            scale = scale.to(values.device, torch.float32)
        if kernel_problem(values.dtype, values.device):
            self._packed, self._values, self._meta, self._scale = None, values, meta, scale
        else:
            self._set_packed(pack((values, meta), scale=scale))

    def _set_packed(self, packed: Packed[torch.Tensor]) -> None:
        self._packed, self._values, self._meta, self._scale = packed.data, None, None, None
        if packed.scale is not None:
            self._scale = packed.scale.detach().clone()
        elif packed.dtype == FP8:
            self._scale = packed.data.new_ones(self.out_features, dtype=torch.float32)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and `.half()` call. Packed data can be neither cast nor moved."""
        target = fn(self._elements().new_empty(1))
        dtype = FP8 if self.dtype == FP8 else target.dtype
        if (dtype, target.device) != (self.dtype, self.device):
            weight = self._portable()
            if self.device.type == "meta":  # as in `to_empty`: there is nothing to keep
                weight = {
                    "values": torch.zeros_like(weight["values"], device=target.device),
                    "meta": _blank_meta(self.out_features, self.in_features, target.device),
                }
            weight["values"] = weight["values"].to(target.device, dtype)
            self._set_weight(**weight)
            self._weight_changed()
        buffers, self._buffers = self._buffers, {}
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers = buffers

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._portable().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        is_fp8 = getattr(rest.get(prefix + "values"), "dtype", self.dtype) == FP8
        names = ["values", "meta", "scale"] if is_fp8 else ["values", "meta"]
        weight = {name: rest.pop(prefix + name) for name in names if prefix + name in rest}
        missing_keys += [prefix + name for name in names if name not in weight]
        if len(weight) == len(names):
            try:
                self._load_weight(weight, local_metadata.get("assign_to_params_buffers", False))
                self._weight_changed()
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}values and {prefix}meta: {error}")
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    @torch.no_grad()
    def _load_weight(self, weight: dict[str, torch.Tensor], assign: bool) -> None:
        rows, columns = self.out_features, self.in_features
        shapes = {
            "values": [rows, columns // 2],
            "meta": [rows, (columns + 31) // 32],
            "scale": [rows],
        }
        for name, tensor in weight.items():
            instance("sparse24.SparseLinear", name, tensor, torch.Tensor)
            if list(tensor.shape) != shapes[name]:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but must have shape {shapes[name]}"
                )
        if assign:
            return self._set_weight(**weight)
        values = weight["values"]
        if (values.dtype == FP8) != (self.dtype == FP8) or not values.is_floating_point():
            raise TypeError(
                f"values has dtype {dtype_name(values.dtype)}, "
                f"but the layer has dtype {dtype_name(self.dtype)}"
            )
        if self.device.type == "meta":
            raise ValueError("the layer is on the meta device; pass assign=True")
        old = dict(self._buffers)
        self._set_weight(**{**weight, "values": values.to(self.device, self.dtype, copy=True)})
        for name in ("_packed", "_scale"):  # captured CUDA graphs hold their addresses
            if (buffer := old[name]) is not None:
                self._buffers[name] = buffer.copy_(getattr(self, name))

    # A pickle holds the portable format, because the packed one is for one device and release.
    def __getstate__(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        attributes = super().__getstate__()  # type: ignore[no-untyped-call]
        cleared = {"_buffers": dict.fromkeys(self._buffers), "_joined": None}
        return attributes | cleared, self._portable()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, torch.Tensor]]) -> None:
        attributes, weight = state
        vars(self).update(attributes)
        self._set_weight(**weight)
        if self._shared is not None:
            self._share(self._shared, self._index)
