"""Each option of the attention operations alone, and all of them in random combinations."""

import itertools

import numpy as np
import pytest
import torch
from attention_helpers import dtypes_on, on_every_kernel, on_one_cpu_and_both_gpu_kernels
from attention_problems import (
    FORMS,
    PADDINGS,
    PAGED_FORMS,
    Problem,
    check,
    check_in_arena,
    on_device,
    random_problem,
)
from helpers import ALIGNED, READABLE, WRITABLE, Arena, assert_same_bits, to_torch

from skiptile import attention

each_form = pytest.mark.parametrize("form", FORMS)
each_mask_dtype = pytest.mark.parametrize("mask_dtype", ["bool", "float32", "q"])

# A broadcast k, v or index would put one sequence's NaN or garbage where another needs numbers.
ARRANGEMENTS = {
    **dict.fromkeys(["q", "block_mask", "sinks"], READABLE),
    **dict.fromkeys(["k", "v", "k_pages", "v_pages", "mask", "out"], WRITABLE),
    **dict.fromkeys(["key_lengths", "cu_seqlens_q", "cu_seqlens_k"], WRITABLE),
    **dict.fromkeys(["page_table", "lengths"], WRITABLE),
}


def random_arrangements():
    """One odd tensor decides the path, so most draws keep the large ones aligned."""
    chosen = {name: str(np.random.choice(allowed)) for name, allowed in ARRANGEMENTS.items()}
    odd_share = np.random.choice([0, 0, 0.3, 1])
    for name in ("q", "k", "v", "k_pages", "v_pages", "out"):
        if np.random.random() >= odd_share:
            chosen[name] = str(np.random.choice(ALIGNED))
    return chosen


@on_every_kernel
@pytest.mark.parametrize("seed", range(6))
@each_form
def test_any_combination_of_options_shapes_and_strides(device, form, seed, request):
    np.random.seed([seed, *request.node.name.encode()])  # each back end gets problems of its own
    for _ in range(6 if device == "cpu" else 12):
        problem, arranged = random_problem(form, dtypes_on(device)), random_arrangements()
        print(problem, arranged)
        check_in_arena(problem, Arena(device, **arranged), return_lse=np.random.random() < 0.8)


ALONE = {
    "nothing": {},
    "causal": {"causal": True},
    "lengths": {"keys": (70, 300)},
    "window": {"window": (70, 9)},
    "window_of_one_key": {"window": (0, 0)},
    "window_open_to_the_left": {"window": (None, 5)},
    "window_open_to_the_right": {"window": (5, -1)},
    "window_past_32_bits": {"window": (2**32 + 1, 2**63 - 1)},
    "softcap": {"softcap": 1.5},
    "softcap_far_above_the_logits": {"softcap": 50.0},
    "softcap_far_below_the_logits": {"softcap": 2.0, "scale": 30.0},
    **{f"{name}_sinks": {"sinks": name} for name in ("float32", "float16", "bfloat16")},
    "scale": {"scale": 0.4},
    "negative_scale": {"scale": -0.2},
    "zero_scale": {"scale": 0.0},
    "narrower_v": {"v_dim": 8},
    "wider_v": {"v_dim": 256},
    "int64": {"indices": "int64", "limits": (77, 500)},
}


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("option", ALONE)
@each_form
def test_one_option_alone(device, form, option):
    settings = {"queries": (75, 31), "keys": (300, 300), "causal": False, **ALONE[option]}
    check(Problem(form, **settings), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("group", [1, 3, 4, 7, 16, 67, 200])
@each_form
def test_a_group_that_does_not_divide_a_tile(device, form, group):
    """Sinks and masks belong to query heads, and the diagonal to tokens, not to a tile's rows."""
    own = {"mask": "1hqk"} if form == "dense" else {}
    for queries in (1, 2 + 300 // group):
        shape = {"queries": (queries, 1), "keys": (150, 9), "kv_heads": 2, "group": group}
        check(Problem(form, **shape, causal=True, sinks="float32", **own), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 48, 256])
@pytest.mark.parametrize("form", PAGED_FORMS)
def test_each_page_size(device, form, page_size):
    keys = 530, page_size, 0, page_size + 1, 2 * page_size - 1
    for most_queries, window in ((1, None), (70, None), (3, (100, 0))):
        queries = most_queries, 1, 0, 1, most_queries
        check(Problem(form, queries, keys, kv_heads=2, page_size=page_size, window=window), device)


@on_one_cpu_and_both_gpu_kernels
def test_sequences_that_share_their_first_pages(device):
    problem = Problem("paged", 2, (200, 170, 128))
    arrays = problem.arrays()
    arrays["page_table"][1:, :8] = arrays["page_table"][0, :8]
    check(problem, device, arrays)


@on_one_cpu_and_both_gpu_kernels
def test_a_cache_that_keeps_heads_before_slots_and_k_beside_v(device):
    problem = Problem("paged", 2, (300, 47), kv_heads=3, head_dim=128)
    arrays = problem.arrays()
    cache = np.stack([arrays["k_pages"], arrays["v_pages"]], axis=1).swapaxes(2, 3)
    k_pages, v_pages = to_torch(cache, device).transpose(2, 3).unbind(1)
    tensors = {**on_device(arrays, device), "k_pages": k_pages, "v_pages": v_pages}
    problem.assert_solved(arrays, *problem.call(tensors, return_lse=True), problem.exact(arrays))


FULL_RANK_SHAPES = ["".join(each) for each in itertools.product("b1", "h1", "q1", "k1")]


@on_one_cpu_and_both_gpu_kernels
@each_mask_dtype
@pytest.mark.parametrize("shape", [*FULL_RANK_SHAPES, "hqk", "h1k", "qk", "q1", "k", "1", ""])
def test_a_mask_of_each_shape_and_its_expanded_view(device, shape, mask_dtype):
    problem = Problem("dense", 37, (141,) * 3, kv_heads=2, mask=shape, mask_dtype=mask_dtype)
    arrays = problem.arrays()
    for name in ("k", "v"):  # only a mask that is [batch, 1, 1, keys] promises to keep NaN out
        arrays[name] = np.nan_to_num(arrays[name])
    tensors, exact = on_device(arrays, device), problem.exact(arrays)
    for mask in (tensors["mask"], tensors["mask"].expand(3, problem.heads, 37, 141)):
        out, lse = problem.call({**tensors, "mask": mask}, return_lse=True)
        problem.assert_solved(arrays, out, lse, exact)


@on_one_cpu_and_both_gpu_kernels
@each_mask_dtype
@pytest.mark.parametrize("arrangement", WRITABLE)
def test_a_mask_with_any_strides(device, arrangement, mask_dtype):
    for mask in ("bhqk", "holes"):
        problem = Problem("dense", 70, (144, 144), mask=mask, mask_dtype=mask_dtype)
        check_in_arena(problem, Arena(device, mask=arrangement))


@on_one_cpu_and_both_gpu_kernels
@each_mask_dtype
@pytest.mark.parametrize("padding", [*PADDINGS, "111k"])
def test_padding_hides_its_nan_beside_any_other_option(device, padding, mask_dtype):
    common = {"mask": padding, "mask_dtype": mask_dtype}
    for problem in (
        Problem("dense", 100, (700,) * 3, **common),
        Problem("dense", 1, (1500, 1500, 90), head_dim=128, sinks="float32", **common),
        Problem("dense", 300, (300, 300), causal=True, window=(140, 0), softcap=5.0, **common),
    ):
        check(problem, device)


@on_one_cpu_and_both_gpu_kernels
@each_form
def test_the_lse_and_out_arguments_change_no_bit(device, form):
    problem = Problem(form, (40, 3), (200, 90), v_dim=32, sinks="float32")
    arrays = problem.arrays()
    with_both, _ = check(problem, device, arrays)
    plain = problem.call(on_device(arrays, device))
    assert type(plain) is torch.Tensor
    assert_same_bits(plain, with_both)


@each_form
def test_arrays_give_arrays(form):
    own = {"mask": "bhqk", "mask_dtype": "q"} if form == "dense" else {}
    problem = Problem(form, (5, 2), (19, 7), dtype="bfloat16", sinks="bfloat16", **own)
    arrays = problem.arrays()
    results = problem.call(arrays, return_lse=True)
    for result, wanted in zip(results, check(problem, "cpu", arrays), strict=True):
        assert type(result) is np.ndarray
        assert_same_bits(result, wanted)


@pytest.mark.compile
@each_form
def test_every_option_survives_compilation(form):
    own = {"mask": "qk"} if form == "dense" else {}
    options = {"window": (9, None), "softcap": 2.0, "sinks": "float16", "scale": 0.2, "v_dim": 24}
    problem = Problem(form, (5, 2), (19, 7), **options, **own)
    operation, arrays = getattr(attention, problem.operation), problem.arrays()
    torch.compiler.reset()
    compiled = torch.compile(operation, fullgraph=True, backend="aot_eager")
    results = compiled(**on_device(arrays, "cpu"), **problem.options, return_lse=True)
    problem.assert_solved(arrays, *results, problem.exact(arrays))
