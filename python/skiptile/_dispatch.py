"""Turns a function of the compiled library into an operation on tensors and arrays.

An operation writes into arguments that its caller allocated. So it needs no shape function of its
own under torch.compile, and a schema is all that defines it.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from . import _native
from ._arrays import ARRAY_TYPES, HAS_TORCH, Unallocated, dtype_name, not_an_array
from ._checks import require_64_bits

# The dtypes that the library knows, with DLPack's code for each.
_TYPE_CODES = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), 0),
    **dict.fromkeys(("uint8", "uint32"), 1),
    **dict.fromkeys(("float16", "float32", "float64"), 2),
    "bfloat16": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
}
_SCALAR_TYPES: dict[str, Any] = {
    "int": int,
    "SymInt": int,
    "float": (float, int),
    "bool": bool,
    "str": str,
}
# What TVM-FFI or the library raises for an argument that cannot cross. Neither knows its name.
_CONVERSION_ERRORS = TypeError, OverflowError
# How the library's last check ends, for an output that repeats an element.
_OVERLAPS_ITSELF = "its elements overlap one another"


class _Signature:
    """What a schema in PyTorch's notation says about an operation's arguments."""

    def __init__(self, label: str, schema: str) -> None:
        self.label = label
        self.name, _, rest = schema.partition("(")
        arguments = [argument.split() for argument in rest.rpartition(") ->")[0].split(", ")]
        self.kinds = [kind for kind, _ in arguments]
        self.names = [name.partition("=")[0] for _, name in arguments]
        self.defaults = [
            ast.literal_eval(name.partition("=")[2] or "None") for _, name in arguments
        ]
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
                if dtype_name(value.dtype) not in _TYPE_CODES:
                    raise TypeError(
                        f"{self.label}: {self.names[index]} has dtype {value.dtype}, "
                        "which skiptile cannot read"
                    )
            elif not isinstance(value, _SCALAR_TYPES.get(kind.rstrip("?"), object)):
                raise self.wrong_type(index, value)
            elif isinstance(value, int):
                require_64_bits(self.label, self.names[index], value)

    def with_native_lists(self, arguments: Sequence[Any]) -> list[Any]:
        converted = list(arguments)
        for index in self.lists:
            if arguments[index] is not None:
                try:
                    converted[index] = _native.integers(tuple(arguments[index]))
                except TypeError:
                    raise self.wrong_type(index, arguments[index]) from None
                except OverflowError:
                    require_64_bits(self.label, self.names[index], max(arguments[index], key=abs))
                    raise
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

    def refuse_unallocated(self, call: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """If a result did not fit in memory, raise what is wrong with the call, or else that."""
        missing = [value for value in arguments if isinstance(value, Unallocated)]
        if not missing:
            return
        try:
            call(*(value.view if isinstance(value, Unallocated) else value for value in arguments))
        except ValueError as error:
            if _OVERLAPS_ITSELF not in str(error):
                raise
        raise missing[0].error

    def call_with_arrays(self, *arguments: Any) -> Any:
        self.refuse_unallocated(self.call_with_arrays, arguments)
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
    _PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
    # OpenMP keeps a count for each thread, and a new one gets PyTorch's when it first asks for it.
    _share_thread_count = torch.get_num_threads


def _is_negated(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_neg()


def _fake_result(*arguments: Any) -> None:
    return None


def _fake_size(*arguments: Any) -> "torch.SymInt":
    return torch.library.get_ctx().new_dynamic_size()


def _define_for_torch(signature: _Signature, schema: str) -> Callable[..., Any]:
    native, tensors, written = signature.native, signature.tensors, signature.written

    def run(*arguments: Any) -> Any:
        _share_thread_count()
        try:
            result = native(*signature.with_native_lists(arguments))
        except _CONVERSION_ERRORS:
            signature.check_types(arguments)
            raise
        mark_written(arguments)
        return result

    def call_resolved(arguments: Sequence[Any]) -> Any:
        """The memory of a view such as `z.conj().imag` holds its values with the other sign."""
        resolved = [value.resolve_neg() if _is_negated(value) else value for value in arguments]
        result = call(*resolved)
        for index in written:
            if resolved[index] is not arguments[index]:
                arguments[index].copy_(resolved[index])
        return result

    def run_with_defaults(*arguments: Any) -> Any:
        """PyTorch leaves out the last arguments where they have their defaults."""
        return run(*arguments, *signature.defaults[len(arguments) :])

    _torch_library.define(schema)
    _torch_library.impl(signature.name, run_with_defaults, "CompositeExplicitAutograd")
    fake = _fake_result if schema.endswith("-> ()") else _fake_size
    torch.library.register_fake(f"skiptile::{signature.name}", fake, lib=_torch_library)
    through_dispatcher = getattr(torch.ops.skiptile, signature.name).default

    def call(*arguments: Any) -> Any:
        signature.refuse_unallocated(call, arguments)
        present = [index for index in tensors if arguments[index] is not None]
        in_torch = [index for index in present if isinstance(arguments[index], torch.Tensor)]
        for index in in_torch:
            if arguments[index].requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{signature.label}: {signature.names[index]} requires a gradient, but "
                    "skiptile has no backward pass; call it under torch.no_grad()"
                )
        if not torch.compiler.is_dynamo_compiling():
            if torch._C._is_tracing():
                raise RuntimeError(
                    f"{signature.label}: torch.jit.trace cannot record skiptile's kernels; "
                    "use torch.compile or torch.export"
                )
            if any(_is_negated(arguments[index]) for index in in_torch):
                return call_resolved(arguments)
        if len(in_torch) < len(present):  # NumPy arrays, perhaps beside CPU tensors
            _share_thread_count()
            result = signature.call_with_arrays(*arguments)
            mark_written(arguments)
            return result
        if (
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()
            or any(type(arguments[index]) not in _PLAIN_TYPES for index in present)
        ):
            return through_dispatcher(*arguments)
        return run(*arguments)

    def mark_written(arguments: Sequence[Any]) -> None:
        outputs = [arguments[index] for index in written]
        torch._C._increment_version([out for out in outputs if isinstance(out, torch.Tensor)])

    return _with_shortcut(signature, call)


_SHORTCUT = """
def {name}({parameters}):
    if not is_compiling() and {plain} and not (
        is_grad_enabled() and ({need_gradients}) or {negated} or dispatch_modes() or is_tracing()
    ):
        share_thread_count()
        try:
            result = native({arguments})
        except conversion_errors:
            return general({parameters})
        increment_version({written})
        return result
    return general({parameters})
"""


def _with_shortcut(signature: _Signature, general: Callable[..., Any]) -> Callable[..., Any]:
    """`general`, with its checks unrolled for plain tensors in eager mode.

    Its loops cost as much as a launch, which a decode-size call cannot afford.
    """
    names = signature.names
    plain, need_gradients, negated, written, arguments = [], [], [], [], list(names)
    for index, (kind, name) in enumerate(zip(signature.kinds, names, strict=True)):
        optional = kind.endswith("?")
        if index in signature.tensors:
            plain.append(f"({f'{name} is None or ' * optional}type({name}) in plain_types)")
            if_present = f"{name} is not None and " * optional
            need_gradients.append(f"{if_present}{name}.requires_grad")
            negated.append(f"{if_present}{name}.is_neg()")
        if index in signature.written:
            written.append(f"*(() if {name} is None else ({name},))" if optional else name)
        if index in signature.lists:
            arguments[index] = f"{f'None if {name} is None else ' * optional}integers((*{name},))"
    source = _SHORTCUT.format(
        name=signature.name,
        parameters=", ".join(names),
        plain=" and ".join(plain),
        need_gradients=" or ".join(need_gradients),
        negated=" or ".join(negated),
        arguments=", ".join(arguments),
        written=f"[{', '.join(written)}]",
    )
    scope: dict[str, Any] = {
        "native": signature.native,
        "general": general,
        "integers": _native.integers,
        "plain_types": _PLAIN_TYPES,
        "is_compiling": torch.compiler.is_dynamo_compiling,
        "is_grad_enabled": torch.is_grad_enabled,
        "dispatch_modes": torch._C._len_torch_dispatch_stack,
        "is_tracing": torch._C._is_tracing,
        "share_thread_count": _share_thread_count,
        "conversion_errors": _CONVERSION_ERRORS,
        "increment_version": torch._C._increment_version,
    }
    exec(compile(source, f"<skiptile {signature.name}>", "exec"), scope)
    shortcut: Callable[..., Any] = scope[signature.name]
    return shortcut


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let torch.compile run a library function on plain values once, in place of tracing it."""
    if not HAS_TORCH:
        return function
    # What torch.compiler.assume_constant_result sets, without the second it takes to import Dynamo.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
