"""The cases that attention kernels are known to get wrong."""

import ml_dtypes
import numpy as np
import pytest
import torch
from attention_helpers import HALVES, on_every_kernel, on_one_cpu_and_both_gpu_kernels
from attention_problems import FORMS, PACKED_FORMS, PAGED_FORMS, Problem, check, on_device
from helpers import to_numpy

from skiptile import attention, reference

each_form = pytest.mark.parametrize("form", FORMS)
each_packed_form = pytest.mark.parametrize("form", PACKED_FORMS)
with_and_without_sinks = pytest.mark.parametrize("sinks", [None, "float32"], ids=["plain", "sinks"])


@on_every_kernel
def test_known_result_with_a_window_a_sink_and_pages(device):
    q = torch.zeros(1, 2, 1, 8, dtype=torch.float16, device=device)
    v_pages = torch.tensor([[12, 24], [np.nan, np.nan], [np.nan, 6]]).to(q)[..., None, None]
    v_pages = v_pages.expand(3, 2, 1, 8)
    table, lengths = torch.tensor([[-9, 2, 0]], device=device), torch.tensor([6], device=device)
    options = {"window": (1, 0), "sinks": torch.zeros(1, device=device), "return_lse": True}
    out, lse = attention.paged(q, 0 * v_pages, v_pages, table, lengths, **options)
    assert out[0, :, 0].tolist() == [[(6 + 12) / 3] * 8, [(12 + 24) / 3] * 8]
    assert lse.flatten().tolist() == pytest.approx([np.log(3)] * 2, abs=1e-6)


@on_every_kernel
@each_packed_form
@pytest.mark.parametrize("keys", [(193, 50, 1100, 7), (193, 0, 1, 0)], ids=["cached", "unused"])
def test_query_lengths_of_one_and_zero(device, form, keys):
    for queries in ((1, 0, 1, 0), (0, 1, 0, 1)):
        check(Problem(form, queries, keys, kv_heads=2, group=4, head_dim=128, causal=True), device)


@on_every_kernel
@each_form
def test_193_keys(device, form):
    for queries, head_dim, causal in ((193, 64, True), (193, 128, False), (1, 256, True)):
        check(Problem(form, queries, (193,), head_dim=head_dim, causal=causal), device)


@on_every_kernel
@each_form
@with_and_without_sinks
def test_more_queries_than_keys(device, form, sinks):
    """Whole query tiles come before the first key."""
    for window in (None, (20, 3)):
        rules = {"causal": window is None, "window": window, "sinks": sinks}
        out, _ = check(Problem(form, 300, (70, 1), **rules), device)
        assert not out.reshape(600, -1)[:227].any()


@on_every_kernel
@pytest.mark.parametrize("form", PAGED_FORMS)
@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_evicted_pages_before_the_window(device, form, page_size):
    """The window starts on a page's first slot, on its last, and in between."""
    keys = [960 + 127 + 4 + step for step in (0, -1, 1, 23)]
    problem = Problem(form, 4, tuple(keys), page_size=page_size, window=(127, 0), head_dim=128)
    arrays = problem.arrays()
    check(problem, device, arrays)
    arrays["page_table"][:, : 959 // page_size] = 0  # a real page, full of NaN
    check(problem, device, arrays)


@on_every_kernel
@pytest.mark.parametrize("mask_dtype", ["bool", "float32", "q"])
@with_and_without_sinks
def test_fully_masked_rows_tiles_and_sequences(device, mask_dtype, sinks):
    hidden = False if mask_dtype == "bool" else -np.inf
    problem = Problem("dense", 210, (270, 270), mask="b1qk", mask_dtype=mask_dtype, sinks=sinks)
    arrays = problem.arrays()
    arrays["mask"][0, :, [0, 77, 209]] = arrays["mask"][1, :, :200] = hidden
    arrays["mask"][0, :, 5, :-1] = arrays["mask"][0, :, 6, 1:] = hidden
    out, lse = check(problem, device, arrays)
    assert not out[0, 77].any()
    assert lse[0, :, 77] == pytest.approx(arrays.get("sinks", [-np.inf] * 2), abs=1e-5)

    problem = Problem("dense", 3, (1300,) * 2, mask="left", mask_dtype=mask_dtype, sinks=sinks)
    arrays = problem.arrays()
    arrays["mask"][0], arrays["k"][0], arrays["v"][0] = hidden, np.nan, np.nan
    check(problem, device, arrays)


def with_lowest_values(problem):
    arrays = problem.arrays()
    mask = arrays["mask"]
    lowest = ml_dtypes.finfo(mask.dtype).min
    arrays["mask"] = np.where(np.isfinite(mask), 0, lowest).astype(mask.dtype)
    for name in ("k", "v"):  # a finite mask hides nothing
        arrays[name] = np.nan_to_num(arrays[name].astype(np.float32), nan=1).astype(
            arrays[name].dtype
        )
    return arrays, lowest


each_float_mask = pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [*((dtype, "q") for dtype in HALVES), ("float16", "float32")]
)


@on_every_kernel
@each_float_mask
@pytest.mark.parametrize("mask", ["b1qk", "b11k"])
def test_a_mask_of_the_lowest_value_acts_like_minus_infinity(device, mask, dtype, mask_dtype):
    for queries, keys in ((70, 400), (2, 2100)):
        problem = Problem(
            "dense", queries, (keys,) * 2, dtype=dtype, mask=mask, mask_dtype=mask_dtype
        )
        arrays, lowest = with_lowest_values(problem)
        arrays["mask"][0, ..., : keys * 3 // 4] = lowest  # whole tiles and splits, first and last
        arrays["mask"][1, ..., keys // 4 :] = lowest
        check(problem, device, arrays)


@on_every_kernel
@each_float_mask
@pytest.mark.parametrize("mask", ["b1qk", "b11k"])
def test_a_row_of_nothing_but_the_lowest_value_sees_its_keys(device, mask, dtype, mask_dtype):
    """As in PyTorch. Multiplying that value by log2(e) would overflow, and hide them."""
    for keys in (200, 2100):
        problem = Problem("dense", 3, (keys, 9), dtype=dtype, mask=mask, mask_dtype=mask_dtype)
        arrays, lowest = with_lowest_values(problem)
        arrays["mask"][:], arrays["q"][:] = lowest, 0
        out, lse = problem.call(on_device(arrays, device), return_lse=True)
        exact = problem.exact(arrays)
        # Next to fp16's lowest value, fp32 logits have steps of 2^-8.
        np.testing.assert_allclose(to_numpy(out).astype(float), exact.out[..., :64], atol=2**-6)
        np.testing.assert_allclose(to_numpy(lse), exact.lse, rtol=1e-6)


@on_every_kernel
@pytest.mark.parametrize("sink", [-np.inf, -300.0, 300.0])
def test_a_sink_far_from_the_logits(device, sink):
    for queries, keys in ((70, 130), (1, 2100)):
        problem = Problem("dense", queries, (keys, 0), sinks="float32")
        arrays = problem.arrays()
        arrays["sinks"][0] = sink
        check(problem, device, arrays)


@on_every_kernel
@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("group", [1, 3])
def test_neighbouring_query_tiles_with_other_numbers_of_key_tiles(device, block_size, group):
    """The heads of a group disagree too, and a length and a window cut through chosen blocks."""
    tokens = 5 * block_size - 3
    options = {"block_size": block_size, "group": group, "window": (3 * block_size, None)}
    problem = Problem("block_sparse", tokens, (tokens - 70,), limits=(tokens,) * 2, **options)
    arrays = problem.arrays()
    for head in range(group):
        counts = np.roll([5, 0, 1, 4, 0], head)
        arrays["block_mask"][0, head] = [np.random.permutation(5) < count for count in counts]
    check(problem, device, arrays)


@on_every_kernel
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("queries", [(3, 7, 1, 9, 2), (70, 5, 131, 20, 3)], ids=max)
def test_nan_in_a_packed_sequence_stays_out_of_its_neighbours(device, queries, causal):
    problem = Problem("varlen", queries, (5, 30, 150, 7, 61), causal=causal)
    arrays = problem.arrays()
    clean, clean_lse = check(problem, device, arrays)
    spoilt = {
        name: np.repeat([False, True, False, True, False], counts)
        for name, counts in (("q", queries), ("k", problem.keys), ("v", problem.keys))
    }
    for name, rows in spoilt.items():
        arrays[name][rows] = np.nan
    out, lse = map(to_numpy, problem.call(on_device(arrays, device), return_lse=True))
    kept = ~spoilt["q"]
    np.testing.assert_allclose(out[kept], clean[kept], rtol=2**-9, atol=2**-9, equal_nan=False)
    np.testing.assert_allclose(lse[:, kept], clean_lse[:, kept], atol=1e-5, equal_nan=False)


@on_one_cpu_and_both_gpu_kernels
@each_packed_form
@with_and_without_sinks
def test_rows_before_and_after_all_sequences(device, form, sinks):
    for keys in (90, 2100):
        problem = Problem(form, (3, 20), (keys, 40), limits=(100, keys), sinks=sinks)
        arrays = problem.arrays()
        arrays["q"] = np.roll(arrays["q"], 70, axis=0)
        arrays["cu_seqlens_q"] += 70
        out, lse = check(problem, device, arrays)
        assert not out[:70].any() and not out[93:].any()
        assert np.isneginf(lse[:, :70]).all() and np.isneginf(lse[:, 93:]).all()


@on_one_cpu_and_both_gpu_kernels
@each_form
@with_and_without_sinks
@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0), (0, 0)])
def test_no_queries_or_no_keys(device, form, sinks, queries, keys):
    check(Problem(form, queries, (keys, keys), sinks=sinks), device)


@on_one_cpu_and_both_gpu_kernels
def test_packed_rows_and_no_sequence_at_all(device):
    x = torch.ones(5, 2, 64, dtype=torch.float16, device=device)
    starts = torch.zeros(1, dtype=torch.int32, device=device)
    out, lse = attention.varlen(x, x, x, starts, starts, 5, 5, return_lse=True, out=x.clone())
    assert not out.any()
    assert lse.isneginf().all()


@on_one_cpu_and_both_gpu_kernels
def test_a_chunked_prefill_gives_the_rows_of_the_whole_prompt(device):
    problem = Problem("paged", 150, (150,), window=(60, 0), softcap=4.0, sinks="float32")
    arrays = problem.arrays()
    tensors, whole = on_device(arrays, device), problem.exact(arrays)
    for start, end in ((0, 100), (100, 149), (149, 150)):
        chunk = {"q": tensors["q"][:, start:end], "lengths": tensors["lengths"].new_tensor([end])}
        out, lse = problem.call({**tensors, **chunk}, return_lse=True)
        exact = reference.attention.Result(whole.out[:, start:end], whole.lse[..., start:end])
        problem.assert_solved(arrays, out, lse, exact)
