"""select_indexed. Small integers make every score exact, and many of them ties."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from example import integers
from helpers import CPU_BACK_ENDS, Arena, numpy_dtype, offsets, on, raises, to_numpy

from skiptile import reference, topk

BY_LOGIT = topk.Config(1, 1, block=16, topk=4, init_blocks=0, local_blocks=1, indexer="logit")
BY_RELU = topk.Config(4, 4, block=4, topk=6, init_blocks=0, local_blocks=0, indexer="relu")
CONFIGS = [
    BY_LOGIT,
    BY_RELU,
    replace(BY_LOGIT, init_blocks=1, local_blocks=3),
    replace(BY_RELU, block=12, local_blocks=1, indexer="logit"),
]


def sequence(config, queries, tokens, heads=4, head_dim=16, dtype="float32"):
    shapes = (queries, heads, head_dim), (tokens // config.stride, 1, head_dim)
    return [integers(shape, numpy_dtype(dtype), -3, 4) for shape in shapes]


def assert_same(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), expected, strict=True)


@on(*CPU_BACK_ENDS)
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype"), [(4, 128, "bfloat16"), (16, 256, "float16"), (3, 8, "float32")]
)
def test_a_prompt_matches_the_reference(device, config, heads, head_dim, dtype):
    q, k = sequence(config, 135, 135, heads, head_dim, dtype)
    expected = reference.indexed.select(q, k, config, 135)
    arena = Arena(device, q="transposed", k="misaligned")
    out = arena.output("out", expected.shape, "int32")
    topk.select_indexed(arena.input("q", q), arena.input("k", k), config, out=out)
    assert_same(out, expected)
    arena.assert_only_outputs_changed()


@pytest.mark.parametrize("config", [topk.Config.minimax_m3(), topk.Config.qwen4()])
def test_a_preset_takes_2048_keys_and_its_own(config):
    q, k = sequence(config, 9, 3001)
    blocks = topk.select_indexed(q, k, config, max_seqlen_k=3001)
    assert_same(blocks, reference.indexed.select(q, k, config, 3001))
    assert len(blocks) == {"logit": 4, "relu": 1}[config.indexer]
    assert (blocks[:, -1, -1] == 3000 // config.block).all()
    assert blocks.shape[2] * config.block == {"logit": 2048, "relu": 2052}[config.indexer]


def test_a_finished_run_of_its_own_must_earn_its_place():
    q, k = np.ones((2, 1, 8), np.float32), -np.ones((10, 1, 8), np.float32)
    k[3:9] = 1
    blocks = topk.select_indexed(q, k, BY_RELU, max_seqlen_k=41)
    assert blocks.tolist() == [[[3, 4, 5, 6, 7, 8, -1], [3, 4, 5, 6, 7, 8, 10]]]


def test_negative_scores_keep_their_order_and_nan_is_highest():
    q, k = np.ones((1, 1, 8), np.float32), np.full((112, 1, 8), -9, np.float32)
    k[20], k[40], k[50], k[70], k[80:96] = -1, np.nan, -2, -0.0, -np.inf
    assert topk.select_indexed(q, k, BY_LOGIT).tolist() == [[[1, 2, 4, 6]]]


@pytest.mark.parametrize("config", CONFIGS)
def test_packed_and_paged_batches_choose_as_each_sequence_does(config):
    lengths, page = [147, 0, 3, 62], 24
    parts = [sequence(config, min(length, 3), length) for length in lengths]
    pairs = list(zip(parts, lengths, strict=True))
    expected = [reference.indexed.select(*part, config, length) for part, length in pairs]
    q, k = map(np.concatenate, zip(*parts, strict=True))
    keys = k if config.stride == 1 else (k, offsets([len(own) for _, own in parts]))
    packed = {"cu_seqlens_q": offsets([3, 0, 3, 3]), "cu_seqlens_k": offsets(lengths)}
    blocks = topk.select_indexed(
        np.concatenate([q, q[:1]]), keys, config, max_seqlen_q=3, max_seqlen_k=147, **packed
    )
    assert_same(blocks[:, :-1], np.concatenate(expected, axis=1))
    assert (blocks[:, -1] == -1).all()

    table, rows = np.random.permutation(28).reshape(4, 7), page // config.stride
    pages = np.full((28, rows, 1, 16), np.nan, np.float32)
    for entry, (_, own) in enumerate(parts):
        column, slot = np.divmod(np.arange(len(own)), rows)
        pages[table[entry, column], slot] = own
    new = q.reshape(3, 3, 4, 16)[[0, 0, 1, 2]]
    blocks = topk.select_indexed(new, pages, config, page_table=table, lengths=np.array(lengths))
    expected[1] = np.full_like(expected[0], -1)
    assert_same(blocks, np.concatenate(expected, axis=1))


@pytest.mark.parametrize("config", [BY_LOGIT, CONFIGS[2]])
def test_masked_keys_have_no_score_and_blocks_of_them_take_no_place(config):
    q, k = sequence(config, 150, 150)
    real = np.random.rand(150) < 0.7
    real[:37] = real[96:112] = False
    expected = reference.indexed.select(q, k, config, 150, real)
    k[~real] = np.nan
    assert_same(topk.select_indexed(q, k, config, key_mask=real), expected)
    assert not np.isin(expected, [0, 1, 6]).any()


WHOLE = {"cu_seqlens_q": offsets([40]), "max_seqlen_q": 40}


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [
        ({"config": topk.Config()}, ["indexer"]),
        ({"k": np.zeros((10, 2, 16), np.float32)}, ["k", 2, 1]),
        ({"k": np.zeros((12, 1, 16), np.float32)}, ["max_seqlen_k", 12, 10]),
        ({"k": (np.zeros((10, 1, 16), np.float32), offsets([9]))}, ["offsets", 10]),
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


@on("cuda")
def test_a_gpu_is_refused(device):
    q = torch.zeros(8, 1, 16, dtype=torch.float16, device=device)
    with raises(ValueError, "topk.select_indexed", "GPU"):
        topk.select_indexed(q, q, BY_LOGIT)
