"""Weights in a device's own layout, and the product that reads them."""

import operator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from .. import _native
from .._arrays import (
    ALLOCATION_ERRORS,
    ARRAY_TYPES,
    HAS_TORCH,
    AnyArray,
    Array,
    dtype_name,
    empty,
    not_an_array,
    shape_of,
    unallocated,
)
from .._checks import instance
from .._dispatch import constant_when_compiled, define
from ._format import compress

if HAS_TORCH:
    import torch

_pack = define("sparse24.pack", "sparse24_pack(Tensor values, Tensor meta, Tensor(a!) data) -> ()")
_unpack = define(
    "sparse24.unpack",
    "sparse24_unpack(Tensor packed, Tensor(a!) values, Tensor(b!) meta, SymInt N, SymInt K) -> ()",
)
_linear = define(
    "sparse24.linear",
    "sparse24_linear(Tensor x, Tensor packed, Tensor? bias, Tensor? scale, Tensor? x_scale, "
    "Tensor(a!) out, SymInt N, SymInt K) -> ()",
)


@dataclass(eq=False, repr=False)
class Packed(Generic[Array]):
    """A 2:4 weight in the layout that `linear` reads on one device. `pack` makes it.

    The layout differs between the CPU and a GPU, and may change with any release. To move or
    store a weight, `unpack` it.
    """

    data: Array
    shape: tuple[int, int]  # of the dense weight: (N, K)
    scale: Array | None = None  # for fp8: fp32 [N]

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def device(self) -> Any:
        return _device_of(self.data)

    def __repr__(self) -> str:
        return f"Packed(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _device_of(array: AnyArray) -> Any:
    return "cpu" if isinstance(array, np.ndarray) else array.device


@constant_when_compiled
def _packed_size(rows: int, columns: int, element_bytes: int, on_gpu: bool, dim: int) -> int:
    size: int = _native.function("sparse24_packed_size")(rows, columns, element_bytes, on_gpu, dim)
    return size


def fills_its_bands(packed: Packed[Any]) -> bool:
    """Whether the layout pads it with no rows. The data of such weights can be concatenated."""
    rows, columns = packed.shape
    bands = _packed_size(rows + 1, columns, packed.dtype.itemsize, packed.data.is_cuda, 0)
    return bool(bands > len(packed.data))


def _portable_form(weight: Array | tuple[Array, Array]) -> tuple[Array, Array]:
    if isinstance(weight, (tuple, list)):
        if len(weight) != 2:
            raise TypeError(
                f"sparse24.pack: weight is a {type(weight).__name__} of {len(weight)}, "
                "but must be a matrix or a pair (values, meta)"
            )
        return weight[0], weight[1]
    shape_of("sparse24.pack", "weight", weight, 2)
    try:
        return compress(weight)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("sparse24.compress", "sparse24.pack", 1)) from None


def _check_scale(scale: AnyArray, values: AnyArray) -> None:
    subject = "sparse24.pack: scale"
    shape, rows = shape_of("sparse24.pack", "scale", scale, 1), values.shape[0]
    if dtype_name(values.dtype) != "float8_e4m3fn":
        raise ValueError(
            f"{subject} is for fp8 weights, but the weight has dtype {dtype_name(values.dtype)}"
        )
    if dtype_name(scale.dtype) != "float32":
        raise TypeError(f"{subject} has dtype {dtype_name(scale.dtype)}, but must be float32")
    if shape[0] != rows:
        raise ValueError(f"{subject} has shape {list(shape)}, but must have shape [{rows}]")
    if str(_device_of(scale)) != str(_device_of(values)):
        raise ValueError(
            f"{subject} is on {_device_of(scale)}, but the weight is on {_device_of(values)}"
        )


def pack(
    weight_or_pair: Array | tuple[Array, Array], *, scale: Array | None = None
) -> Packed[Array]:
    """A 2:4 matrix [N, K], or its (values, meta), laid out for `linear` on the same device.

    An fp8 weight may have an fp32 `scale` for each row. Synchronises on a GPU, to name the first
    group that is not 2:4.
    """
    values, meta = _portable_form(weight_or_pair)
    rows, kept = shape_of("sparse24.pack", "values", values, 2)
    if scale is not None:
        _check_scale(scale, values)
    # The library needs real sizes, so torch.compile must not keep them symbolic.
    rows, columns = operator.index(rows), 2 * operator.index(kept)
    on_gpu = not isinstance(values, np.ndarray) and values.is_cuda
    sizes = [_packed_size(rows, columns, values.dtype.itemsize, on_gpu, dim) for dim in range(3)]
    data = empty(values, sizes)
    _pack(values, meta, data)
    return Packed(data, (rows, columns), scale)


def unpack(packed: Packed[Array]) -> tuple[Array, Array]:
    """The portable (values, meta) of a packed weight. Its scale stays in `packed.scale`."""
    instance("sparse24.unpack", "packed", packed, Packed)
    shape_of("sparse24.unpack", "packed", packed.data, 3)
    rows, columns = packed.shape
    values = empty(packed.data, (rows, columns // 2))
    meta = empty(packed.data, (rows, (columns + 31) // 32), "int32")
    _unpack(packed.data, values, meta, rows, columns)
    return values, meta


def _result_dtype(x: AnyArray, out_dtype: Any) -> Any:
    """`out_dtype` or its default, as the framework of `x` names it."""
    name = dtype_name(getattr(out_dtype, "__name__", out_dtype))
    if out_dtype is None:
        name = "bfloat16" if x.dtype.itemsize == 1 else dtype_name(x.dtype)
    elif name not in ("bfloat16", "float16", "float32"):
        raise TypeError(
            f"sparse24.linear: out_dtype is {name}, but must be float32, float16 or bfloat16"
        )
    if not isinstance(x, np.ndarray):
        return getattr(torch, name)
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(
            f"sparse24.linear: x has dtype {x.dtype} and needs a result of dtype {name}, "
            "which NumPy lacks until ml_dtypes is imported"
        ) from None


def linear(
    x: Array,
    packed: Packed[Any],
    bias: AnyArray | None = None,
    *,
    x_scale: AnyArray | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """x [..., K] times the weight [N, K] transposed, plus `bias` [N]. Sums are fp32.

    x has the weight's dtype. With fp8, each sum is first multiplied by its token's fp32
    `x_scale` [...] and its row's `packed.scale`. The result has x's dtype, or bf16 for fp8,
    unless `out_dtype` or `out` has another float dtype.
    """
    # A decode step makes hundreds of these calls, so the usual one calls no helper.
    if type(packed) is not Packed:
        instance("sparse24.linear", "packed", packed, Packed)
    if not isinstance(x, ARRAY_TYPES):
        raise not_an_array("sparse24.linear", "x", x)
    rows, columns = packed.shape
    if out is None:
        shape = (*x.shape[:-1], rows)  # new_empty parses it faster unpacked
        try:
            if isinstance(x, np.ndarray):
                out = np.empty(shape, _result_dtype(x, out_dtype))
            elif out_dtype is not None:
                out = x.new_empty(*shape, dtype=_result_dtype(x, out_dtype))
            elif x.dtype is torch.float8_e4m3fn:
                out = x.new_empty(*shape, dtype=torch.bfloat16)
            else:
                out = x.new_empty(*shape)
        except ALLOCATION_ERRORS as error:
            out = unallocated(x, shape, _result_dtype(x, out_dtype), error)
    elif out_dtype is not None and isinstance(out, ARRAY_TYPES):
        wanted = _result_dtype(out, out_dtype)
        if out.dtype != wanted:
            raise TypeError(
                f"sparse24.linear: out has dtype {dtype_name(out.dtype)}, "
                f"but out_dtype is {dtype_name(wanted)}"
            )
    _linear(x, packed.data, bias, packed.scale, x_scale, out, rows, columns)
    return out
