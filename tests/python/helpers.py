"""Back ends, test data, strided buffers with guard bytes, and comparisons."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

CPU_BACK_ENDS = ["cpu-baseline", "cpu-avx2", "cpu-avx512"]
BF16_BACK_ENDS = ["cpu-avx512_bf16", "cpu-amx"]  # for the operations with kernels for them
BACK_ENDS = [*CPU_BACK_ENDS, "cuda"]
GPU_BACK_ENDS = ["cuda", "cuda-sm80"]  # for the operations with a second GPU kernel to force


def on(*back_ends):
    """Run a test on these back ends only. Plain "cpu" is the ISA that the library picks."""
    return pytest.mark.parametrize("device", back_ends, indirect=True)


on_each_device = on("cpu", "cuda")
memchecked = on(*CPU_BACK_ENDS, pytest.param("cuda", marks=pytest.mark.memcheck))

FLOATS = ["bfloat16", "float16", "float32"]
INDICES = ["int32", "int64"]
ONE_OF_EACH_SIZE = ["uint8", "bfloat16", "float32", "int64"]
COPYABLE = [*FLOATS, *INDICES, "float64", "float8_e4m3fn", "int8", "uint8", "int16"]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def normal(shape, dtype):
    return np.random.standard_normal(shape).astype(numpy_dtype(dtype))


def random_bits(shape, dtype):
    """Any bit pattern, NaN payloads included, for operations that must only copy."""
    dtype = numpy_dtype(dtype)
    raw = np.random.randint(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def offsets(lengths, dtype="int32"):
    return np.cumsum([0, *lengths]).astype(dtype)


def to_torch(array, device="cpu"):
    """A contiguous tensor with the same bits, in memory of its own."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def to_numpy(value):
    """A copy of a tensor or an array, with the same bits."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    bits = value.detach().view(getattr(torch, f"int{8 * value.itemsize}")).cpu().numpy()
    return bits.copy().view(numpy_dtype(str(value.dtype).removeprefix("torch.")))


def assert_same_bits(actual, expected):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def assert_same_values(actual, expected):
    actual, expected = to_numpy(actual).astype(np.float64), to_numpy(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_rounded_once(actual, exact, magnitude):
    """`actual` is `exact`, computed in fp32 from terms that add up to `magnitude`, then rounded."""
    actual = to_numpy(actual)
    assert actual.shape == exact.shape
    info = ml_dtypes.finfo(actual.dtype)
    actual = actual.astype(np.float64)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    rounding = float(info.eps) / 2 * np.abs(exact) + float(info.smallest_subnormal)
    allowed = (rounding + 2.0**-21 * magnitude)[finite]
    np.testing.assert_array_less(np.abs(actual[finite] - exact[finite]), allowed)


def raises(kind, operation, *mentions):
    """Expect an error that starts with the operation and mentions each name or number."""
    words = "".join(rf"(?=.*(?<![a-zA-Z\d]){re.escape(str(word))}(?![a-z\d]))" for word in mentions)
    return pytest.raises(kind, match=rf"(?s)^{re.escape(operation)}: {words}")


# Ways to lay a tensor out. The aligned ones allow 16-byte accesses if the last dimension does.
ALIGNED = ["contiguous", "padded", "permuted"]
WRITABLE = [*ALIGNED, "misaligned", "odd_pitch", "stepped", "transposed"]
READABLE = [*WRITABLE, "broadcast"]


def arrangements(**choices):
    """A strategy: how each named argument is laid out. One odd tensor usually decides the path,
    so independent draws would seldom reach the vector kernels."""
    aligned = {name: st.sampled_from(ALIGNED) for name in choices}
    free = {name: st.sampled_from(allowed) for name, allowed in choices.items()}
    one_odd = st.sampled_from(list(choices)).flatmap(
        lambda name: st.fixed_dictionaries({**aligned, name: free[name]})
    )
    return st.fixed_dictionaries(aligned) | one_odd | st.fixed_dictionaries(free)


def strides_for(shape, itemsize, arrangement):
    order = list(range(len(shape)))  # from the outermost dimension in memory to the innermost
    if arrangement == "permuted":
        order[:-1] = order[-2::-1]
    elif arrangement == "transposed":
        order.reverse()
    gap = {"padded": 16 // itemsize, "odd_pitch": 1}.get(arrangement, 0)
    strides, stride = [0] * len(shape), 2 if arrangement == "stepped" else 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(shape[dim], 1) + gap
    if arrangement == "broadcast":
        strides[0] = 0
    return strides


class Arena:
    """Makes each tensor a view of a larger buffer, and checks that only outputs changed.

    With `guard_bytes=0` a buffer ends with its tensor, so a memory checker sees any overrun.
    """

    def __init__(self, device, guard_bytes=256, **arrangement_by_name):
        self._device = device
        self._guard_bytes = guard_bytes
        self._arrangements = arrangement_by_name
        self._buffers = []

    def input(self, name, array):
        """A tensor that must not change. A broadcast one repeats `array[0]`."""
        return self._add(name, array, writable=False)

    def in_place(self, name, array):
        return self._add(name, array, writable=True)

    def output(self, name, shape, dtype):
        return self._add(name, random_bits(shape, dtype), writable=True)

    def assert_only_outputs_changed(self):
        for name, buffer, before, elements in self._buffers:
            changed = buffer.cpu().numpy() != before
            changed[elements] = False
            assert not changed.any(), f"stray writes to {name}'s buffer: {np.flatnonzero(changed)}"

    def _add(self, name, array, writable):
        arrangement = self._arrangements.get(name, "contiguous")
        strides = strides_for(array.shape, array.itemsize, arrangement)
        guard = self._guard_bytes // array.itemsize
        start = guard + (arrangement == "misaligned")
        steps = [
            np.arange(size) * stride for size, stride in zip(array.shape, strides, strict=True)
        ]
        elements = start + sum(np.ix_(*steps))
        size = int(elements.max(initial=start)) + 1 + guard

        # Around inputs, all ones: a stray read gives NaN or -1. Around outputs, noise.
        integers = f"int{8 * array.itemsize}"
        before = random_bits((size,), integers) if writable else np.full(size, -1, integers)
        before[elements] = (array[:1] if arrangement == "broadcast" else array).view(integers)
        buffer = to_torch(before, self._device)
        self._buffers.append((name, buffer, before, elements if writable else []))
        return buffer.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides, start)


def tight_arena(device, arrangement, *names):
    return Arena(device, guard_bytes=0, **dict.fromkeys(names, arrangement))
