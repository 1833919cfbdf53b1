"""sparse24.linear refuses a bad argument by name, before it writes anything."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import on, on_each_device, raises
from linear_helpers import FP8, assert_exact, integer_problem

from skiptile import sparse24

TOKENS, ROWS, COLUMNS = 3, 20, 48


def good_arguments(device, dtype=torch.float16):
    problem = integer_problem(device, dtype, TOKENS, ROWS, COLUMNS)
    return {
        "x": problem.x,
        "packed": problem.pack(),
        "bias": problem.bias,
        "x_scale": problem.x_scale,
        "out": torch.full((TOKENS, ROWS), 77, dtype=problem.result_dtype, device=device),
    }


def assert_refused(arguments, name, value, kind, *mentions):
    with raises(kind, "sparse24.linear", *mentions):
        sparse24.linear(**{**arguments, name: value})
    assert (arguments["out"] == 77).all()


def in_packed(**changes):
    return lambda packed: replace(packed, **{name: f(packed) for name, f in changes.items()})


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


BAD_ARGUMENTS = {
    "x is no array": ("x", lambda x: x.tolist(), TypeError, "x"),
    "x of another dtype": ("x", torch.Tensor.bfloat16, TypeError, "x", "bfloat16", "float16"),
    "x of another K": ("x", lambda x: x[:, :44], ValueError, "x", 44, COLUMNS),
    "x of rank 0": ("x", lambda x: x[0, 0], ValueError, "x"),
    "x of rank 7": ("x", lambda x: x[(None,) * 5], ValueError, "x"),
    "x needs a gradient": ("x", lambda x: x.clone().requires_grad_(), ValueError, "x", "gradient"),
    "a bare tensor": ("packed", lambda packed: packed.data, TypeError, "packed", "Packed"),
    "another N": ("packed", in_packed(shape=lambda _: (200, COLUMNS)), ValueError, "packed"),
    "a negative N": ("packed", in_packed(shape=lambda _: (-1, COLUMNS)), ValueError, "N"),
    "an odd K": ("packed", in_packed(shape=lambda _: (ROWS, 46)), ValueError, "multiple of 4"),
    "short data": ("packed", in_packed(data=lambda p: p.data[..., 1:]), ValueError, "packed"),
    "odd address": ("packed", in_packed(data=lambda p: misaligned(p.data)), ValueError, "aligned"),
    "a short bias": ("bias", lambda bias: bias[1:], ValueError, "bias", ROWS),
    "a bias of rank 2": ("bias", lambda bias: bias[None], ValueError, "bias"),
    "an integer bias": ("bias", torch.Tensor.int, TypeError, "bias", "int32"),
    "a number as bias": ("bias", lambda _: 1.0, TypeError, "bias"),
    "a narrow out": ("out", lambda out: out[:, 1:], ValueError, "out", ROWS),
    "a short out": ("out", lambda out: out[1:], ValueError, "out", TOKENS),
    "an integer out": ("out", torch.Tensor.int, TypeError, "out", "int32"),
    "out is no array": ("out", lambda _: "text", TypeError, "out"),
    "out repeats a row": ("out", lambda out: out[:1].expand_as(out), ValueError, "out"),
    "an integer out_dtype": ("out_dtype", lambda _: torch.int32, TypeError, "out_dtype", "int32"),
    "not out's dtype": ("out_dtype", lambda _: torch.float32, TypeError, "out", "out_dtype"),
}


@on_each_device
@pytest.mark.parametrize("case", BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS)
def test_a_bad_argument(device, case):
    name, spoil, *error = case
    arguments = good_arguments(device)
    assert_refused(arguments, name, spoil(arguments.get(name)), *error)


@on_each_device
def test_scales_are_for_fp8(device):
    arguments = good_arguments(device)
    scaled = replace(arguments["packed"], scale=torch.ones(ROWS, device=device))
    assert_refused(arguments, "packed", scaled, ValueError, "scale", "fp8")
    x_scale = torch.ones(TOKENS, device=device)
    assert_refused(arguments, "x_scale", x_scale, ValueError, "x_scale", "fp8")


@on_each_device
def test_bad_scales(device):
    arguments = good_arguments(device, FP8)
    packed, x_scale = arguments["packed"], arguments["x_scale"]
    for spoil, kind in [
        (lambda scale: scale[1:], ValueError),
        (lambda scale: scale[:, None], ValueError),
        (torch.Tensor.half, TypeError),
    ]:
        assert_refused(arguments, "x_scale", spoil(x_scale), kind, "x_scale")
        spoiled = replace(packed, scale=spoil(packed.scale))
        assert_refused(arguments, "packed", spoiled, kind, "scale")


@on_each_device
def test_out_shares_no_element_with_an_input(device):
    arguments = good_arguments(device)
    inside_data = arguments["packed"].data.view(-1)[: TOKENS * ROWS].view(TOKENS, ROWS)
    assert_refused(arguments, "out", inside_data, ValueError, "out", "packed")
    assert_refused(arguments, "out", arguments["x"][:, :ROWS], ValueError, "out", "x")
    assert_refused(arguments, "bias", arguments["out"][1], ValueError, "out", "bias")


@on_each_device
def test_x_and_out_may_be_columns_of_one_buffer(device):
    problem = integer_problem(device, torch.float16, TOKENS, 24, COLUMNS)
    x, out = problem.x.new_zeros(TOKENS, COLUMNS + 24).split([COLUMNS, 24], dim=1)
    replace(problem, x=x.copy_(problem.x)).run(out=out)
    assert_exact(out, problem.exact())


@on("cuda")
def test_an_argument_on_another_device(device):
    arguments, on_cpu = good_arguments(device), good_arguments("cpu")
    for name in ("x", "packed", "bias", "out"):
        assert_refused(arguments, name, on_cpu[name], ValueError, "cpu")


def test_a_read_only_out_is_refused():
    arguments, out = good_arguments("cpu"), np.zeros((TOKENS, ROWS), np.float16)
    out.flags.writeable = False
    assert_refused(arguments, "out", out, ValueError, "out", "read-only")


def test_only_out_gets_a_new_version():
    arguments = good_arguments("cpu")
    tensors = [arguments["x"], arguments["packed"].data, arguments["bias"], arguments["out"]]
    before = [tensor._version for tensor in tensors]
    sparse24.linear(**arguments)
    grew = [tensor._version > version for tensor, version in zip(tensors, before, strict=True)]
    assert grew == [False, False, False, True]
