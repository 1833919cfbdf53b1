"""What every operation accepts: tensors, NumPy arrays, `out=` and empty inputs."""

import subprocess
import sys
from pathlib import Path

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
from helpers import CPU_BACK_ENDS, FLOATS, numpy_dtype, on, on_each_device, raises

import skiptile
from skiptile import rope, sparse24

each_numpy_example = each_example(lambda example: not example.is_drop_in)


@each_example()
@pytest.mark.parametrize("size", [3, 0], ids=["small", "empty"])
def test_tensors_give_tensors(device, example, size):
    arrays = example.arrays(size, numpy_dtype("bfloat16"))
    arguments = tensors(arrays, device)
    results = example.run(arguments)
    assert all(type(result) is torch.Tensor for result in results)
    assert all(result.device.type == device for result in results)
    assert_results(results, example.expected(arrays))
    assert_unchanged(arguments, {name: arrays[name] for name in arrays.keys() - example.in_place})


@on_each_device
@each_example(lambda example: example.takes_out)
def test_out_is_filled_and_returned(device, example):
    arrays = example.arrays()
    everything, written = with_outputs(example, arrays)
    arguments = tensors(everything, device)
    results = run_with_outputs(example, arguments)
    assert all(result is arguments[name] for result, name in zip(results, written, strict=True))
    assert_results(results, example.expected(arrays))


@each_numpy_example
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [3, 0], ids=["small", "empty"])
def test_read_only_arrays_give_arrays(example, dtype, size):
    arrays = example.arrays(size, numpy_dtype(dtype))
    expected = example.expected(arrays)
    for name, array in arrays.items():
        array.flags.writeable = name in example.in_place
    results = example.run(arrays)
    assert all(type(result) is np.ndarray for result in results)
    assert_results(results, expected)


@on(*CPU_BACK_ENDS)
@each_numpy_example
@pytest.mark.parametrize("axis", [0, -1, None], ids=["first", "last", "all"])
def test_negative_strides(device, example, axis):
    arrays = example.arrays(dtype=np.float16)
    everything, _ = with_outputs(example, arrays)
    backwards = {name: np.flip(np.flip(a, axis).copy(), axis) for name, a in everything.items()}
    assert_results(run_with_outputs(example, backwards), example.expected(arrays))


@each_numpy_example
def test_read_only_outputs_are_refused(example):
    arrays, written = with_outputs(example, example.arrays())
    for name in written:
        arguments = {key: array.copy() for key, array in arrays.items()}
        arguments[name].flags.writeable = False
        with raises(ValueError, example.operation, name, "read-only"):
            run_with_outputs(example, arguments)
        assert_unchanged(arguments, arrays)


def test_arrays_and_tensors_mix():
    cache, lengths = np.arange(6.0).reshape(3, 2), np.array([3, 1])
    from_array = rope.gather_decode(cache, torch.from_numpy(lengths))
    from_tensor = rope.gather_decode(torch.from_numpy(cache), lengths)
    assert (type(from_array), type(from_tensor)) == (np.ndarray, torch.Tensor)
    assert from_array.tolist() == from_tensor.tolist() == [[4, 5], [0, 1]]


def test_arrays_that_cannot_be_read_in_place_are_refused():
    with raises(TypeError, "sparse24.prune", "weight"):
        sparse24.prune(np.ones((2, 4), np.dtype(np.float32).newbyteorder()))
    with raises(ValueError, "sparse24.prune", "weight"):
        sparse24.prune(np.ones((2, 4), [("value", np.float32), ("flag", np.int8)])["value"])


WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None  # makes importing it fail

import numpy as np
from example_calls import EXAMPLES, PACKED_EXAMPLE, assert_matches

np.random.seed(0)  # no fixture reaches this process
for example in (*EXAMPLES, PACKED_EXAMPLE):
    if not example.is_drop_in:
        arrays = example.arrays()
        expected = example.expected(arrays)
        for result, wanted in zip(example.run(arrays), expected, strict=True):
            assert_matches(result, wanted)
"""


def test_pytorch_is_optional():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=Path(__file__).parents[1], check=True)


@on(*CPU_BACK_ENDS)
def test_the_forced_isa_is_the_one_in_use(device, request):
    assert f"cpu-{skiptile._native.platform().cpu_isa}" == request.node.callspec.params["device"]


def test_an_unknown_isa_is_refused(monkeypatch):
    monkeypatch.setenv("SKIPTILE_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"SKIPTILE_CPU_ISA.*mmx"):
        sparse24.prune(np.ones((2, 4), np.float32))
