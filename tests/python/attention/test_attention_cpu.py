"""The CPU's kernels for bf16 instructions and for tiles of a few rows."""

import numpy as np
import pytest
import torch
from attention_problems import FORMS, Problem, check, on_device, random_problem
from helpers import BF16_BACK_ENDS, CPU_BACK_ENDS, on, to_numpy


def bf16_problem(queries, keys, **options):
    return Problem("dense", queries, (keys,), dtype="bfloat16", **options)


@on(*BF16_BACK_ENDS)
@pytest.mark.parametrize("form", FORMS)
def test_bf16_products_serve_every_option(device, form):
    for _ in range(12):
        check(random_problem(form, ["bfloat16"]), device)


@on(*BF16_BACK_ENDS)
@pytest.mark.parametrize("keys", [1, 31, 33, 255, 256, 257, 777])
@pytest.mark.parametrize(("head_dim", "v_dim"), [(8, 256), (72, 40), (256, 8)])
def test_bf16_products_pad_keys_and_channels(device, keys, head_dim, v_dim):
    check(bf16_problem(17, keys, head_dim=head_dim, v_dim=v_dim), device)


@on(*BF16_BACK_ENDS)
def test_bf16_products_are_used_for_bf16_alone(device, monkeypatch):
    """They round the weights, which the fp32 kernel does not."""
    for dtype in ("bfloat16", "float16"):
        problem = Problem("dense", 40, (100,), dtype=dtype)
        tensors = on_device(problem.arrays(), device)
        with monkeypatch.context() as patch:
            patch.setenv("SKIPTILE_CPU_ISA", "avx512")
            in_fp32 = problem.call(tensors)
        assert torch.equal(problem.call(tensors), in_fp32) == (dtype == "float16")


@on(*CPU_BACK_ENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 7), (3, 3), (2, 8), (17, 1)])
def test_few_rows(device, dtype, queries, group):
    shared = {"group": group, "dtype": dtype, "causal": True}
    check(Problem("paged", queries, (700, 65), head_dim=128, v_dim=80, **shared), device)
    edits = {"mask": "bhqk", "mask_dtype": "q", "softcap": 3.0, "window": (99, 0), "scale": -0.1}
    check(Problem("dense", queries, (130,), head_dim=72, **edits, **shared), device)


@on(*CPU_BACK_ENDS, *BF16_BACK_ENDS)
@pytest.mark.parametrize("queries", [4, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(device, queries, bad):
    problem = bf16_problem(queries, 300, causal=True)
    arrays = problem.arrays()
    exact = problem.exact(arrays)
    arrays["v"][0, -2, 0, 5] = bad
    out = problem.call(on_device(arrays, device))
    spoilt = np.zeros(out.shape, bool)
    spoilt[0, -2:, :, 5] = True
    np.testing.assert_array_equal(~np.isfinite(to_numpy(out.float())), spoilt)
    out[0, -2:, :, 5] = torch.from_numpy(exact.out[0, -2:, :, 5])
    problem.assert_solved(arrays, out, None, exact)


@on("cpu-avx2", *BF16_BACK_ENDS)
@pytest.mark.parametrize("queries", [1, 200])
def test_the_result_does_not_depend_on_the_number_of_threads(device, queries):
    problem = bf16_problem(queries, 1500, causal=True)
    tensors = on_device(problem.arrays(), device)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(problem.call(tensors))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
