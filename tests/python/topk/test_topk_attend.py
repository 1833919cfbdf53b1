"""topk.attend on lists of blocks that no selection would make."""

from dataclasses import replace

import numpy as np
import pytest
from attention_helpers import (
    memchecked_on_every_kernel,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
)
from helpers import (
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    on,
    on_each_device,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st
from topk_helpers import SMALL, Batch, check_attend, few_examples, head_options

from skiptile import topk

ARRANGEMENTS = arrangements(q=READABLE, k=READABLE, v=READABLE, blocks=WRITABLE, out=WRITABLE)


def same_list(batch, blocks):
    return np.tile(np.int32(blocks), (batch.k.shape[1], len(batch.q), 1))


@on_every_kernel
@few_examples
@given(
    data=st.data(),
    block=st.sampled_from([32, 64, 128, 160]),
    count=st.integers(1, 40),
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(40, 1500)), min_size=1, max_size=3),
    arranged=ARRANGEMENTS,
)
def test_any_lists_match_the_reference(device, data, block, count, lengths, arranged):
    """Unsorted, with repeats, later blocks, and -1 anywhere."""
    options = data.draw(head_options(device))
    batch = Batch(replace(SMALL, block=block), *lengths, **options)
    limit = -(-max(keys for _, keys in lengths) // block)
    blocks = np.random.randint(0, limit, (options["kv_heads"], len(batch.q), count))
    blocks[np.random.random(blocks.shape) < np.random.random((*blocks.shape[:2], 1))] = -1
    check_attend(batch, blocks.astype(options["index"]), Arena(device, **arranged))


LISTS = {
    "sixteen_gaps_first": [*[-1] * 16, 3, 0],
    "one_block_after_511_gaps": [*[-1] * 511, 2],
    "descending": [9, 8, 5, 1],
    "repeats": [4, 1, 4, 4, 1],
    "a_repeat_far_apart": [4, *[-1] * 300, 1, *[-1] * 200, 4],
    "one_block_512_times": [2] * 512,
    "a_later_block_first": [9, 0],
    "a_block_that_only_later_queries_see": [8],
}


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("queries", [1, 100])
def test_odd_lists(device, name, queries):
    batch = Batch(SMALL, (queries, 300))
    check_attend(batch, same_list(batch, LISTS[name]), Arena(device))


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("blocks", [[], [-1, -1], [5, 9]], ids=["empty", "gaps", "later"])
def test_a_row_with_no_key_gives_zeros(device, blocks):
    batch = Batch(SMALL, 150, (0, 300))
    out, lse = check_attend(batch, same_list(batch, blocks), Arena(device))
    assert not out.any()
    assert lse.isneginf().all()


@memchecked_on_every_kernel
@pytest.mark.parametrize(("queries", "group"), [(1, 16), (40, 1)])
def test_long_lists_that_neighbours_do_not_share(device, queries, group):
    batch = Batch(SMALL, (queries, 40001), group=group, kv_heads=1, head_dim=32)
    blocks = np.random.random((1, queries, 1251)).argsort()[..., :512]
    check_attend(batch, blocks, Arena(device, guard_bytes=0))


@on_each_device
@pytest.mark.parametrize("group", [1, 4, 16])
def test_a_neighbours_keys_weigh_nothing(device, group):
    """Keys that only the odd tokens list have logits and values that would swamp the others."""
    batch = Batch(SMALL, (64, 400), group=group)
    blocks = same_list(batch, [0, 3, 11])
    blocks[:, 1::2, 1] = 5
    batch.q[..., 0], batch.k[160:192, :, 0], batch.v[160:192] = 30, 40, 1000
    check_attend(batch, blocks, Arena(device))


@on_each_device
def test_blocks_that_nobody_lists_are_not_read(device):
    batch = Batch(SMALL, (40, 300))
    for x in (batch.k, batch.v):
        x[32:96] = x[128:256] = np.nan
    check_attend(batch, same_list(batch, [0, 3, 8, 9]), Arena(device))


def lists_with_some_in_common(batch, limit, count):
    """Runs of blocks that all tokens list, between those that few do."""
    blocks = np.random.randint(0, limit, (batch.k.shape[1], len(batch.q), count))
    blocks[..., :4] = 0, 1, limit // 2, limit // 2 + 1
    blocks[..., 4::3] = np.arange(len(batch.q))[:, None] // 3 % limit
    return blocks


@pytest.mark.memcheck
@on("cuda")
@pytest.mark.parametrize(
    ("group", "head_dim", "queries", "block"),
    [
        (16, 128, 1100, 32),
        (16, 128, 2500, 128),
        (1, 64, 2600, 64),
        (7, 128, 1900, 96),
        (48, 64, 350, 32),
        (64, 128, 250, 64),
    ],
)
def test_more_tiles_than_multiprocessors(device, group, head_dim, queries, block):
    lengths = (queries, queries + 3077), 0, (5, 333), 41
    batch = Batch(replace(SMALL, block=block), *lengths, group=group, head_dim=head_dim, margin=3)
    blocks = lists_with_some_in_common(batch, (queries + 3077) // block, 9)
    blocks[..., -1] = (np.arange(len(batch.q)) + 3074) // block  # the first sequence's own
    blocks[:, queries + 3 :, -1] = 0
    blocks[:, 100:140] = -1
    check_attend(batch, blocks, Arena(device, guard_bytes=0))


@on("cuda")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_rows_bits_do_not_depend_on_what_its_neighbours_list(device, dtype):
    config = replace(SMALL, block=64)
    batch = Batch(config, (1200, 5000), group=16, head_dim=128, dtype=dtype)
    q, k, v, _ = batch.on(Arena(device))
    together = same_list(batch, [0, 7, 8, 30, 31, 55])
    others = np.random.randint(0, 60, together.shape, np.int32)
    apart = np.where(np.arange(1200)[:, None] % 4 == 0, together, others)
    apart[:, 4::8] = together[:, 4::8] = others[:, 4::8]
    first, second = (topk.attend(q, k, v, to_torch(x, device), config) for x in (together, apart))
    assert_same_bits(first[::4], second[::4])
