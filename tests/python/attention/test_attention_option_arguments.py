"""Bad options, offsets and pages are refused by name, before anything is written."""

import numpy as np
import pytest
import torch
from attention_problems import FORMS, PACKED_FORMS, PAGED_FORMS, Problem, on_device, out_shape
from helpers import on, on_each_device, raises

DENSE, VARLEN, PACKED_PAGED = ["dense"], ["varlen"], ["packed_paged"]


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def as_type(dtype):
    return lambda tensor: tensor.to(dtype)


def first_dropped(dim):
    return lambda tensor: tensor.narrow(dim, 1, tensor.shape[dim] - 1)


def with_head_size(size):
    return lambda tensor: tensor.new_ones(*tensor.shape[:-1], size)


# The forms, the argument, its value or a change to the good one, the error and other mentions.
# The good call has 3 sequences, 5 queries, 20 keys, 4 heads, 2 kv heads and a head size of 16.
CASES = {
    "window_of_one_number": (FORMS, "window", 5, TypeError),
    "window_of_three_sides": (FORMS, "window", (1, 2, 3), (TypeError, ValueError)),
    "window_of_a_fraction": (FORMS, "window", (1.5, 0), TypeError),
    "window_left_below_minus_1": (FORMS, "window", (-2, 0), ValueError, -2),
    "window_right_below_minus_1": (FORMS, "window", (None, -7), ValueError, -7),
    "window_past_64_bits": (FORMS, "window", (2**64 + 1, 0), ValueError),
    "softcap_zero": (FORMS, "softcap", 0.0, ValueError),
    "softcap_negative": (FORMS, "softcap", -30.0, ValueError),
    "softcap_nan": (FORMS, "softcap", np.nan, ValueError),
    "softcap_infinite": (FORMS, "softcap", np.inf, ValueError),
    "softcap_of_text": (FORMS, "softcap", "30", TypeError),
    "scale_nan": (FORMS, "scale", np.nan, ValueError),
    "causal_of_text": (FORMS, "causal", "yes", TypeError),
    "sinks_by_kv_head": (FORMS, "sinks", ones(2), ValueError, 2, 4),
    "sinks_by_sequence": (FORMS, "sinks", ones(3, 4), ValueError),
    "sinks_of_integers": (FORMS, "sinks", ones(4, dtype=torch.int32), TypeError, "int32"),
    "sinks_in_a_list": (FORMS, "sinks", [0.0] * 4, TypeError),
    "out_as_wide_as_q": (FORMS, "out", with_head_size(16), ValueError, 16, 24),
    "mask_of_integers": (DENSE, "mask", ones(5, 20, dtype=torch.int64), TypeError, "int64"),
    "mask_of_the_other_half": (DENSE, "mask", ones(5, 20).bfloat16(), TypeError, "bfloat16"),
    "mask_of_rank_5": (DENSE, "mask", ones(1, 3, 4, 5, 20), ValueError),
    "mask_by_kv_head": (DENSE, "mask", ones(3, 2, 5, 20), ValueError),
    "mask_of_too_few_keys": (DENSE, "mask", ones(3, 1, 1, 19), ValueError, 19),
    "mask_of_batch_by_keys": (DENSE, "mask", ones(3, 20), ValueError),
    "mask_of_another_batch": (DENSE, "mask", ones(2, 1, 1, 20), ValueError),
    "too_few_key_lengths": (["block_sparse"], "key_lengths", first_dropped(0), ValueError),
    "v_head_size_12": (["dense", "block_sparse", "varlen"], "v", with_head_size(12), ValueError),
    "v_head_size_264": (["dense", "block_sparse", "varlen"], "v", with_head_size(264), ValueError),
    "k_of_another_head_size": (VARLEN, "k", with_head_size(24), ValueError, 24),
    "v_with_fewer_tokens": (VARLEN, "v", first_dropped(0), ValueError),
    "batched_q_with_offsets": (PACKED_FORMS, "q", lambda q: q[None], ValueError),
    "packed_q_without_offsets": (["paged"], "q", lambda q: q[0], ValueError),
    "fewer_key_offsets": (VARLEN, "cu_seqlens_k", first_dropped(0), ValueError),
    "no_query_offsets_at_all": (PACKED_FORMS, "cu_seqlens_q", lambda x: x[:0], ValueError),
    "floating_offsets": (PACKED_FORMS, "cu_seqlens_q", as_type(torch.float32), TypeError),
    "negative_query_bound": (PACKED_FORMS, "max_seqlen_q", -1, ValueError, -1),
    "negative_key_bound": (VARLEN, "max_seqlen_k", -1, ValueError, -1),
    "fractional_bound": (VARLEN, "max_seqlen_k", 20.5, TypeError),
    "offsets_without_their_bound": (PACKED_PAGED, "max_seqlen_q", None, (TypeError, ValueError)),
    "k_pages_of_another_dtype": (PAGED_FORMS, "k_pages", as_type(torch.bfloat16), TypeError),
    "k_pages_of_another_head_size": (PAGED_FORMS, "k_pages", with_head_size(24), ValueError, 24),
    "fewer_v_pages": (PAGED_FORMS, "v_pages", first_dropped(0), ValueError),
    "smaller_v_pages": (PAGED_FORMS, "v_pages", first_dropped(1), ValueError),
    "v_pages_with_other_heads": (PAGED_FORMS, "v_pages", first_dropped(2), ValueError),
    "table_of_int16": (PAGED_FORMS, "page_table", as_type(torch.int16), TypeError, "int16"),
    "flat_table": (PAGED_FORMS, "page_table", torch.flatten, ValueError),
    "table_of_fewer_sequences": (["paged"], "page_table", first_dropped(0), ValueError),
    "fewer_lengths": (PAGED_FORMS, "lengths", first_dropped(0), ValueError),
}


def good_call(form, device, dtype="float16"):
    shape = {"kv_heads": 2, "group": 2, "head_dim": 16, "v_dim": 24}
    problem = Problem(form, 5, (20, 9, 20), **shape, dtype=dtype)
    arrays = problem.arrays()
    tensors = on_device(arrays, device)
    return problem, {**tensors, "out": tensors["q"].new_ones(out_shape(arrays))}


def assert_refused(problem, arguments, kind, *mentions):
    with raises(kind, f"attention.{problem.operation}", *mentions):
        problem.call({}, **arguments)
    assert (arguments["out"] == 1).all()


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_refused_before_any_write(device, case):
    forms, name, value, kind, *mentions = CASES[case]
    for form in forms:
        problem, arguments = good_call(form, device)
        bad = value(arguments[name]) if callable(value) else value
        arguments[name] = bad.to(device) if isinstance(bad, torch.Tensor) else bad
        assert_refused(problem, arguments, kind, name, *mentions)


@on_each_device
def test_pages_that_hold_no_token(device):
    problem, arguments = good_call("paged", device)
    arguments |= {name: arguments[name][:, :0] for name in ("k_pages", "v_pages")}
    assert_refused(problem, arguments, ValueError, "k_pages")


@on_each_device
@pytest.mark.parametrize("name", ["mask", "sinks"])
def test_an_option_inside_the_output(device, name):
    problem, arguments = good_call("dense", device)
    arguments[name] = arguments["out"][0, 0, 0, : 20 if name == "mask" else 4]
    assert_refused(problem, arguments, ValueError, name, "out")


@on("cuda")
@pytest.mark.parametrize("name", ["mask", "sinks"])
def test_an_option_on_another_device(device, name):
    problem, arguments = good_call("dense", device)
    arguments[name] = ones(20 if name == "mask" else 4)
    assert_refused(problem, arguments, ValueError, name, "cpu")


@on("cuda")
@pytest.mark.parametrize("form", ["varlen", *PAGED_FORMS])
def test_a_gpu_refuses_fp32(device, form):
    assert_refused(*good_call(form, device, "float32"), TypeError, "float32")
