"""The drop-ins for the rotary, gather, placement and score kernels."""

import inspect
from math import inf

import numpy as np
import pytest
import torch
from helpers import (
    FLOATS,
    INDICES,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_rounded_once,
    assert_same_bits,
    assert_same_values,
    memchecked,
    normal,
    numpy_dtype,
    offsets,
    on,
    on_each_device,
    raises,
    random_bits,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import compat, reference

ROPE = "q k cos_sin_cache positions mrope_section head_size rotary_dim"
GRID = "best_mask_idx context_length num_frame frame_size"
REORDER = "tensor fix_len reorder_len reorder_num_frame frame_size"
PARAMETERS = {
    "triton_mrope_fused": f"{ROPE} mrope_interleaved mrope_interleaved_glm is_neox_style axis_map",
    "triton_ernie45_rope_fused_inplace": f"{ROPE} is_neox_style match_cuda_rope=False",
    "get_xine_cache": "lengths cache is_prompts=False",
    "hunyuan_sparse_head_placement": f"query key value query_out key_out value_out {GRID}",
    "ref_hunyuan_sparse_head_placement": f"query key value {GRID}",
    "hunyuan_hidden_states_placement": f"hidden_states hidden_states_out {GRID}",
    "ref_hunyuan_hidden_states_placement": f"hidden_states output_hidden_states {GRID}",
    "hunyuan_token_reorder_to_token_major": REORDER,
    "hunyuan_token_reorder_to_frame_major": REORDER,
    "transform_score": "score kernel_size kernel_stride block_size cu_seqlens_q cu_seqlens_k "
    "max_seqlen_q max_seqlen_k init_blocks=1 local_blocks=2",
    "Compressor": "M K L",
    "SparseEmulation": "M N K L",
    "SparseUtils": "M K L dtype",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_keywords_and_defaults_are_those_of_the_original(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    bare = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert bare == PARAMETERS[name].split()


def check_flat_rope(device, rotate, axes, head_size, neox, cache_dtype="bfloat16"):
    """`rotate(q, k, cache, positions)` gets slices of one [tokens, (4 + 2 + 2) * head_size]."""
    before = normal((13, 8, head_size), "bfloat16")
    angles = np.random.uniform(0, 7, (50, len(axes)))
    cos, sin = (function(angles).astype(numpy_dtype(cache_dtype)) for function in (np.cos, np.sin))
    positions = np.random.permutation(50)[:39].reshape(3, 13)
    positions[:, -1] = 49
    arena = Arena(device, positions="transposed", cache="padded")
    qkv = arena.in_place("qkv", before.reshape(13, -1))
    q, k, v = qkv.split([4 * head_size, 2 * head_size, 2 * head_size], dim=1)
    cache = arena.input("cache", np.hstack([cos, sin]))
    assert rotate(q, k, cache, arena.input("positions", positions)) is None

    pairing = "half" if neox else "adjacent"
    exact = reference.rope.apply(before[:, :6], cos, sin, positions, axes=axes, pairing=pairing)
    assert_rounded_once(qkv[:, : 6 * head_size], exact.reshape(13, -1), magnitude=8)
    assert_same_bits(v, before[:, 6:].reshape(13, -1))
    arena.assert_only_outputs_changed()


@pytest.mark.parametrize("neox", [True, False], ids=["neox", "gptj"])
@pytest.mark.parametrize(
    ("interleaved", "glm", "layout"),
    [
        (False, False, "chunked"),
        (False, True, "chunked"),
        (True, False, "interleaved"),
        (True, True, "axis_map"),
    ],
)
@pytest.mark.parametrize(
    ("head_size", "sections"), [(128, [24, 20, 20]), (256, [11, 11, 10]), (80, [7, 6, 6])], ids=str
)
def test_mrope(device, head_size, sections, interleaved, glm, layout, neox):
    axis_map = np.random.randint(0, 3, sum(sections))
    axes = axis_map if layout == "axis_map" else reference.rope.axis_map(layout, sections)
    options = sections, head_size, 2 * sum(sections), interleaved, glm, neox

    def rotate(*tensors):
        return compat.triton_mrope_fused(*tensors, *options, to_torch(axis_map, device))

    check_flat_rope(device, rotate, axes, head_size, neox)


ERNIE_AXES = [1, 2] * 22 + [0] * 20


@pytest.mark.parametrize("neox", [True, False], ids=["neox", "gptj"])
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float32"])
def test_ernie_never_narrows_its_cache(device, cache_dtype, neox):
    def rotate(*tensors):
        return compat.triton_ernie45_rope_fused_inplace(*tensors, [22, 22, 20], 128, 128, neox)

    check_flat_rope(device, rotate, ERNIE_AXES, 128, neox, cache_dtype)


@on_each_device
def test_ernie_takes_match_cuda_rope(device):
    def rotate(*tensors):
        options = [22, 22, 20], 128, 128, True
        return compat.triton_ernie45_rope_fused_inplace(*tensors, *options, match_cuda_rope=True)

    check_flat_rope(device, rotate, ERNIE_AXES, 128, True, "float32")


@on("cuda")
def test_a_gpu_rounds_in_the_order_that_match_cuda_rope_asks_for(device):
    q, k, cache = torch.randn(3, 500, 128, device=device)
    (x, y), (cos, sin) = q.chunk(2, 1), cache.chunk(2, 1)
    # A float64 holds the product of two floats exactly, as a fused multiply-add does.
    expected = torch.cat([x.double() * cos - y * sin, y.double() * cos + x * sin], 1).float()
    positions = torch.arange(500, device=device).expand(3, -1)
    options = [22, 22, 20], 128, 128, True
    compat.triton_ernie45_rope_fused_inplace(q, k, cache, positions, *options, True)
    assert_same_bits(q, expected)


@on("cuda")
def test_ernie_copies_a_cache_from_another_device(device):
    def rotate(q, k, cache, positions):
        options = [22, 22, 20], 128, 128, False
        return compat.triton_ernie45_rope_fused_inplace(q, k, cache.cpu(), positions, *options)

    check_flat_rope(device, rotate, ERNIE_AXES, 128, False, "float32")


@on_each_device
def test_flat_rope_refuses_sizes_that_disagree(device):
    q, k, cache = (torch.ones(3, width, device=device) for width in (32, 16, 16))
    tensors = q, k, cache, torch.zeros(3, 3, dtype=torch.int64, device=device)
    with raises(ValueError, "rope.apply_", "mrope_section", 7):
        compat.triton_mrope_fused(*tensors, [3, 2, 2], 16, 16, False, False, True, None)
    with raises(ValueError, "rope.apply_", "head_size", 24):
        compat.triton_mrope_fused(*tensors, [4, 2, 2], 24, 16, False, False, True, None)
    with raises(ValueError, "rope.apply_", "head_size", 0):
        compat.triton_mrope_fused(*tensors, [4, 2, 2], 0, 16, False, False, True, None)
    with raises(ValueError, "rope.apply_", 12):
        compat.triton_mrope_fused(*tensors, [2, 2, 2], 16, 12, False, False, True, None)
    with raises(ValueError, "triton_mrope_fused", "axis_map"):
        compat.triton_mrope_fused(*tensors, [4, 2, 2], 16, 16, True, True, True, None)
    with pytest.raises(ValueError, match=r"\b3\b.*\b2\b"):
        compat.triton_ernie45_rope_fused_inplace(*tensors, [3, 2, 3], 16, 16, False)
    assert (q == 1).all()


def test_xine_cache(device):
    array = normal((9, 80), "float16")
    cache = torch.nn.Parameter(to_torch(array, device))  # the original turns gradients off
    lengths = torch.tensor([2, 2, 4], device=device)
    assert_same_bits(compat.get_xine_cache(lengths, cache), array[[1, 1, 3]])
    assert_same_bits(compat.get_xine_cache(lengths, cache, True), array[[0, 1, 0, 1, 0, 1, 2, 3]])


def transposed_grid(x, kinds, rows, columns):
    """x [batch, heads, tokens, head_dim], with the first tokens of temporal heads transposed."""
    order = np.arange(x.shape[2])
    order[: rows * columns] = order[: rows * columns].reshape(rows, columns).T.ravel()
    return np.where((kinds != 0)[..., None, None], x[:, :, order], x)


KINDS = np.array([[0, 1, 2], [-1, 0, 1]])
each_grid = pytest.mark.parametrize(
    ("text", "frames", "frame_size", "head_dim"),
    [(0, 3, 35, 64), (22, 3, 35, 80), (24, 3, 35, 96), (5, 4, 3, 7)],
)


@each_grid
@memchecked
@pytest.mark.parametrize("others", ["contiguous", "permuted", "stepped"])
def test_qkv_placement_with_strides_of_its_own_for_each_tensor(
    device, text, frames, frame_size, head_dim, others
):
    shape = (2, 3, text + frames * frame_size, head_dim)
    arena = tight_arena(device, others, "key", "value_out", "query_out")
    arrays = {name: random_bits(shape, "bfloat16") for name in ("query", "key", "value")}
    inputs = [arena.input(name, array) for name, array in arrays.items()]
    outputs = [arena.output(f"{name}_out", shape, "bfloat16") for name in arrays]
    grid = to_torch(KINDS, device), text, frames, frame_size

    assert compat.hunyuan_sparse_head_placement(*inputs, *outputs, *grid) is None
    fresh = compat.ref_hunyuan_sparse_head_placement(*inputs, *grid)
    for array, *results in zip(arrays.values(), outputs, fresh, strict=True):
        for result in results:
            assert_same_bits(result, transposed_grid(array, KINDS, frames, frame_size))
    arena.assert_only_outputs_changed()


@each_grid
def test_hidden_states_placement(device, text, frames, frame_size, head_dim):
    array = random_bits((2, 3, text + frames * frame_size, head_dim), "float16")
    arena = Arena(device, second="permuted")
    states = arena.input("states", array)
    first, second = (arena.output(name, array.shape, "float16") for name in ("first", "second"))
    grid = to_torch(KINDS, device), text, frames, frame_size
    assert compat.hunyuan_hidden_states_placement(states, first, *grid) is first
    assert compat.ref_hunyuan_hidden_states_placement(states, second, *grid) is None
    for result in (first, second):
        assert_same_bits(result, transposed_grid(array, KINDS, frame_size, frames))
    arena.assert_only_outputs_changed()


@each_grid
def test_reordering_in_place(device, text, frames, frame_size, head_dim):
    array = random_bits((2, 3, text + frames * frame_size, head_dim), "bfloat16")
    arena = Arena(device, tensor="padded")
    tensor = arena.in_place("tensor", array)
    sizes = text, frames * frame_size, frames, frame_size
    assert compat.hunyuan_token_reorder_to_token_major(tensor, *sizes) is tensor
    assert_same_bits(tensor, transposed_grid(array, np.ones((2, 3)), frames, frame_size))
    assert compat.hunyuan_token_reorder_to_frame_major(tensor, *sizes) is tensor
    assert_same_bits(tensor, array)
    arena.assert_only_outputs_changed()


@on_each_device
def test_placement_refuses_wrong_lengths_and_working_in_place(device):
    x, kinds = torch.ones(2, 3, 7, 4, device=device), to_torch(KINDS, device)
    with raises(ValueError, "hunyuan_token_reorder_to_token_major", "reorder_len", 5):
        compat.hunyuan_token_reorder_to_token_major(x, 2, 5, 2, 3)
    with raises(ValueError, "video.place", 7):
        compat.ref_hunyuan_sparse_head_placement(x, x, x, kinds, 2, 2, 3)
    with raises(ValueError, "video.restore"):
        compat.hunyuan_hidden_states_placement(x, x, kinds, 1, 2, 3)


def test_known_transformed_scores(device):
    # Blocks of one token cover two columns each, and the last block lies past the columns.
    score = torch.tensor([5.0, 1, 2, 3], device=device).expand(1, 8, 4)
    starts = torch.tensor([0, 6, 8], dtype=torch.int32, device=device)
    result = compat.transform_score(score, 2, 1, 1, starts, starts, 6, 4, 1, 1)
    assert result.dtype == torch.float32
    assert result[0].tolist() == [
        [inf, 5, 2, 3, 3, 0],
        [inf, inf, 2, 3, 3, 0],
        [inf, inf, inf, 3, 3, 0],
        [inf, 5, inf, inf, 3, 0],
        [inf, 5, 2, inf, inf, 0],
        [inf, 5, 2, 3, inf, inf],
        [inf, 5, 2, 3, 3, 0],
        [inf, inf, 2, 3, 3, 0],
    ]


def check_transform_score(
    arena, lengths, columns, sizes=(32, 16, 64), forced=(1, 2), dtype="bfloat16", index="int32"
):
    # Two rows belong to no sequence.
    score = arena.input("score", np.abs(normal((2, sum(lengths) + 2, columns), dtype)))
    starts, longest = offsets(lengths, index), max(lengths)
    cu_seqlens = arena.input("cu_seqlens", starts)
    result = compat.transform_score(
        score, *sizes, cu_seqlens, cu_seqlens, longest, columns, *forced
    )
    exact = reference.topk.transform_score(to_numpy(score), *sizes, starts, longest, *forced)
    assert_same_bits(result, exact.astype(np.float32))
    arena.assert_only_outputs_changed()


@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=4),
    extra_columns=st.just(-1) | st.integers(-9, 9),
    sizes=st.sampled_from([(32, 16, 64), (2, 1, 4), (4, 2, 4), (2, 1, 8), (3, 3, 9), (5, 1, 3)]),
    forced=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dtype=st.sampled_from(FLOATS),
    index=st.sampled_from(INDICES),
    arranged=arrangements(score=READABLE, cu_seqlens=WRITABLE),
)
def test_any_transform_score(device, lengths, extra_columns, sizes, forced, dtype, index, arranged):
    columns = max(max(lengths) // sizes[1] + extra_columns, 0)
    check_transform_score(Arena(device, **arranged), lengths, columns, sizes, forced, dtype, index)


@memchecked
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("arrangement", ["contiguous", "misaligned", "stepped"])
def test_each_transform_score_variant(device, dtype, arrangement):
    for sizes in ((2, 1, 4), (3, 1, 5)):
        arena = tight_arena(device, arrangement, "score")
        check_transform_score(arena, [33, 0, 128], 127, sizes, dtype=dtype)


def test_transform_score_at_model_sizes(device):
    check_transform_score(Arena(device), [2048, 33, 31, 527], 127)


def test_transform_score_counts_a_missing_column_as_zero(device):
    starts = torch.tensor([0, 1], dtype=torch.int32, device=device)
    score = -torch.ones(1, 1, 10, device=device)
    result = compat.transform_score(score, 32, 16, 64, starts, starts, 256, 10, 0, 0)
    assert_same_values(result, [[[inf, -1, 0, 0]]])


@pytest.mark.parametrize(
    ("sizes", "mentions"),
    [((32, 0, 64), [0]), ((24, 16, 64), [24]), ((32, 16, 40), [40]), ((32, 16, 0), ["block_size"])],
)
def test_transform_score_refuses_sizes_that_do_not_divide(sizes, mentions):
    starts = torch.tensor([0, 4], dtype=torch.int32)
    with raises(ValueError, "transform_score", *mentions):
        compat.transform_score(torch.ones(1, 4, 3), *sizes, starts, starts, 4, 3)
