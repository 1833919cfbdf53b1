"""select_indexed. Small integers make every score exact, and many of them ties."""

from dataclasses import replace

import numpy as np
import pytest
from attention_helpers import memchecked_on_every_kernel, on_one_cpu_and_both_gpu_kernels
from example import integers
from helpers import Arena, numpy_dtype, offsets, on_each_device, raises, to_numpy, to_torch

from skiptile import reference, topk

BY_LOGIT = topk.Config(1, 1, block=16, topk=4, init_blocks=0, local_blocks=1, indexer="logit")
BY_RELU = topk.Config(4, 4, block=4, topk=6, init_blocks=0, local_blocks=0, indexer="relu")
CONFIGS = [
    BY_LOGIT,
    BY_RELU,
    replace(BY_LOGIT, init_blocks=1, local_blocks=3),
    replace(BY_RELU, block=12, local_blocks=1, indexer="logit"),
    replace(BY_LOGIT, block=64, topk=2),
    replace(BY_RELU, block=8, init_blocks=1),
]


def sequence(config, queries, tokens, heads=4, head_dim=16, dtype="float16"):
    shapes = (queries, heads, head_dim), (tokens // config.stride, 1, head_dim)
    return [integers(shape, numpy_dtype(dtype), -3, 4) for shape in shapes]


def assert_same(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), expected, strict=True)


def select_on(device, q, k, config, **options):
    def move(x):
        if isinstance(x, tuple):
            return tuple(map(move, x))
        return to_torch(x, device) if isinstance(x, np.ndarray) else x

    moved = {name: move(x) for name, x in options.items()}
    return to_numpy(topk.select_indexed(move(q), move(k), config, **moved))


@memchecked_on_every_kernel
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype"), [(4, 128, "bfloat16"), (16, 256, "float16"), (3, 8, "float16")]
)
def test_a_prompt_matches_the_reference(device, config, heads, head_dim, dtype):
    q, k = sequence(config, 135, 135, heads, head_dim, dtype)
    expected = reference.indexed.select(q, k, config, 135)
    arena = Arena(device, q="transposed", k="misaligned")
    out = arena.output("out", expected.shape, "int32")
    topk.select_indexed(arena.input("q", q), arena.input("k", k), config, out=out)
    assert_same(out, expected)
    arena.assert_only_outputs_changed()


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize(
    "config", [BY_RELU, replace(BY_LOGIT, block=64), replace(BY_LOGIT, block=256, topk=3)]
)
@pytest.mark.parametrize(
    ("heads", "head_dim"), [(1, 64), (3, 128), (4, 256), (16, 128), (24, 64), (64, 256)]
)
def test_a_chunk_with_any_number_of_heads(device, config, heads, head_dim):
    q, k = sequence(config, 300 // heads, 1350, heads, head_dim)
    expected = reference.indexed.select(q, k, config, 1350)
    assert_same(select_on(device, q, k, config, max_seqlen_k=1350), expected)


def test_fp32_on_the_cpu():
    q, k = sequence(BY_LOGIT, 135, 135, dtype="float32")
    assert_same(topk.select_indexed(q, k, BY_LOGIT), reference.indexed.select(q, k, BY_LOGIT, 135))


@memchecked_on_every_kernel
def test_more_runs_than_shared_memory_holds(device):
    q, k = sequence(BY_RELU, 2, 240_002, heads=2, head_dim=8)
    expected = reference.indexed.select(q, k, BY_RELU, 240_002)
    assert_same(select_on(device, q, k, BY_RELU, max_seqlen_k=240_002), expected)


@memchecked_on_every_kernel
@pytest.mark.parametrize("config", [topk.Config.minimax_m3(), topk.Config.qwen4()])
def test_a_preset_takes_2048_keys_and_its_own(device, config):
    q, k = sequence(config, 9, 3001, head_dim=128)
    blocks = select_on(device, q, k, config, max_seqlen_k=3001)
    assert_same(blocks, reference.indexed.select(q, k, config, 3001))
    assert len(blocks) == {"logit": 4, "relu": 1}[config.indexer]
    assert (blocks[:, -1, -1] == 3000 // config.block).all()
    assert blocks.shape[2] * config.block == {"logit": 2048, "relu": 2052}[config.indexer]


@on_each_device
def test_a_finished_run_of_its_own_must_earn_its_place(device):
    q, k = np.ones((2, 1, 8), np.float16), -np.ones((10, 1, 8), np.float16)
    k[3:9] = 1
    blocks = select_on(device, q, k, BY_RELU, max_seqlen_k=41)
    assert blocks.tolist() == [[[3, 4, 5, 6, 7, 8, -1], [3, 4, 5, 6, 7, 8, 10]]]


@on_each_device
def test_negative_scores_keep_their_order_and_nan_is_highest(device):
    q, k = np.ones((1, 1, 8), np.float16), np.full((112, 1, 8), -9, np.float16)
    k[20], k[40], k[50], k[70], k[80:96] = -1, np.nan, -2, -0.0, -np.inf
    assert select_on(device, q, k, BY_LOGIT).tolist() == [[[1, 2, 4, 6]]]


@memchecked_on_every_kernel
@pytest.mark.parametrize("config", CONFIGS)
def test_packed_and_paged_batches_choose_as_each_sequence_does(device, config):
    lengths, page = [147, 0, 3, 62], 24
    parts = [sequence(config, min(length, 3), length) for length in lengths]
    pairs = list(zip(parts, lengths, strict=True))
    expected = [reference.indexed.select(*part, config, length) for part, length in pairs]
    q, k = map(np.concatenate, zip(*parts, strict=True))
    keys = k if config.stride == 1 else (k, offsets([len(own) for _, own in parts]))
    packed = {"cu_seqlens_q": offsets([3, 0, 3, 3]), "cu_seqlens_k": offsets(lengths)}
    blocks = select_on(
        device, np.concatenate([q, q[:1]]), keys, config, max_seqlen_q=3, max_seqlen_k=147, **packed
    )
    assert_same(blocks[:, :-1], np.concatenate(expected, axis=1))
    assert (blocks[:, -1] == -1).all()

    table, rows = np.random.permutation(28).reshape(4, 7), page // config.stride
    pages = np.full((28, rows, 1, 16), np.nan, np.float16)
    for entry, (_, own) in enumerate(parts):
        column, slot = np.divmod(np.arange(len(own)), rows)
        pages[table[entry, column], slot] = own
    new = q.reshape(3, 3, 4, 16)[[0, 0, 1, 2]]
    blocks = select_on(device, new, pages, config, page_table=table, lengths=np.array(lengths))
    expected[1] = np.full_like(expected[0], -1)
    assert_same(blocks, np.concatenate(expected, axis=1))


@memchecked_on_every_kernel
@pytest.mark.parametrize("config", [BY_LOGIT, CONFIGS[2], CONFIGS[4]])
def test_masked_keys_have_no_score_and_blocks_of_them_take_no_place(device, config):
    tokens = 9 * config.block + 6
    q, k = sequence(config, tokens, tokens)
    real = np.random.rand(tokens) < 0.7
    real[: 2 * config.block + 5] = real[6 * config.block : 7 * config.block] = False
    expected = reference.indexed.select(q, k, config, tokens, real)
    k[~real] = np.nan
    assert_same(select_on(device, q, k, config, key_mask=real), expected)
    assert not np.isin(expected, [0, 1, 6]).any()


WHOLE = {"cu_seqlens_q": offsets([40]), "max_seqlen_q": 40}


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [
        ({"config": topk.Config()}, ["indexer"]),
        ({"k": np.zeros((10, 2, 16), np.float16)}, ["k", 2, 1]),
        ({"k": np.zeros((12, 1, 16), np.float16)}, ["max_seqlen_k", 12, 10]),
        ({"k": (np.zeros((10, 1, 16), np.float16), offsets([9]))}, ["offsets", 10]),
        ({"key_mask": np.ones(10, bool)}, ["key_mask", "stride"]),
        ({"lengths": np.ones(1, int)}, ["page_table"]),
        (WHOLE, ["offsets"]),
    ],
)
def test_refused_before_any_write(changes, mentions):
    q, k = sequence(BY_RELU, 40, 40)
    out = np.full((1, 40, 7), 7, np.int32)
    with raises(ValueError, "topk.select_indexed", *mentions):
        topk.select_indexed(**{"q": q, "k": k, "config": BY_RELU, "out": out} | changes)
    assert (out == 7).all()
