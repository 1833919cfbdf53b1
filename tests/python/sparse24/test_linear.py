"""sparse24.linear on every back end."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    BF16_BACK_ENDS,
    CPU_BACK_ENDS,
    GPU_BACK_ENDS,
    READABLE,
    WRITABLE,
    Arena,
    assert_same_bits,
    assert_same_values,
    numpy_dtype,
    to_numpy,
)
from linear_helpers import (
    FP8,
    RESULT_DTYPES,
    TOKEN_COUNTS,
    assert_accurate,
    assert_exact,
    assert_exact_for_each,
    each_kernel,
    integer_problem,
    name_of,
    normal_problem,
    with_dtypes,
)

from skiptile import reference, sparse24

each_fp8_kernel = with_dtypes(*CPU_BACK_ENDS, "cuda", only=[FP8])


def test_the_reference_on_a_worked_example():
    weight, x = [[1, 0, 2, 0], [0, -1, 0, 3]], [[1, 2, 3, 4], [0, 1, 0, 0]]
    result = reference.sparse24.linear(x, weight, [10, 20], scale=[2, 3], x_scale=[1, 5])
    assert result.tolist() == [[24, 50], [10, 5]]


@with_dtypes("cpu")
def test_numpy_arrays_match_the_reference(device, dtype):
    problem = integer_problem(device, dtype, (2, 3), 21, 44)
    arrays = problem.changed(lambda _, tensor: to_numpy(tensor))
    exact = reference.sparse24.linear(**vars(arrays))
    assert_same_values(problem.exact(), exact)  # which the other tests rely on

    arrays.x.flags.writeable = False
    backwards = arrays.changed(lambda _, array: np.flip(np.flip(array).copy()))
    for each in (arrays, backwards):
        packed = sparse24.pack(each.weight, scale=each.scale)
        result = each.run(packed)
        assert type(result) is np.ndarray
        assert_same_bits(result, exact.astype(numpy_dtype(name_of(problem.result_dtype))))
        assert_same_bits(each.run(packed, out_dtype=np.float32), exact.astype(np.float32))


@each_kernel
def test_exact_on_small_integers(device, dtype):
    shapes = [(1, 4), (3, 8), (16, 32), (17, 36), (64, 64), (65, 124), (130, 128), (47, 1028)]
    for rows, columns in shapes:
        problem = integer_problem(device, dtype, 33, rows, columns)
        assert_exact_for_each([1, 2, 3, 4, 7, 8, 15, 33], problem, problem.exact())


@with_dtypes(*CPU_BACK_ENDS, *BF16_BACK_ENDS)
def test_more_tokens_than_one_panel_holds(device, dtype):
    for token_counts, columns in [([55], 4100), (TOKEN_COUNTS, 260)]:
        problem = integer_problem(device, dtype, max(token_counts), 40, columns)
        assert_exact_for_each(token_counts, problem, problem.exact())


@each_kernel
def test_empty_dimensions(device, dtype):
    for tokens, rows, columns in [(0, 5, 8), ((2, 0), 5, 8), (3, 0, 8), (3, 5, 0), (300, 72, 0)]:
        problem = integer_problem(device, dtype, tokens, rows, columns)
        assert_exact(problem.run(), problem.exact())


@each_kernel
def test_leading_dimensions(device, dtype):
    for tokens in [(), (1, 1), (2, 3), (2, 1, 3, 2, 2)]:
        problem = integer_problem(device, dtype, tokens, 24, 48)
        result = problem.run()
        assert (result.dtype, result.device.type) == (problem.result_dtype, device)
        assert_exact(result, problem.exact())


@each_kernel
def test_every_dtype_of_bias_and_result(device, dtype):
    for tokens, rows in [(5, 67), (300, 136)]:
        problem = integer_problem(device, dtype, tokens, rows, 160)
        packed = problem.pack()
        for bias_dtype, out_dtype in itertools.product([None, *RESULT_DTYPES], RESULT_DTYPES):
            biased = replace(problem, bias=bias_dtype and problem.bias.to(bias_dtype))
            result = biased.run(packed, out_dtype=out_dtype)
            assert result.dtype == out_dtype
            assert_exact(result, biased.exact())


@each_kernel
def test_an_fp32_bias_is_not_rounded(device, dtype):
    problem = integer_problem(device, dtype, 1, 64, 64)
    problem = replace(problem, x=(64 * problem.x.float()).to(dtype), bias=None)
    # The bias cancels a large sum, but for a quarter that 16 bits would lose.
    problem = replace(problem, bias=(0.25 - problem.exact()[0]).float())
    assert problem.run().tolist() == [[0.25] * 64]


@each_fp8_kernel
def test_either_scale_may_be_absent(device, dtype):
    problem = integer_problem(device, dtype, 20, 72, 256)
    for absent in (["scale"], ["x_scale"], ["scale", "x_scale"]):
        partial = replace(problem, **dict.fromkeys(absent))
        assert_exact(partial.run(), partial.exact())


@each_fp8_kernel
def test_every_finite_fp8_value_as_weight_and_as_x(device, dtype):
    bits = torch.arange(256, dtype=torch.uint8, device=device)
    matrix = torch.zeros(254, 16, dtype=torch.uint8, device=device)
    matrix[:, 1] = bits[bits % 128 != 127]
    problem = integer_problem(device, dtype, 254, 254, 16)
    problem = replace(problem, x=matrix.view(dtype), weight=matrix.view(dtype), bias=None)
    assert_exact(problem.run(out_dtype=torch.float32), problem.exact())


@each_kernel
def test_any_strides_and_alignment(device, dtype):
    layouts = [
        *({"x": layout, "x_scale": layout} for layout in READABLE),
        *({"out": layout} for layout in WRITABLE[1:]),
        *({"bias": layout, "scale": layout} for layout in ("misaligned", "stepped", "broadcast")),
        dict.fromkeys(("x", "x_scale", "out"), "permuted"),
    ]
    for tokens, rows, columns in [((5,), 72, 144), ((2, 3), 21, 36), ((2, 70), 136, 80)]:
        dense = integer_problem("cpu", dtype, tokens, rows, columns)
        for layout in layouts:
            arena = Arena(device, **layout)
            problem = dense.changed(lambda name, x, arena=arena: arena.input(name, to_numpy(x)))
            out = arena.output("out", (*tokens, rows), name_of(problem.result_dtype))
            assert problem.run(out=out) is out
            assert_exact(out, problem.exact())
            arena.assert_only_outputs_changed()


@each_kernel
def test_rows_of_x_may_overlap(device, dtype):
    problem = integer_problem(device, dtype, 20, 24, 128)
    problem = replace(problem, x=problem.x.as_strided((20, 128), (16, 1)))
    assert_exact(problem.run(), problem.exact())


@with_dtypes("cpu", *GPU_BACK_ENDS, only=[torch.bfloat16])
def test_offsets_past_31_bits(device, dtype):
    problem = integer_problem(device, dtype, 3, 64, 64)
    try:
        memory = torch.empty(2**31 + 2**20, dtype=dtype, device=device)
    except RuntimeError:
        pytest.skip("cannot map 4 GiB")
    for pitch in (2**30 + 64, 2**30 + 65):
        x, out = (memory.as_strided((3, 64), (pitch, 1), start) for start in (0, 64))
        replace(problem, x=x.copy_(problem.x)).run(out=out)
        assert_exact(out, problem.exact())


@each_kernel
def test_accuracy_on_random_data(device, dtype):
    for tokens, rows, columns in [(1, 200, 4096), (19, 70, 260), (9, 40, 14336)]:
        problem = normal_problem(device, dtype, tokens, rows, columns)
        assert_accurate(problem.run(), problem)
        assert_accurate(problem.run(out_dtype=torch.float32), problem)


@each_kernel
def test_nan_and_inf_stay_in_their_row_and_token(device, dtype):
    def poisoned(matrix, where, value):
        floats = matrix.to(torch.float32, copy=True)
        floats[where] = value
        return floats.to(dtype)

    poisons = [torch.nan] if dtype == FP8 else [torch.nan, torch.inf]
    # Each K ends inside a chunk, whose padding must not meet the next token or row.
    for (tokens, rows, columns), poison in itertools.product(
        [(5, 21, 36), (19, 72, 144), (300, 136, 1040)], poisons
    ):
        clean = integer_problem(device, dtype, tokens, rows, columns)
        for token, row in [(1, 1), (tokens - 1, rows - 1)]:
            weight = poisoned(clean.weight, row, 0)
            weight = poisoned(weight, (row, slice(0, None, 4)), poison)
            result = replace(clean, x=poisoned(clean.x, token, poison), weight=weight).run()
            spoiled = torch.zeros(tokens, rows, dtype=torch.bool, device=device)
            spoiled[token] = spoiled[:, row] = True
            assert torch.equal(~result.isfinite(), spoiled)
            assert_exact(result[~spoiled], clean.exact()[~spoiled])


@with_dtypes(*CPU_BACK_ENDS, *BF16_BACK_ENDS, only=[torch.bfloat16])
def test_nan_in_a_pruned_column_of_x_is_never_read(device, dtype):
    clean = integer_problem(device, dtype, 40, 300, 72)
    x, weight = clean.x.clone(), clean.weight.clone()
    x[33, 70], weight[:, 68:72] = torch.nan, torch.tensor([1, 2, 0, 0])
    assert_exact(replace(clean, x=x, weight=weight).run(), replace(clean, weight=weight).exact())


@with_dtypes(*CPU_BACK_ENDS, *BF16_BACK_ENDS, only=[torch.float32, torch.bfloat16])
def test_the_same_bits_on_any_number_of_threads(device, dtype):
    problem = normal_problem(device, dtype, 13, 600, 2048)
    first, threads = problem.run(), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(problem.run(), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.compile
@with_dtypes("cpu", "cuda", only=[torch.bfloat16, FP8])
def test_a_weight_packed_beforehand_compiles_to_one_graph(device, dtype):
    def layer(x, packed, bias, x_scale):
        return sparse24.linear(x, packed, bias, x_scale=x_scale, out_dtype=torch.float32)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for size, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        problem = integer_problem(device, dtype, 7 * size, 67 * size, 132 * size)
        with torch.compiler.set_stance(stance):
            result = compiled(problem.x, problem.pack(), problem.bias, problem.x_scale)
        assert_exact(result, problem.exact())
