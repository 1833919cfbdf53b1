"""Offsets past 2^31 elements, and more work items than one dimension of a grid holds."""

import numpy as np
import pytest
import torch
from example_calls import integers
from example_helpers import assert_results, each_example, run_with_outputs, tensors, with_outputs
from helpers import assert_same_bits, assert_same_values, numpy_dtype, on, random_bits, to_torch

from skiptile import attention, compat, reference, rope, sparse24, topk, video

BF16 = numpy_dtype("bfloat16")


def untouched_memory(size, device):
    """Bytes that cost address space only, until they are written."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:
        pytest.skip(f"cannot map {size >> 30} GiB")


@each_example()
def test_offsets_past_31_bits_in_every_argument(device, example):
    inputs = example.arrays(dtype=BF16)
    arrays, _ = with_outputs(example, inputs)
    expected = example.expected(inputs)
    memory = untouched_memory(4 * (2**31 + 2**20), device)
    for name, array in arrays.items():
        for dim in range(max(array.ndim - 1, 1)):
            if array.shape[dim] == 1:
                continue
            arguments = tensors(arrays, device)
            dense = arguments[name]
            strides = list(dense.stride())
            # A multiple of 64, so that the vector paths still apply.
            strides[dim] = (2**31 // (dense.shape[dim] - 1) // 64 + 1) * 64
            arguments[name] = memory.view(dense.dtype).as_strided(dense.shape, strides).copy_(dense)
            assert_results(run_with_outputs(example, arguments), expected)


@on("cuda-sm80")
@each_example(lambda example: example.attends)
def test_offsets_past_31_bits_in_the_mma_sync_kernel(device, example):
    test_offsets_past_31_bits_in_every_argument(device, example)


# The tests below repeat a small problem, so the small problem's result must repeat too.


def repeated(array, times, device, dim=0):
    counts = [times if index == dim else 1 for index in range(array.ndim)]
    return to_torch(array, device).repeat(counts)


def assert_repeats(result, expected, dim=0):
    periods = result.unflatten(dim, (-1, expected.shape[dim]))
    first = periods.narrow(dim, 0, 1)
    assert_same_values(first.squeeze(dim), expected)
    assert torch.equal(periods, first.expand_as(periods))


def check_rope(device, times, heads, head_dim):
    x, positions = integers((7, heads, head_dim), BF16), np.random.permutation(7)
    cos, sin = integers((2, 7, head_dim // 2), BF16, -2, 3)
    q = repeated(x, times, device)
    tables = to_torch(cos, device), to_torch(sin, device)
    rope.apply_(q, None, tables, repeated(positions, times, device))
    assert_repeats(q, reference.rope.apply(x, cos, sin, positions))


def check_gathers(device, times, width):
    cache, lengths = integers((5, width), BF16), np.array([1, 0, 5, 1])
    arguments = to_torch(cache, device), repeated(lengths, times, device)
    assert_repeats(rope.gather_prefill(*arguments), reference.rope.gather_prefill(cache, lengths))
    assert_repeats(rope.gather_decode(*arguments), reference.rope.gather_decode(cache, lengths))


def check_placement(device, times, heads, head_dim):
    layout, kinds = video.Layout(2, 3, 1), np.arange(2 * heads).reshape(2, heads) % 3
    small = integers((2, 7, heads, head_dim), BF16)
    x, all_kinds = repeated(small, times, device), repeated(kinds, times, device)
    assert_repeats(video.place(x, layout, all_kinds), reference.video.place(small, layout, kinds))


def check_attention(device, times, head_dim):
    layout, kinds = video.Layout(2, 3, 1), np.array([[1]])
    # With equal logits and a window of one, each video token is the mean of itself and the text.
    v = 2 * integers((1, 7, 1, head_dim), BF16)
    q, values = repeated(np.zeros_like(v), times, device), repeated(v, times, device)
    out = video.attention(
        q, q, values, layout, half_width=1, head_kinds=repeated(kinds, times, device)
    )
    assert_repeats(out[:, :6], (v[:, :6] + v[:, 6:]) / 2)
    assert_repeats(attention.dense(q, q[:, :2], values[:, :2])[:, :1], (v[:, :1] + v[:, 1:2]) / 2)


def check_block_scores(device, times, heads, columns):
    config = topk.Config(init_blocks=1, local_blocks=1)
    small, keys = integers((heads, 7, columns), BF16), 16 * columns + 16
    starts = torch.arange(times + 1, device=device)
    result = topk.block_scores(
        repeated(small, times, device, dim=1),
        config,
        cu_seqlens_q=7 * starts,
        cu_seqlens_k=keys * starts,
        max_seqlen_q=7,
        max_seqlen_k=keys,
    )
    assert_repeats(result, reference.topk.block_scores(small, config, max_seqlen_k=keys), dim=1)


def check_sparse(device, times, shape):
    small, b = integers(shape, BF16), integers((*shape[:-2], 2, shape[-1]), BF16)
    pruned = reference.sparse24.prune(small)
    small_values, small_meta = reference.sparse24.compress(pruned)
    weight = repeated(small, times, device)
    values, meta = sparse24.compress(sparse24.prune(weight))
    assert_repeats(values, small_values)
    assert_repeats(meta, small_meta)
    assert_repeats(sparse24.decompress(values, meta), pruned)
    assert_repeats(sparse24.mask_(weight, meta), pruned)
    d = torch.zeros(*weight.shape[:-1], 2, device=device)
    sparse24.add_product_(d, values, meta, repeated(b, times if b.ndim == 3 else 1, device))
    assert_repeats(d, reference.sparse24.product(small_values, small_meta, b))


@pytest.mark.parametrize(
    ("check", "sizes"),
    [
        pytest.param(check_rope, (1, 16), id="rope"),
        pytest.param(check_gathers, (8,), id="gathers"),
        pytest.param(check_placement, (1, 8), id="placement"),
        pytest.param(check_attention, (8,), id="attention"),
        pytest.param(check_block_scores, (1, 15), id="block_scores"),
        pytest.param(check_sparse, ((7, 8),), id="sparse_rows"),
        pytest.param(check_sparse, ((1, 2, 32),), id="sparse_batches"),
    ],
)
def test_75000_batch_entries_or_525000_tokens(device, check, sizes):
    check(device, 75_000, *sizes)


@on("cuda")
@pytest.mark.parametrize(
    ("check", "sizes"),
    [
        pytest.param(check_rope, (32, 128), id="rope"),
        pytest.param(check_gathers, (7168,), id="gathers"),
        pytest.param(check_placement, (16, 128), id="placement"),
        pytest.param(check_block_scores, (4, 1023), id="block_scores"),
        pytest.param(check_sparse, ((7, 4096),), id="sparse"),
    ],
)
def test_dense_tensors_of_more_than_2_to_the_31_elements(device, check, sizes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    check(device, 76_000, *sizes)


def test_placement_of_one_sequence_of_527000_tokens(device):
    layout, kinds = video.Layout(31, 17_000, 5), np.array([[1, 0]])
    array = random_bits((1, layout.tokens, 2, 1), "int32")
    x, head_kinds = to_torch(array, device), to_torch(kinds, device)
    placed = video.place(x, layout, head_kinds)
    assert_same_bits(placed, reference.video.place(array, layout, kinds))
    assert_same_bits(video.restore(placed, layout, head_kinds), array)


def test_scores_of_one_sequence_of_525000_tokens(device):
    tokens, sizes = 525_000, (2**17, 2**16, 2**17)
    array, starts = integers((1, tokens, 7), np.float32, low=0), np.array([0, tokens], np.int32)
    scores, cu_seqlens = to_torch(array, device), to_torch(starts, device)
    config = topk.Config(*sizes, init_blocks=0, local_blocks=1)
    assert_same_values(
        topk.block_scores(scores, config), reference.topk.block_scores(array, config)
    )
    assert_same_values(
        compat.transform_score(scores, *sizes, cu_seqlens, cu_seqlens, tokens, 7, 0, 0),
        reference.topk.transform_score(array, *sizes, starts, tokens, 0, 0),
    )


@on("cuda")
def test_transform_score_of_four_heads_and_108000_tokens(device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    tokens, columns = 108_000, 6749
    scores = torch.rand(4, tokens, columns, dtype=torch.bfloat16, device=device)
    starts = torch.tensor([0, tokens], dtype=torch.int32, device=device)
    result = compat.transform_score(scores, 32, 16, 64, starts, starts, tokens, columns, 1, 2)

    last_rows = scores[-1, -32:].float().cpu()
    expected = torch.nn.functional.pad(last_rows, (1, 3)).unfold(-1, 5, 4).amax(-1)
    expected[:, 0] = expected[:, -3:] = torch.inf
    assert_same_values(result[-1, -32:], expected)
