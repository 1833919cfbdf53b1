"""compress_keys, select and attention, on single sequences and packed batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_helpers import (
    HALVES,
    memchecked_on_every_kernel,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    with_magnitudes,
)
from helpers import (
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    normal,
    offsets,
    on,
    on_each_device,
    tight_arena,
)
from hypothesis import given
from hypothesis import strategies as st
from topk_helpers import (
    SMALL,
    Batch,
    assert_result,
    check_compress_keys,
    check_prefill,
    configs,
    few_examples,
    head_options,
)

from skiptile import attention, reference, topk

NSA = topk.Config(topk=16, local_blocks=2, pooling="sum")
PAIR = topk.Config(topk=2, init_blocks=0, local_blocks=1)
UNFORCED = replace(SMALL, init_blocks=0, local_blocks=0)
# With a broadcast k, sums of equal scores could tie in float64 and not in fp32.
ARRANGEMENTS = arrangements(
    q=READABLE, k=WRITABLE, v=READABLE, blocks=WRITABLE, out=WRITABLE, cu_seqlens_q=["stepped"]
)


@st.composite
def sequence_lengths(draw, config, heads):
    """Some sequence is long enough to have a choice. Many heads get few queries, for speed."""
    dense = config.topk * config.block
    long = st.integers(dense + 1, dense + 6 * config.block)
    all_keys = [draw(long), *draw(st.lists(long | st.integers(0, dense), max_size=2))]
    most = 2048 // heads
    return [
        (min(keys, draw(st.just(most) | st.integers(0, most))), keys)
        for keys in draw(st.permutations(all_keys))
    ]


@on_every_kernel
@few_examples
@given(data=st.data(), config=configs(), arranged=ARRANGEMENTS, packed=st.booleans())
def test_matches_the_reference(device, data, config, arranged, packed):
    options = data.draw(head_options(device))
    lengths = data.draw(sequence_lengths(config, options["group"] * options["kv_heads"]))
    check_prefill(Batch(config, *lengths, packed=packed, **options), Arena(device, **arranged))


CORNERS = {
    "one_query_and_129_keys": (PAIR, (1, 129)),
    "lengths_33_and_31": (PAIR, 33, 31),
    "lengths_33_and_31_with_one_block": (replace(UNFORCED, topk=1), 33, 31),
    "an_empty_sequence": (SMALL, 150, 0, 170),
    "empty_sequences_at_both_ends": (SMALL, 0, 0, 150, 0),
    "keys_without_queries": (SMALL, (20, 200), (0, 90), (30, 170)),
    "only_empty_sequences": (SMALL, 0, 0),
    "lengths_of_16n_plus_15": (PAIR, 15, 31, 47, 207, 255),
    "one_token": (SMALL, 1),
    "shorter_than_a_window": (replace(UNFORCED, kernel=128, topk=1), 100),
    "the_last_dense_query": (SMALL, 128),
    "the_first_sparse_query": (SMALL, 129),
    "a_chunk_across_the_dense_limit": (SMALL, (50, 150)),
    "every_block_forced": (replace(SMALL, init_blocks=2, local_blocks=2), 300),
    "only_init_blocks": (replace(SMALL, init_blocks=4, local_blocks=0), 200),
    "no_block_forced": (UNFORCED, 300),
    "a_window_wider_than_a_block": (replace(SMALL, kernel=96, pooling="sum"), 400),
    "a_stride_of_one_block": (replace(SMALL, kernel=32, stride=32), 400),
    "blocks_of_96": (topk.Config(24, 12, 96, 3, 1, 1, "sum"), (200, 700)),
    "blocks_of_1024": (topk.Config(32, 16, 1024, 2, 0, 1), (20, 5130)),
    "many_short_sequences": (replace(UNFORCED, topk=1), *[(3, 70), (1, 1), (0, 5), (2, 99)] * 20),
    "minicpm4": (topk.Config(), (70, 8200)),
    "nsa": (NSA, (150, 1100), (40, 3000)),
    "a_topk_of_256": (replace(SMALL, topk=256), (9, 12000)),
    "a_topk_of_512": (replace(SMALL, topk=512, pooling="sum"), (5, 20000)),
    "few_queries_and_many_keys": (NSA, (3, 40007), (1, 900)),
}


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("corner", CORNERS)
def test_corners(device, corner):
    check_prefill(Batch(*CORNERS[corner], group=3), Arena(device))


@on_each_device
@pytest.mark.parametrize("group", [1, 2, 3, 5, 7, 8, 12, 16, 17, 32, 33, 64])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_group_sizes(device, group, head_dim):
    batch = Batch(SMALL, (37, 140), (35, 420), group=group, head_dim=head_dim)
    check_prefill(batch, Arena(device))


@memchecked_on_every_kernel
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("head_dim", "group", "pooling", "arrangement"),
    [
        (64, 1, "max", "contiguous"),
        (128, 16, "sum", "contiguous"),
        (128, 33, "max", "misaligned"),
        (40, 7, "sum", "stepped"),
    ],
)
def test_stays_inside_tight_buffers(device, dtype, head_dim, group, pooling, arrangement):
    config = replace(SMALL, pooling=pooling)
    options = {"head_dim": head_dim, "group": group, "kv_heads": 1, "dtype": dtype}
    for lengths in ([(45, 161)], [(2, 4001), 0, (75, 143)]):
        arena = tight_arena(device, arrangement, "q", "k", "v", "blocks", "out")
        check_prefill(Batch(config, *lengths, **options), arena)


@memchecked_on_every_kernel
def test_enough_queries_to_need_no_split(device):
    batch = Batch(SMALL, *[300] * 5, group=2, head_dim=16)
    check_prefill(batch, Arena(device, guard_bytes=0))


@memchecked_on_every_kernel
def test_more_candidates_than_shared_memory_holds(device):
    config = replace(SMALL, kernel=32, stride=32, topk=40)
    batch = Batch(config, (2, 1_900_001), group=1, kv_heads=1, head_dim=8)
    check_prefill(batch, Arena(device, guard_bytes=0))


WHOLE_ITEMS = {
    "several_for_each_block": (SMALL, [2300], 16, 128),
    "packed": (replace(SMALL, pooling="sum"), [900, 0, 70, (150, 1500), (9, 2000)], 12, 64),
    "coarse": (replace(SMALL, coarse=4), [1300, 499], 33, 128),
    "odd_windows": (topk.Config(24, 8, 64, 5, 0, 2), [2100, 2050], 2, 64),
}


@pytest.mark.memcheck
@on("cuda")
@pytest.mark.parametrize("case", WHOLE_ITEMS)
def test_enough_queries_to_select_in_one_kernel(device, case):
    config, lengths, group, head_dim = WHOLE_ITEMS[case]
    batch = Batch(config, *lengths, group=group, head_dim=head_dim)
    check_prefill(batch, Arena(device, guard_bytes=0))


MASKED = topk.Config(16, 8, 64, topk=3, init_blocks=1, local_blocks=1)
MASKED_PASSES = {
    "and_then_a_gather": (MASKED, [1000], 16, 128),
    "packed": (MASKED, [520, 0, 70, (150, 500), (9, 2000)], 12, 64),
    "more_tokens_than_lanes": (replace(MASKED, init_blocks=0, local_blocks=0), [2100, 2050], 2, 40),
    "long_blocks": (replace(MASKED, block=192, topk=2, init_blocks=0), [1100], 9, 96),
}


@pytest.mark.memcheck
@on("cuda")
@pytest.mark.parametrize("case", MASKED_PASSES)
def test_enough_early_queries_for_a_masked_pass(device, case):
    config, lengths, group, head_dim = MASKED_PASSES[case]
    batch = Batch(config, *lengths, group=group, head_dim=head_dim, kv_heads=2 + (group == 16))
    check_prefill(batch, Arena(device, guard_bytes=0))


@pytest.mark.memcheck
@on("cuda")
@pytest.mark.parametrize(
    ("group", "head_dim", "alike"), [(16, 128, 4), (16, 128, 48), (13, 128, 7), (16, 64, 20)]
)
def test_a_masked_pass_over_tiles_that_no_neighbour_chose(device, group, head_dim, alike):
    config = replace(MASKED, topk=10, init_blocks=0, local_blocks=0)
    batch = Batch(config, 1270, group=group, head_dim=head_dim)
    batch.q = batch.q[np.arange(len(batch.q)) // alike * alike]
    blocks = check_prefill(batch, Arena(device, guard_bytes=0))
    # Some warpgroup skips its first tile, some its last, and some a run between.
    of_groups = blocks[:, 640:1264].reshape(len(blocks), -1, 4 * config.topk)
    own = np.arange(640, 1264, 4) // 64
    assert (of_groups.min(-1) > 1).any()
    assert (of_groups.max(-1) < own - 1).any()
    assert (np.diff(np.sort(of_groups)) > 4).any()


@on("cuda")
def test_a_masked_pass_keeps_short_sequences_dense_and_nan_from_neighbours(device):
    batch = Batch(replace(MASKED, dense_len=400), 399, 400, group=16)
    q, k, v, packed = batch.on(Arena(device))
    v[399 + 100] = np.nan
    out = topk.attention(q, k, v, batch.config, **packed)
    blocks = topk.select(q, k, MASKED, **packed)
    sparse = topk.attend(q, k, v, blocks, MASKED, **packed)
    dense = attention.dense(q[None, :399], k[None, :399], v[None, :399], causal=True)[0]
    assert 0.1 < out[600:].isnan().float().mean() < 0.9
    expected = torch.cat([dense, sparse[399:]])
    torch.testing.assert_close(out, expected, atol=4e-3, rtol=0, equal_nan=True)


@on_one_cpu_and_both_gpu_kernels
def test_rows_outside_every_sequence(device):
    blocks = check_prefill(Batch(SMALL, 150, (20, 170), margin=37), Arena(device))
    assert (blocks[:, :37] == -1).all()
    assert (blocks[:, -37:] == -1).all()


@on_each_device
def test_bounds_may_be_generous(device):
    batch = Batch(SMALL, (150, 160), (20, 300))
    batch.limits = {"max_seqlen_q": 1000, "max_seqlen_k": 70001}
    check_prefill(batch, Arena(device))


@pytest.mark.parametrize("arrangement", WRITABLE)
def test_fp32_keys_can_be_compressed(device, arrangement):
    batch = Batch(replace(SMALL, kernel=24), 100, 23, 24, 57, dtype="float32", head_dim=24)
    _, k, _, packed = batch.on(Arena(device, k=arrangement))
    check_compress_keys(batch, k, packed)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("arrangement", ["contiguous", "permuted", "odd_pitch"])
@pytest.mark.parametrize("lengths", [[300], [(60, 300), 10, (90, 200)]], ids=["one", "packed"])
def test_the_callers_compressed_keys(device, arrangement, lengths):
    batch = Batch(SMALL, *lengths)
    windows = [max((np.max(length) - 16) // 8 + 1, 0) for length in lengths]
    starts = offsets(np.add(windows, 3))  # three spare rows each, which no query can see
    keys = normal((starts[-1], 2, 64), "float16")
    for end in starts[1:]:
        keys[end - 3 : end] = np.nan
    check_prefill(batch, Arena(device, compressed=arrangement), compressed=(keys, starts))


@on_every_kernel
@pytest.mark.parametrize("pooling", ["max", "sum"])
@pytest.mark.parametrize("keys", [700, 9000])
@pytest.mark.parametrize("queries", [3, 40])
def test_a_tie_goes_to_the_lower_index(device, pooling, keys, queries):
    batch = Batch(replace(SMALL, topk=7, pooling=pooling), (queries, keys), group=3)
    batch.k[:] = batch.k[0]
    blocks = batch.run(device)[0]
    for position, chosen in enumerate(blocks, start=keys - queries):
        assert chosen.tolist() == [[0, 1, 2, 3, 4, 5, position // 32]] * 2


@on_every_kernel
@pytest.mark.parametrize("scale", [None, -0.3])
@pytest.mark.parametrize("queries", [3, 40])
def test_different_keys_with_equal_products_tie(device, scale, queries):
    """Each key orders the same integers anew, and a query weighs all its channels alike."""
    batch = Batch(replace(SMALL, topk=7), (queries, 700), group=3, scale=scale)
    batch.q[:] = np.random.randint(1, 8, (*batch.q.shape[:2], 1))
    batch.k[:] = np.random.randint(-4, 5, 64)[np.random.random(batch.k.shape).argsort()]
    blocks = batch.run(device)[0]
    for position, chosen in enumerate(blocks, start=700 - queries):
        assert chosen.tolist() == [[0, 1, 2, 3, 4, 5, position // 32]] * 2


@on_every_kernel
def test_two_blocks_that_share_their_best_window_tie(device):
    batch = Batch(replace(UNFORCED, topk=1), (10, 3000), group=1)
    batch.q[:] = batch.q[0]
    batch.k[2040:2056] = batch.q[0]  # eight keys on each side of the edge of blocks 63 and 64
    assert (batch.run(device)[0] == 63).all()


@on_every_kernel
@pytest.mark.parametrize("scale", [0.0, 3.0, -0.5])
@pytest.mark.parametrize("queries", [5, 100])
def test_flat_sharp_and_reversed_softmaxes(device, scale, queries):
    check_prefill(Batch(SMALL, (queries, 500), scale=scale, group=1), Arena(device))


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("queries", [2, 60])
def test_logits_far_from_zero(device, sign, queries):
    batch = Batch(SMALL, (queries, 500))
    batch.q[..., 0], batch.k[..., 0] = 40 * sign, 40  # adds 200 to every logit
    check_prefill(batch, Arena(device))


@on_one_cpu_and_both_gpu_kernels
def test_early_queries_are_dense_causal_attention(device):
    batch = Batch(NSA, 1024, group=2, kv_heads=1)
    qkv = batch.q[None], batch.k[None], with_magnitudes(batch.v[None])
    dense = reference.attention.dense(*qkv, causal=True)
    exact = reference.attention.Result(dense.out[0], dense.lse[0])
    _, *results = batch.run(device)
    for out, lse in (results[:2], results[2:]):
        assert_result((out, lse.T), exact, batch.logit_bound(batch.k))


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize(("length", "changed"), [(320, 1), (335, 1), (320, 45), (320, 220)])
def test_later_tokens_change_no_earlier_row(device, length, changed):
    batch = Batch(UNFORCED, length)
    before = batch.run(device)
    for x in (batch.q, batch.k, batch.v):
        x[-changed:] = 30 * normal(x[-changed:].shape, "float16")
    after = batch.run(device)
    for old, new in zip(before, after, strict=True):
        assert_same_bits(new[:-changed], old[:-changed])
    assert (after[1][-1] != before[1][-1]).any()


@on_every_kernel
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_stays_in_its_sequence(device, value):
    batch = Batch(SMALL, 77, 203, 141, 203, 150)
    before = batch.run(device)
    poisoned = np.repeat([False, True, False, True, False], np.diff(batch.key_offsets))
    batch.q[poisoned] = batch.k[poisoned] = batch.v[poisoned] = value
    after = batch.run(device)
    for old, new in zip(before, after, strict=True):
        assert_same_bits(new[~poisoned], old[~poisoned])
    assert -1 <= after[0].min() <= after[0].max() <= 202 // 32


@on_one_cpu_and_both_gpu_kernels
def test_every_run_gives_the_same_bits(device):
    batch = Batch(NSA, (3, 9000), 1300, group=2)
    for first, second in zip(batch.run(device), batch.run(device), strict=True):
        assert_same_bits(first, second)
