"""topk.Config and topk.block_scores."""

import dataclasses
from math import inf, nan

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
    offsets,
    on_each_device,
    raises,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, topk
from skiptile.topk import Config

POOLINGS = ["max", "sum"]
each_pooling = pytest.mark.parametrize("pooling", POOLINGS)


def few_forced(pooling="max", **sizes):
    """The default of 33 local blocks would hide every pooled score of a short sequence."""
    return Config(**sizes, init_blocks=1, local_blocks=1, pooling=pooling)


def compressed_keys(config, keys):
    return max((keys - config.kernel) // config.stride + 1, 0)


def check_block_scores(
    arena,
    config,
    queries,
    keys=None,
    *,
    heads=2,
    extra_columns=0,
    dtype="bfloat16",
    index_dtype="int32",
):
    """`queries` and `keys` are lengths: lists for a packed batch, numbers for one sequence."""
    longest = int(np.max(queries if keys is None else keys, initial=0))
    sequences, bounds = {}, {}
    if isinstance(queries, list):
        sequences["cu_seqlens_q"] = offsets(queries, index_dtype)
        bounds["max_seqlen_q"] = max(queries, default=0)
    if isinstance(keys, list):
        sequences["cu_seqlens_k"] = offsets(keys, index_dtype)
    if keys is not None:
        bounds["max_seqlen_k"] = longest

    columns = max(compressed_keys(config, longest) + extra_columns, 0)
    scores = arena.input("scores", normal((heads, int(np.sum(queries)), columns), dtype))
    exact = reference.topk.block_scores(to_numpy(scores), config, **sequences, max_seqlen_k=longest)
    out = arena.output("out", exact.shape, "float32")
    sequences = {name: arena.input(name, array) for name, array in sequences.items()}
    topk.block_scores(scores, config, **sequences, **bounds, out=out)

    if config.pooling == "max":
        assert_same_values(out, exact)
    else:
        total_weight = config.kernel * config.block / config.stride**2
        assert_rounded_once(out, exact, magnitude=4 * total_weight)
    arena.assert_only_outputs_changed()


@pytest.mark.parametrize(
    ("pooling", "pooled"),
    [("max", [128, 2048]), ("sum", [8 + 2 * 112 + 128, 128 + 2 * 1792 + 2048])],
)
def test_known_scores(device, pooling, pooled):
    scores = torch.tensor([[[2.0**j for j in range(19)]]], device=device)
    config = Config(init_blocks=1, local_blocks=2, pooling=pooling)
    result = topk.block_scores(scores, config, max_seqlen_k=320)
    assert result.dtype == torch.float32
    assert result.tolist() == [[[inf, *pooled, inf, inf]]]


def test_blocks_after_the_query_lose_even_if_they_are_init_blocks(device):
    config = Config(kernel=1, stride=1, block=1, topk=4, init_blocks=2, local_blocks=1)
    assert topk.block_scores(torch.full((1, 4, 4), 7.0, device=device), config)[0].tolist() == [
        [inf, -inf, -inf, -inf],
        [inf, inf, -inf, -inf],
        [inf, inf, inf, -inf],
        [inf, inf, 7.0, inf],
    ]


@pytest.mark.parametrize(("pooling", "pooled"), [("max", [-1, -1, 0]), ("sum", [-7, -3, 0])])
def test_missing_columns_are_ignored(device, pooling, pooled):
    config = Config(init_blocks=0, local_blocks=0, pooling=pooling)
    result = topk.block_scores(-torch.ones(1, 1, 5, device=device), config, max_seqlen_k=192)
    assert result.tolist() == [[pooled]]


@each_pooling
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_reach_only_the_blocks_that_cover_them(device, dtype, pooling):
    scores = np.abs(normal((3, 255, 255), dtype))
    for head, special in enumerate([nan, inf, -inf]):
        np.fill_diagonal(scores[head], special)
    config = few_forced(pooling)
    result = topk.block_scores(to_torch(scores, device), config, max_seqlen_k=4096)
    exact = reference.topk.block_scores(scores, config, max_seqlen_k=4096)
    assert_rounded_once(result, exact, magnitude=32)


@st.composite
def configs(draw):
    stride = draw(st.sampled_from([16, 1, 2, 3]))
    usual = st.sampled_from([(2, 4), (2, 2), (2, 8)])
    per_kernel, per_block = draw(usual | st.tuples(st.integers(1, 6), st.integers(1, 9)))
    return Config(
        kernel=stride * per_kernel,
        stride=stride,
        block=stride * per_block,
        init_blocks=draw(st.integers(0, 3)),
        local_blocks=draw(st.integers(0, 3)),
        pooling=draw(st.sampled_from(POOLINGS)),
    )


OPTIONS = st.fixed_dictionaries(
    {
        "heads": st.integers(1, 3),
        "extra_columns": st.just(0) | st.integers(-12, 12),
        "dtype": st.sampled_from(FLOATS),
        "index_dtype": st.sampled_from(INDICES),
    }
)
ARRANGEMENTS = arrangements(
    scores=READABLE, out=WRITABLE, cu_seqlens_q=WRITABLE, cu_seqlens_k=WRITABLE
)


@given(
    config=configs(),
    queries=st.integers(1, 150),
    cached=st.none() | st.integers(0, 400),
    options=OPTIONS,
    arranged=ARRANGEMENTS,
)
def test_one_sequence(device, config, queries, cached, options, arranged):
    keys = None if cached is None else queries + cached * config.stride
    check_block_scores(Arena(device, **arranged), config, queries, keys, **options)


@given(
    config=configs(),
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 200)), min_size=1, max_size=6),
    has_cache=st.booleans(),
    options=OPTIONS,
    arranged=ARRANGEMENTS,
)
def test_packed_sequences(device, config, lengths, has_cache, options, arranged):
    queries = [count for count, _ in lengths]
    keys = [count + cached * config.stride for count, cached in lengths] if has_cache else None
    check_block_scores(Arena(device, **arranged), config, queries, keys, **options)


@memchecked
@each_pooling
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_kernel_variant(device, dtype, pooling):
    for arrangement in ("contiguous", "misaligned", "stepped"):
        for sizes in ({}, {"block": 32}, {"block": 128}, {"kernel": 48, "block": 80}):
            # With no local blocks, the last row reads up to the tensor's last element.
            config = Config(**sizes, init_blocks=0, local_blocks=0, pooling=pooling)
            arena = tight_arena(device, arrangement, "scores", "out")
            check_block_scores(arena, config, [3, 0, 4], [700, 5, 2048], dtype=dtype)
            check_block_scores(arena, config, 5, 1040, dtype=dtype)


@each_pooling
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        pytest.param(1, 129, id="one_query"),
        pytest.param(1, [129], id="one_query_with_key_offsets"),
        pytest.param([33, 31], None, id="33_31"),
        pytest.param([200, 0, 150], None, id="empty_sequence"),
        pytest.param([0, 0, 5, 0], [70, 0, 300, 0], id="keys_without_queries"),
        pytest.param([15, 31, 47, 271], None, id="16n_plus_15"),
        pytest.param(4, 258, id="across_a_block_edge"),
        pytest.param(2100, None, id="prefill"),
        pytest.param(9, 131_072, id="long_rows"),
        pytest.param([1] * 1500, [200 + count % 300 for count in range(1500)], id="decode_batch"),
    ],
)
def test_awkward_lengths(device, queries, keys, pooling):
    check_block_scores(Arena(device), few_forced(pooling), queries, keys)


@pytest.mark.parametrize(
    "config",
    [
        Config(),
        Config(topk=16, local_blocks=2, pooling="sum"),
        few_forced("max", kernel=2, stride=1, block=5000),
        few_forced("max", kernel=5000, stride=1, block=512),
    ],
    ids=["minicpm4", "nsa", "wide_block", "wide_kernel"],
)
def test_presets_and_wide_windows(device, config):
    check_block_scores(Arena(device), config, 10, 16_390)


@each_pooling
def test_chunks_and_single_tokens_score_as_in_a_whole_prefill(device, pooling):
    config = few_forced(pooling)
    scores = to_torch(normal((2, 600, 36), "bfloat16"), device)
    whole = topk.block_scores(scores, config)
    for start, end in ((0, 100), (100, 450), (511, 512), (512, 513)):
        chunk = topk.block_scores(scores[:, start:end], config, max_seqlen_k=end)
        assert_same_bits(chunk, whole[:, start:end, : -(-end // 64)])


def test_rows_outside_every_sequence_are_zeros(device):
    scores, config = normal((2, 300, 17), "float32"), few_forced()
    starts = np.array([3, 40, 290], np.int32)
    out = torch.full((2, 300, 5), nan, device=device)
    sequences = {"cu_seqlens_q": to_torch(starts, device), "max_seqlen_q": 300}
    topk.block_scores(to_torch(scores, device), config, **sequences, out=out)
    assert not out[:, :3].any()
    assert not out[:, 290:].any()
    expected = reference.topk.block_scores(scores, config, cu_seqlens_q=starts, max_seqlen_k=300)
    assert_same_values(out, expected)


def test_config_defaults_to_the_paper():
    assert dataclasses.astuple(Config()) == (32, 16, 64, 96, 1, 33, "max", 1, 0, None)


@pytest.mark.parametrize(
    ("fields", "kind", "mentions"),
    [
        ({"kernel": 24}, ValueError, ["kernel", 24, 16]),
        ({"block": 40}, ValueError, ["block", 40, 16]),
        ({"stride": 0}, ValueError, ["stride", 0]),
        ({"topk": 33}, ValueError, ["topk", 33]),
        ({"local_blocks": -1}, ValueError, ["local_blocks", -1]),
        ({"pooling": "mean"}, ValueError, ["pooling", "mean"]),
        ({"block": 64.0}, TypeError, ["block"]),
    ],
)
def test_config_refuses(fields, kind, mentions):
    with raises(kind, "topk.Config", *mentions):
        Config(**fields)


@on_each_device
@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"max_seqlen_k": 9}, [9, 10]),
        ({"max_seqlen_q": 9}, [9, 10]),
        ({"max_seqlen_k": -1}, ["max_seqlen_k", -1]),
        ({"cu_seqlens_q": [0, 10]}, ["max_seqlen_q"]),
        ({"cu_seqlens_k": [0, 10]}, ["max_seqlen_k"]),
        ({"cu_seqlens_q": [], "max_seqlen_q": 10}, ["cu_seqlens_q"]),
        ({"cu_seqlens_k": [0, 10, 20], "max_seqlen_k": 10}, ["cu_seqlens_k", 3]),
    ],
)
def test_sequences_that_cannot_be_are_refused_at_once(device, options, mentions):
    def as_argument(value):
        is_offsets = isinstance(value, list)
        return torch.tensor(value, dtype=torch.int32, device=device) if is_offsets else value

    options = {name: as_argument(value) for name, value in options.items()}
    with raises(ValueError, "topk.block_scores", *mentions):
        topk.block_scores(torch.ones(1, 10, 3, device=device), Config(), **options)


def test_config_must_be_a_config():
    with raises(TypeError, "topk.block_scores", "config"):
        topk.block_scores(torch.ones(1, 10, 3), {"block": 64})
