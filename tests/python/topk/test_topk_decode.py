"""topk.update_compressed_ and topk.decode on a paged cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_helpers import (
    HALVES,
    memchecked_on_every_kernel,
    on_both_gpu_kernels,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
)
from helpers import (
    WRITABLE,
    Arena,
    arrangements,
    assert_rounded_once,
    assert_same_bits,
    normal,
    on_each_device,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st
from topk_helpers import (
    SMALL,
    Batch,
    Pages,
    assert_result,
    check_paged,
    configs,
    few_examples,
    head_options,
)

from skiptile import reference, topk

NSA = topk.Config(topk=16, local_blocks=2, pooling="sum")
ARGUMENTS = "q", "k", "v", "compressed", "table", "out"


def update(pages, cache, starts):
    indices = (
        to_torch(np.asarray(x), cache.k.device) for x in (pages.table, starts, pages.lengths)
    )
    topk.update_compressed_(cache, *indices, pages.config)


def decode(pages, cache):
    q, table, lengths = (to_torch(x, cache.k.device) for x in (pages.q, pages.table, pages.lengths))
    return topk.decode(q, cache, table, lengths, pages.config, return_lse=True)


def filled_cache(pages, device):
    cache = pages.cache_on(device)
    update(pages, cache, np.zeros_like(pages.lengths))
    return cache


@on_every_kernel
@few_examples
@given(
    data=st.data(),
    config=configs(),
    strides_in_a_page=st.sampled_from([1, 2, 3, 4, 8, 16]),
    new_tokens=st.integers(1, 8),
    arranged=arrangements(**dict.fromkeys(ARGUMENTS, WRITABLE)),
)
def test_matches_the_reference(device, data, config, strides_in_a_page, new_tokens, arranged):
    dense = config.topk * config.block
    long = st.integers(dense + 1, dense + 8 * config.block)
    others = st.lists(long | st.integers(new_tokens, dense) | st.just(0), max_size=2)
    lengths = data.draw(st.permutations([data.draw(long), *data.draw(others)]))
    options = {"new_tokens": new_tokens, "page_size": strides_in_a_page * config.stride}
    pages = Pages(config, *lengths, **options, **data.draw(head_options(device)))
    check_paged(pages, Arena(device, **arranged))


CORNERS = {
    "one_query_and_129_keys": (topk.Config(topk=2, init_blocks=0, local_blocks=1), [129], {}),
    "four_tokens_across_a_block_edge": (NSA, [1281, 1282, 1283, 1284], {"new_tokens": 4}),
    "four_tokens_across_the_dense_limit": (SMALL, [129, 130, 131], {"new_tokens": 4}),
    "nothing_but_the_new_tokens": (SMALL, [8, 9], {"new_tokens": 8}),
    "64_new_tokens": (SMALL, [64, 170, 500], {"new_tokens": 64, "group": 5}),
    "64_heads_in_a_group": (SMALL, [300, 77], {"new_tokens": 3, "group": 64}),
    "padding_slots": (SMALL, [0, 300, 0, 0, 150, 0], {"new_tokens": 2}),
    "only_padding_slots": (SMALL, [0, 0], {}),
    "a_full_table": (SMALL, [320, 319], {"spare_entries": 0}),
    "a_mostly_unused_table": (SMALL, [300, 20], {"spare_entries": 8000}),
    "pages_of_256": (NSA, [1500, 255, 256, 257], {"page_size": 256}),
    "pages_of_48": (NSA, [1500], {"page_size": 48, "new_tokens": 2}),
    "a_window_over_five_pages": (replace(SMALL, kernel=40), [300, 39, 40], {"page_size": 8}),
    "many_sequences": (SMALL, list(range(1, 300, 2)), {"group": 2, "head_dim": 16}),
    "minicpm4": (topk.Config(), [9000], {"page_size": 64, "group": 16, "head_dim": 128}),
    "a_topk_of_512": (replace(SMALL, topk=512), [20000, 100], {"kv_heads": 1}),
}


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("corner", CORNERS)
def test_corners(device, corner):
    config, lengths, options = CORNERS[corner]
    check_paged(Pages(config, *lengths, **options), Arena(device))


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize(
    ("group", "new_tokens"), [(1, 1), (1, 33), (1, 64), (3, 9), (8, 5), (16, 4), (17, 2), (64, 1)]
)
def test_steps_of_up_to_64_pairs_of_a_token_and_a_head(device, group, new_tokens):
    config = topk.Config(block=64, topk=5, init_blocks=0, local_blocks=0)
    pages = Pages(config, 9001, 333, new_tokens=new_tokens, group=group, head_dim=104)
    check_paged(pages, Arena(device))


@memchecked_on_every_kernel
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("head_dim", "group", "page_size", "arrangement"),
    [(64, 3, 16, "contiguous"), (128, 16, 64, "contiguous"), (72, 40, 8, "misaligned")],
)
def test_stays_inside_tight_buffers(device, dtype, head_dim, group, page_size, arrangement):
    options = {"head_dim": head_dim, "group": group, "kv_heads": 1, "dtype": dtype}
    options |= {"page_size": page_size, "spare_entries": 0}
    for new_tokens in (1, 3):
        pages = Pages(SMALL, 131, 0, 2000, new_tokens=new_tokens, **options)
        check_paged(pages, tight_arena(device, arrangement, *ARGUMENTS))


@on_each_device
def test_k_and_v_may_be_halves_of_one_tensor(device):
    pages = Pages(SMALL, 300, 170)
    k, v = to_torch(np.stack([pages.k, pages.v], axis=1), device).unbind(1)
    cache = topk.PagedCache(k, v, to_torch(pages.compressed, device))
    update(pages, cache, [0, 0])
    pages.assert_decodes(decode(pages, cache), cache.compressed)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_update_rewrites_just_the_windows_that_end_in_its_range(device, dtype):
    # Windows end at 15, 23, 31 and so on.
    starts, lengths = np.array([(23, 24), (24, 31), (24, 32), (0, 15), (40, 40), (7, 99), (9, 0)]).T
    pages = Pages(SMALL, *lengths, dtype=dtype)
    pages.compressed[:] = 77
    cache = pages.cache_on(device)
    update(pages, cache, starts)
    assert_rounded_once(cache.compressed, pages.expected_compressed(starts), magnitude=4)
    assert (cache.compressed != 77).all(dim=3).all(dim=2).sum() == 1 + 1 + 11


@on_each_device
def test_updates_in_steps_equal_one_update_and_compress_keys(device):
    pages = Pages(replace(SMALL, kernel=24), 200, 131)
    whole, stepped, final = filled_cache(pages, device), pages.cache_on(device), pages.lengths
    for entry, length in enumerate(final):
        k = to_torch(pages.k[pages.slots(entry, 0, length)], device)
        stored = to_numpy(whole.compressed)[pages.compressed_slots(entry)]
        assert_same_bits(stored, topk.compress_keys(k, pages.config)[0])

    pages.lengths = np.zeros_like(final)
    for end in (5, 90, *range(91, 120), 124, 128, 200):
        starts, pages.lengths = pages.lengths, np.minimum(final, end)
        update(pages, stepped, starts)
    assert_same_bits(stepped.compressed, whole.compressed)


@on_each_device
def test_rejected_tokens_leave_no_trace(device):
    pages = Pages(replace(SMALL, local_blocks=0), 262, new_tokens=4)
    clean, cache = filled_cache(pages, device), filled_cache(pages, device)
    drafted = tuple(to_torch(index, device) for index in pages.slots(0, 254, 262))
    cache.k[drafted] = cache.v[drafted] = torch.nan
    update(pages, cache, [254])
    assert not torch.equal(cache.compressed.isnan(), clean.compressed.isnan())

    def assert_decodes_as_if_clean(length):
        pages.lengths[0] = length
        for result, expected in zip(decode(pages, cache), decode(pages, clean), strict=True):
            assert result.isfinite().all()
            assert_same_bits(result, expected)

    assert_decodes_as_if_clean(254)
    cache.k[drafted], cache.v[drafted] = clean.k[drafted], clean.v[drafted]
    pages.lengths[0] = 262
    update(pages, cache, [254])
    assert_decodes_as_if_clean(262)


@on_each_device
@pytest.mark.parametrize("second_start", [160, 0], ids=["reused", "rewritten"])
def test_sequences_share_the_pages_of_a_prefix(device, second_start):
    pages = Pages(SMALL, 300, 250, new_tokens=2)
    pages.table[1, :10] = pages.table[0, :10]
    cache = pages.cache_on(device)
    update(pages, cache, [0, second_start])
    assert_rounded_once(cache.compressed, pages.expected_compressed([0, 0]), magnitude=4)
    pages.assert_decodes(decode(pages, cache), cache.compressed)


@on_every_kernel
def test_nan_stays_in_its_sequence(device):
    pages = Pages(SMALL, 141, 300, 203, new_tokens=3)
    before = decode(pages, filled_cache(pages, device))
    slots = pages.slots(1, 0, 300)
    pages.q[1] = pages.k[slots] = pages.v[slots] = np.nan
    for old, new in zip(before, decode(pages, filled_cache(pages, device)), strict=True):
        assert_same_bits(new[::2], old[::2])


@on_each_device
def test_a_later_new_token_changes_no_earlier_one(device):
    pages = Pages(replace(SMALL, local_blocks=0), 320, new_tokens=4)
    old_out, old_lse = decode(pages, filled_cache(pages, device))
    last = pages.slots(0, 319, 320)
    pages.q[0, -1] = pages.k[last] = pages.v[last] = 30
    out, lse = decode(pages, filled_cache(pages, device))
    assert_same_bits(out[:, :3], old_out[:, :3])
    assert_same_bits(lse[..., :3], old_lse[..., :3])


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("pooling", ["max", "sum"])
def test_whole_prefill_chunked_prefill_and_decode_agree(device, pooling):
    config = replace(SMALL, pooling=pooling)
    batch, pages = Batch(config, 420, group=7), Pages(config, 420, group=7)
    slots = pages.slots(0, 0, 420)
    pages.k[slots], pages.v[slots] = batch.k, batch.v
    q, k, v, _ = batch.on(Arena(device))
    compressed = tuple(map(to_numpy, topk.compress_keys(k, config)))
    scores = reference.topk.selection_scores(batch.q, batch.k, config, compressed=compressed)
    close = reference.topk.close_calls(scores, config.topk, batch.logit_bound(compressed[0]))
    blocks = to_numpy(topk.select(q, k, config))
    exact, cache = batch.exact(blocks), pages.cache_on(device)

    def assert_agrees(result, rows):
        wanted = reference.attention.Result(exact.out[rows], exact.lse[:, rows])
        assert_result(result, wanted, batch.logit_bound(batch.k), close[:, rows])

    assert_agrees(topk.attention(q, k, v, config, return_lse=True), slice(None))
    ends = np.cumsum([1, 64, 60, 5, 1, 1, 59, 4, 33, 64, 64, 63, 1]).tolist()
    for start, end in zip([0, *ends], ends, strict=False):
        rows = slice(start, end)
        chosen, sure = to_numpy(topk.select(q[rows], k[:end], config)), ~close[:, rows]
        np.testing.assert_array_equal(chosen[sure], blocks[:, rows][sure])
        assert_agrees(topk.attention(q[rows], k[:end], v[:end], config, return_lse=True), rows)
        pages.q, pages.lengths[0] = batch.q[None, rows], end
        update(pages, cache, [start])
        assert_agrees([x[0] for x in decode(pages, cache)], rows)


@on_both_gpu_kernels
def test_one_graph_serves_growing_lengths(device):
    pages = Pages(SMALL, 3000, 3000, new_tokens=2)
    cache, table, q = (
        pages.cache_on(device),
        to_torch(pages.table, device),
        to_torch(pages.q, device),
    )
    starts, lengths = torch.zeros(2, 2, dtype=torch.int32, device=device)

    def step():
        topk.update_compressed_(cache, table, starts, lengths, SMALL)
        return topk.decode(q, cache, table, lengths, SMALL, return_lse=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for grown in ((2, 0), (127, 0), (129, 16), (131, 700), (1025, 702), (3000, 2999)):
        pages.lengths[:], pages.q = grown, normal(pages.q.shape, "float16")
        starts.copy_(lengths)
        lengths.copy_(to_torch(pages.lengths))
        q.copy_(to_torch(pages.q))
        graph.replay()
        assert_rounded_once(cache.compressed, pages.expected_compressed([0, 0]), magnitude=4)
        pages.assert_decodes(result, cache.compressed)
