"""Every operation refuses a wrong type, shape, device or overlap before it writes anything."""

import itertools
import math

import numpy as np
import pytest
import torch
from example_helpers import (
    assert_results,
    assert_unchanged,
    each_example,
    run_with_outputs,
    tensors,
    with_outputs,
)
from helpers import assert_same_bits, on, on_each_device, raises, to_numpy, to_torch

from skiptile import rope, video


def assert_refused(example, arrays, device, changed, kind, *mentions):
    """The call fails with the arguments in `changed`, and no argument is written."""
    arguments = {**tensors(arrays, device), **changed}
    before = {name: to_numpy(value) for name, value in arguments.items() if name not in changed}
    with raises(kind, example.operation, *mentions):
        run_with_outputs(example, arguments)
    assert_unchanged(arguments, before)


@on_each_device
@each_example()
def test_something_that_is_no_array(device, example):
    arrays, _ = with_outputs(example, example.arrays())
    for name in arrays:
        assert_refused(example, arrays, device, {name: "text"}, TypeError, name)


@on_each_device
@each_example()
def test_a_wrong_dtype(device, example):
    arrays, _ = with_outputs(example, example.arrays())
    for name, array in arrays.items():
        wrong = np.zeros(array.shape, np.float32 if array.dtype.kind == "i" else np.complex128)
        changed = {name: torch.from_numpy(wrong).to(device)}
        assert_refused(example, arrays, device, changed, TypeError, name)


@on_each_device
@each_example(lambda example: example.takes_out)
def test_an_output_of_another_dtype_or_width(device, example):
    arrays, written = with_outputs(example, example.arrays())
    for name in written:
        shape = arrays[name].shape
        other = "bfloat16" if arrays[name].dtype == np.float16 else "float16"
        half = torch.zeros(shape, dtype=getattr(torch, other), device=device)
        assert_refused(example, arrays, device, {name: half}, TypeError, name, other)
        for width in (shape[-1] - 1, shape[-1] + 1):
            resized = to_torch(np.zeros((*shape[:-1], width), arrays[name].dtype), device)
            assert_refused(example, arrays, device, {name: resized}, ValueError, name, width)


@on_each_device
@each_example()
@pytest.mark.parametrize("rank", [0, 5, 7])
def test_a_wrong_rank(device, example, rank):
    arrays, _ = with_outputs(example, example.arrays())
    for name, array in arrays.items():
        if (name, rank) == ("mask", 0):
            continue  # it broadcasts
        changed = {name: to_torch(np.zeros((1,) * rank, array.dtype), device)}
        assert_refused(example, arrays, device, changed, ValueError, name)


# No other argument fixes the first dimension of these.
FREE_LENGTHS = {
    "apply": {"cos_sin"},
    "norm_apply": {"cos_sin"},
    "apply_axes_tensor": {"positions"},
    "gather_decode": {"cache"},
    "attend": {"blocks"},  # one list may serve every kv head
    "compress_keys": {"k", "cu_seqlens_k"},
    "compat_mrope": {"cos_sin_cache"},
}


@on_each_device
@each_example(lambda example: not example.name.startswith(("gather_prefill", "compat_transform")))
def test_an_argument_shorter_than_the_others(device, example):
    arrays, _ = with_outputs(example, example.arrays())
    for name in sorted(arrays.keys() - FREE_LENGTHS.get(example.name, set())):
        changed = {name: to_torch(arrays[name][:-1], device)}
        assert_refused(example, arrays, device, changed, ValueError)


@on("cuda")
@each_example()
def test_an_argument_on_another_device(device, example):
    arrays, _ = with_outputs(example, example.arrays())
    for name, array in arrays.items():
        assert_refused(example, arrays, device, {name: to_torch(array)}, ValueError, "cpu")


def view_of(buffer, array, strides=None, byte_offset=0):
    """A tensor like `array` inside a buffer of bytes."""
    like = to_torch(array)
    typed = buffer.view(like.dtype)
    return typed.as_strided(like.shape, strides or like.stride(), byte_offset // array.itemsize)


@on_each_device
@each_example()
def test_an_output_that_shares_elements_with_another_argument(device, example):
    arrays, written = with_outputs(example, example.arrays())
    for output, other in itertools.product(written, arrays):
        if output == other:
            continue
        # From the same start, then with nothing in common but one's last element.
        for byte_offset in (0, arrays[other].nbytes - 4):
            size = arrays[output].nbytes + arrays[other].nbytes
            buffer = torch.zeros(size, dtype=torch.uint8, device=device)
            changed = {
                other: view_of(buffer, arrays[other]).copy_(to_torch(arrays[other])),
                output: view_of(buffer, arrays[output], byte_offset=byte_offset),
            }
            before = to_numpy(buffer)
            assert_refused(example, arrays, device, changed, ValueError, output, other)
            assert_same_bits(buffer, before)


@on_each_device
@each_example()
def test_an_output_that_overlaps_itself(device, example):
    arrays, written = with_outputs(example, example.arrays())
    for name in written:
        dense = to_torch(arrays[name], device)
        for row_stride in (0, dense.shape[-1] - 1):
            strides = (*dense.stride()[:-2], row_stride, 1)
            changed = {name: dense.as_strided(dense.shape, strides)}
            assert_refused(example, arrays, device, changed, ValueError, name)


@each_example()
def test_disjoint_columns_of_one_buffer_are_accepted(device, example):
    inputs = example.arrays()
    arrays, _ = with_outputs(example, inputs)
    starts = np.cumsum([0, *(array.shape[-1] for array in arrays.values())]).tolist()
    pitch = starts[-1]
    rows = max(math.prod(array.shape[:-1]) for array in arrays.values())
    buffer = torch.zeros(4 * rows * pitch, dtype=torch.uint8, device=device)
    arguments = {}
    for (name, array), start in zip(arrays.items(), starts, strict=False):
        row_pitch = 4 * pitch // array.itemsize
        row_strides = [row_pitch * stride for stride in torch.empty(array.shape[:-1]).stride()]
        view = view_of(buffer, array, (*row_strides, 1), byte_offset=4 * start)
        arguments[name] = view.copy_(to_torch(array))
    assert_results(run_with_outputs(example, arguments), example.expected(inputs))


@on_each_device
def test_interleaved_slices_overlap_only_if_they_share_an_element(device):
    packed = torch.ones(5, 6, 8, device=device)
    cos_sin = torch.ones(5, 4, device=device)
    rope.apply_(packed[:, ::2], packed[:, 1::2], cos_sin, None)
    rope.apply_(packed[..., ::2], packed[..., 1::2], cos_sin, None)
    rope.apply_(packed[:, 0:4:3], packed[:, 2:5:2], cos_sin, None)
    for q, k in ((packed[:, :4], packed[:, 3:]), (packed[:, 1::3], packed[:, ::2])):
        with raises(ValueError, "rope.apply_", "q", "k"):
            rope.apply_(q, k, cos_sin, None)


def test_overlap_is_seen_through_negative_strides():
    buffer, kinds = np.zeros((1, 12, 1, 4), np.float32), np.ones((1, 1), np.int32)
    video.place(buffer[:, :6], video.Layout(2, 3), kinds, out=buffer[:, 11:5:-1])
    with raises(ValueError, "video.place", "out", "x"):
        video.place(buffer[:, :6], video.Layout(2, 3), kinds, out=buffer[:, 10:4:-1])


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("huge", [2**63, 2**64 + 1])
def test_an_integer_past_64_bits_is_named_and_never_wraps(make, huge):
    x = make((1, 8, 1, 8), dtype=np.float32 if make is np.zeros else torch.float32)
    with raises(ValueError, "video.attention", "half_width", "64 bits"):
        video.attention(x, x, x, video.Layout(2, 4), half_width=huge)
    with raises(ValueError, "rope.apply_", "axes", "64 bits"):
        rope.apply_(x[0], None, x[0, :, 0] + 0, np.zeros((1, 8), np.int32), axes=[0, 0, 0, huge])
