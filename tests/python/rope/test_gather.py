"""rope.gather_prefill and rope.gather_decode."""

import numpy as np
import pytest
import torch
from helpers import (
    COPYABLE,
    INDICES,
    ONE_OF_EACH_SIZE,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    memchecked,
    on_each_device,
    raises,
    random_bits,
    tight_arena,
    to_numpy,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, rope

GATHERS = ["gather_prefill", "gather_decode"]
each_gather = pytest.mark.parametrize("name", GATHERS)


def check_gather(arena, name, lengths, width, dtype="bfloat16", index_dtype="int64"):
    cache = arena.input("cache", random_bits((max(lengths, default=3), width), dtype))
    lengths = arena.input("lengths", np.array(lengths, index_dtype))
    expected = getattr(reference.rope, name)(to_numpy(cache), to_numpy(lengths))
    gather = getattr(rope, name)
    assert_same_bits(gather(cache, lengths), expected)
    out = arena.output("out", expected.shape, dtype)
    gather(cache, lengths, out=out)
    assert_same_bits(out, expected)
    arena.assert_only_outputs_changed()


def test_known_rows(device):
    cache = torch.tensor([[10, 11], [20, 21], [30, 31]], device=device)
    lengths = torch.tensor([2, 0, 3], device=device)
    prefill = [[10, 11], [20, 21], [10, 11], [20, 21], [30, 31]]
    assert rope.gather_prefill(cache, lengths).tolist() == prefill
    assert rope.gather_prefill(cache, lengths, total=5).tolist() == prefill
    assert rope.gather_decode(cache, lengths).tolist() == [[20, 21], [0, 0], [30, 31]]


@each_gather
@given(
    lengths=st.lists(st.just(0) | st.integers(0, 70), max_size=40),
    width=st.sampled_from([64, 128, 80, 96]) | st.integers(1, 70),
    dtype=st.sampled_from(COPYABLE),
    index_dtype=st.sampled_from(INDICES),
    arranged=arrangements(cache=READABLE, lengths=READABLE, out=WRITABLE),
)
def test_any_shape_stride_and_dtype(device, name, lengths, width, dtype, index_dtype, arranged):
    check_gather(Arena(device, **arranged), name, lengths, width, dtype, index_dtype)


@memchecked
@each_gather
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_each_kernel_variant(device, name, dtype):
    for arrangement in ("contiguous", "misaligned", "stepped"):
        for width, index_dtype in ((64, "int32"), (6, "int64")):
            arena = tight_arena(device, arrangement, "cache", "lengths", "out")
            check_gather(arena, name, [5, 0, 33], width, dtype, index_dtype)


@each_gather
@pytest.mark.parametrize("width", [80, 96])
def test_three_lengths_and_a_column_slice_of_a_wider_cache(device, name, width):
    check_gather(Arena(device, cache="padded"), name, [2, 2, 4], width)


@each_gather
@pytest.mark.parametrize(
    ("lengths", "width"),
    [
        ([4001, 1, 0, 2500], 128),
        ([count % 5 for count in range(5003)], 32),
        ([0] * 3000 + [7] + [0] * 3000 + [2], 8),
        ([3, 2], 20_000),
        ([0, 0], 8),
        ([3, 2], 0),
    ],
    ids=["long", "many", "mostly_padding", "wide", "only_padding", "no_columns"],
)
def test_extreme_batches(device, name, lengths, width):
    check_gather(Arena(device), name, lengths, width)


@on_each_device
@pytest.mark.parametrize("length", [-1, 11, 2**32 + 1])
def test_sizing_a_prefill_refuses_a_bad_length_at_once(device, length):
    cache, lengths = torch.ones(10, 4, device=device), torch.tensor([3, length], device=device)
    with raises(ValueError, "rope.gather_prefill", "lengths", length):
        rope.gather_prefill(cache, lengths)


@on_each_device
def test_total_must_be_a_count_that_agrees_with_out(device):
    cache, lengths = torch.ones(10, 4, device=device), torch.tensor([3, 2], device=device)
    with raises(ValueError, "rope.gather_prefill", "total", -1):
        rope.gather_prefill(cache, lengths, total=-1)
    with raises(TypeError, "rope.gather_prefill", "total"):
        rope.gather_prefill(cache, lengths, total=5.0)
    with raises(ValueError, "rope.gather_prefill", "total", 5, 6):
        rope.gather_prefill(cache, lengths, total=5, out=torch.empty(6, 4, device=device))
