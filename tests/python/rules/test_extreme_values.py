"""Logits too large for a float's last bit, and values that are not finite."""

from dataclasses import replace

import numpy as np
import pytest
from attention_helpers import (
    HALVES,
    assert_attends,
    memchecked_on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    random_qkv,
    with_magnitudes,
)
from helpers import CPU_BACK_ENDS, on, to_numpy, to_torch
from topk_helpers import SMALL, Batch, Pages

from skiptile import attention, reference, topk, video

each_half = pytest.mark.parametrize("dtype", HALVES)
# A scale, and a factor for q. Either can make the logits large.
each_size = pytest.mark.parametrize(
    ("scale", "gain"), [(3e7, 1), (-3e7, 1), (1e20, 1), (7e3, 4096)], ids=str
)
PERIOD = 200


def make_exact_(q, k, gain):
    """Products then have no rounding, and only the keys that repeat after PERIOD are tied."""
    q[...] = np.random.randint(-4, 5, q.shape) * gain
    q[..., 0] = gain
    distinct = np.random.randint(-4, 5, (PERIOD, *k.shape[1:])).astype(np.float32)
    distinct[..., 0] = np.arange(PERIOD)[:, None] / 256
    k[...] = distinct[np.arange(len(k)) % PERIOD]


def on_device(device, *arrays):
    return [to_torch(x, device) for x in arrays]


@on_one_cpu_and_both_gpu_kernels
@each_half
@each_size
@pytest.mark.parametrize("head_dim", [64, 128, 200])
def test_dense_with_huge_logits(device, dtype, scale, gain, head_dim):
    q, k, v = random_qkv(1, 300, 700, 2, 1, head_dim, dtype)
    make_exact_(q, k[0], gain)
    options = {"causal": True, "scale": scale}
    out, lse = attention.dense(*on_device(device, q, k, v), return_lse=True, **options)
    exact = reference.attention.dense(q, k, with_magnitudes(v), **options)
    assert_attends(out, exact.out, largest_logit=0)
    np.testing.assert_allclose(to_numpy(lse), exact.lse, rtol=1e-6)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("start", [-2100, -700, 700])
def test_logits_that_climb_through_every_size(device, start):
    q, k, v = random_qkv(1, 200, 1400, 1, 1, 64)
    q[...], k[...] = np.eye(64)[0], 0
    k[0, :, 0, 0] = start + np.arange(1400)
    k[0, :, 0, 0] = k[0, :, 0, 0].astype(np.float16)
    q, options = np.tile(q, (1, 7, 1, 1)), {"causal": True, "scale": 1.0}
    out = attention.dense(*on_device(device, q, k, v), **options)
    assert_attends(out, reference.attention.dense(q, k, with_magnitudes(v), **options).out, 2100)


@on_one_cpu_and_both_gpu_kernels
@each_size
def test_video_with_huge_logits(device, scale, gain):
    layout = video.Layout(6, 100, 20)
    q, k, v = random_qkv(1, layout.tokens, layout.tokens, 2, 2, 64)
    make_exact_(q, k[0], gain)
    kinds, options = np.array([[0, 1]]), {"layout": layout, "half_width": 128, "scale": scale}
    *tensors, on_kinds = on_device(device, q, k, v, kinds)
    out = video.attention(*tensors, head_kinds=on_kinds, **options)
    exact = reference.video.attention(q, k, with_magnitudes(v), head_kinds=kinds, **options)
    assert_attends(out, exact, largest_logit=0)


@on_one_cpu_and_both_gpu_kernels
@each_half
@each_size
@pytest.mark.parametrize("queries", [2, 900], ids=["split_lists", "prefill"])
def test_topk_with_huge_logits(device, dtype, scale, gain, queries):
    config = replace(SMALL, topk=12)
    batch = Batch(config, (queries, 1500), dtype=dtype, scale=scale)
    make_exact_(batch.q, batch.k, gain)
    compressed = batch.k[:186], np.array([0, 186])
    q, k, v, *given = on_device(device, batch.q, batch.k, batch.v, *compressed)
    scores = reference.topk.selection_scores(
        batch.q, batch.k, config, compressed=compressed, scale=scale
    )
    blocks = reference.topk.choose(scores, config.topk)
    chosen = topk.select(q, k, config, compressed=given, scale=scale)
    np.testing.assert_array_equal(to_numpy(chosen), blocks)
    out = topk.attention(q, k, v, config, compressed=given, scale=scale)
    assert_attends(out, batch.exact(blocks).out, largest_logit=0)


def assert_only_its_readers_are_spoiled(run, batch, key, value):
    """`run()` gives [queries, heads, head_dim] and the blocks, for the one sequence of `batch`."""
    _, blocks = run()
    expected = batch.exact(blocks).out
    batch.v[key, 1, 5] = value
    out, _ = run()
    positions = np.arange(len(batch.k) - len(batch.q), len(batch.k))
    readers = (blocks[1] == key // batch.config.block).any(axis=1) & (positions >= key)
    assert 0 < readers.sum() < len(readers)
    spoiled = np.zeros(out.shape, bool)
    spoiled[readers, out.shape[1] // 2 :, 5] = True
    np.testing.assert_array_equal(~np.isfinite(out), spoiled)
    out[spoiled] = 0
    assert_attends(out, expected * ~np.tile(spoiled, 2), batch.logit_bound(batch.k))


@memchecked_on_every_kernel
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize("key", [77, 203], ids=["dense_part", "sparse_part"])
@pytest.mark.parametrize("whole", [False, True], ids=["attend", "attention"])
def test_a_bad_value_reaches_only_the_tokens_that_attend_to_it(device, value, group, key, whole):
    batch = Batch(SMALL, 330, group=group, scale=-0.1)

    def run():
        q, k, v = on_device(device, batch.q, batch.k, batch.v)
        options = {"config": SMALL, "scale": batch.scale}
        blocks = topk.select(q, k, **options)
        if whole:
            return to_numpy(topk.attention(q, k, v, **options)), to_numpy(blocks)
        shuffled = blocks[..., [2, 0, 3, 0, 1]]
        return to_numpy(topk.attend(q, k, v, shuffled, **options)), to_numpy(blocks)

    assert_only_its_readers_are_spoiled(run, batch, key, value)


@memchecked_on_every_kernel
def test_a_bad_value_in_a_new_token_reaches_no_earlier_one(device):
    batch, pages = Batch(SMALL, (4, 300)), Pages(SMALL, 300, new_tokens=4)
    slots = pages.slots(0, 0, 300)

    def run():
        pages.k[slots], pages.v[slots] = batch.k, batch.v
        cache = pages.cache_on(device)
        q, k, table, lengths = on_device(device, batch.q, batch.k, pages.table, pages.lengths)
        topk.update_compressed_(cache, table, 0 * lengths, lengths, SMALL)
        out = topk.decode(q[None], cache, table, lengths, SMALL)[0]
        return to_numpy(out), to_numpy(topk.select(q, k, SMALL))

    assert_only_its_readers_are_spoiled(run, batch, 298, np.nan)


@on(*CPU_BACK_ENDS)
def test_on_the_cpu_a_later_value_reaches_no_earlier_query(device):
    q, k, v = random_qkv(1, 150, 150, 1, 1, 64, "float32")
    expected = attention.dense(q, k, v, causal=True)
    v[0, 100, 0, 3] = expected[0, 100:, 0, 3] = np.nan
    np.testing.assert_allclose(attention.dense(q, k, v, causal=True), expected, atol=1e-5)
