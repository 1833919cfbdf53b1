"""Turns a function of the compiled library into an operation on tensors and arrays.

An operation writes into arguments that its caller allocated. So it needs no shape function of its
own under torch.compile, and a schema is all that defines it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from . import _native
from ._arrays import ARRAY_TYPES, HAS_TORCH, not_an_array

# The dtypes that the library knows, with DLPack's code for each.
_TYPE_CODES = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), 0),
    **dict.fromkeys(("uint8", "uint32"), 1),
    **dict.fromkeys(("float16", "float32", "float64"), 2),
    "bfloat16": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
}
_SCALAR_TYPES = {"int": int, "SymInt": int, "float": float, "bool": bool, "str": str}


class _Signature:
    """What a schema in PyTorch's notation says about an operation's arguments."""

    def __init__(self, label: str, schema: str) -> None:
        self.label = label
        self.name, _, rest = schema.partition("(")
        arguments = [argument.split() for argument in rest.rpartition(") ->")[0].split(", ")]
        self.kinds = [kind for kind, _ in arguments]
        self.names = [name for _, name in arguments]
        self.tensors = self._where("Tensor")
        self.written = self._where("!")
        self.lists = self._where("[]")
        self.native = _native.function(self.name)

    def _where(self, mark: str) -> tuple[int, ...]:
        return tuple(index for index, kind in enumerate(self.kinds) if mark in kind)

    def wrong_type(self, index: int, value: object) -> TypeError:
        return TypeError(
            f"{self.label}: {self.names[index]} is {value!r}, "
            f"but must be of type {self.kinds[index].rstrip('?').removeprefix('Sym')}"
        )

    def check_types(self, arguments: Sequence[Any]) -> None:
        """Name the argument whose Python type is wrong, if there is one."""
        for index, (kind, value) in enumerate(zip(self.kinds, arguments, strict=True)):
            if value is None and kind.endswith("?"):
                continue
            if index in self.tensors:
                if not isinstance(value, ARRAY_TYPES):
                    raise not_an_array(self.label, self.names[index], value)
                if str(value.dtype).removeprefix("torch.") not in _TYPE_CODES:
                    raise TypeError(
                        f"{self.label}: {self.names[index]} has dtype {value.dtype}, "
                        "which skiptile cannot read"
                    )
            elif not isinstance(value, _SCALAR_TYPES.get(kind.rstrip("?"), object)):
                raise self.wrong_type(index, value)

    def with_native_lists(self, arguments: Sequence[Any]) -> list[Any]:
        converted = list(arguments)
        for index in self.lists:
            if arguments[index] is not None:
                try:
                    converted[index] = _native.integers(tuple(arguments[index]))
                except TypeError:
                    raise self.wrong_type(index, arguments[index]) from None
        return converted

    def describe(self, index: int, array: np.ndarray[Any, Any]) -> tvm_ffi.Shape:
        """A NumPy array as integers: its DLPack export refuses bf16, fp8 and read-only arrays."""
        subject = f"{self.label}: {self.names[index]}"
        code = _TYPE_CODES[array.dtype.name]
        if index in self.written and not array.flags.writeable:
            raise ValueError(f"{subject} is read-only, but must be writeable")
        size = array.itemsize
        if any(stride % size for stride in array.strides):
            raise ValueError(
                f"{subject} has strides of {array.strides} bytes, but needs multiples of {size}"
            )
        strides = [stride // size for stride in array.strides]
        return tvm_ffi.Shape((array.ctypes.data, code, 8 * size, *array.shape, *strides))

    def call_with_arrays(self, *arguments: Any) -> Any:
        self.check_types(arguments)
        converted = self.with_native_lists(arguments)
        for index in self.tensors:
            if isinstance(arguments[index], np.ndarray):
                converted[index] = self.describe(index, arguments[index])
        return self.native(*converted)


def define(label: str, schema: str) -> Callable[..., Any]:
    """The operation that `schema` describes. Its errors name `label`."""
    signature = _Signature(label, schema)
    return _define_for_torch(signature, schema) if HAS_TORCH else signature.call_with_arrays


if HAS_TORCH:
    import torch

    _torch_library = torch.library.Library("skiptile", "DEF")


def _fake_result(*arguments: Any) -> None:
    return None


def _fake_size(*arguments: Any) -> "torch.SymInt":
    return torch.library.get_ctx().new_dynamic_size()


def _define_for_torch(signature: _Signature, schema: str) -> Callable[..., Any]:
    # Locals, because this closure is most of what a decode-size call costs in Python.
    native, tensors, written = signature.native, signature.tensors, signature.written
    has_lists = bool(signature.lists)
    tensor_type, parameter_type = torch.Tensor, torch.nn.Parameter
    is_compiling, is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
    dispatch_modes, increment_version = (
        torch._C._len_torch_dispatch_stack,
        torch._C._increment_version,
    )

    def run(*arguments: Any) -> Any:
        try:
            result = native(*(signature.with_native_lists(arguments) if has_lists else arguments))
        except TypeError:
            signature.check_types(arguments)
            raise
        increment_version([arguments[index] for index in written if arguments[index] is not None])
        return result

    _torch_library.define(schema)
    _torch_library.impl(signature.name, run, "CompositeExplicitAutograd")
    fake = _fake_result if schema.endswith("-> ()") else _fake_size
    torch.library.register_fake(f"skiptile::{signature.name}", fake, lib=_torch_library)
    through_dispatcher = getattr(torch.ops.skiptile, signature.name).default

    def call(*arguments: Any) -> Any:
        route = through_dispatcher if is_compiling() or dispatch_modes() else run
        for index in tensors:
            value = arguments[index]
            if value is None:
                continue
            if type(value) is not tensor_type and type(value) is not parameter_type:
                if not isinstance(value, tensor_type):
                    return call_with_arrays(arguments)
                route = through_dispatcher
            if value.requires_grad and is_grad_enabled():
                raise needs_gradient(index)
        return route(*arguments)

    def call_with_arrays(arguments: Sequence[Any]) -> Any:
        """For calls with a NumPy array; CPU tensors may stand beside it."""
        present = [index for index in tensors if isinstance(arguments[index], tensor_type)]
        for index in present:
            if arguments[index].requires_grad and is_grad_enabled():
                raise needs_gradient(index)
        result = signature.call_with_arrays(*arguments)
        increment_version([arguments[index] for index in present if index in written])
        return result

    def needs_gradient(index: int) -> ValueError:
        return ValueError(
            f"{signature.label}: {signature.names[index]} requires a gradient, but skiptile has no "
            "backward pass; call it under torch.no_grad() or torch.inference_mode()"
        )

    return call


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let torch.compile run a library function on plain values once, in place of tracing it."""
    if not HAS_TORCH:
        return function
    # What torch.compiler.assume_constant_result sets, without the second it takes to import Dynamo.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
