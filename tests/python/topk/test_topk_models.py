"""MiniCPM4's rule, and the heads, blocks and masks that the models with an indexer need."""

import pickle
from dataclasses import replace

import minicpm_oracle
import numpy as np
import pytest
import torch
from attention_helpers import with_magnitudes
from helpers import CPU_BACK_ENDS, Arena, on, raises, to_torch
from topk_helpers import (
    SMALL,
    Batch,
    Pages,
    assert_result,
    check_attend,
    check_paged,
    check_prefill,
)

from skiptile import reference, topk

on_each_isa = on(*CPU_BACK_ENDS)
# From the configuration that the model's makers publish.
MINICPM4 = {"kernel_size": 32, "kernel_stride": 16, "init_blocks": 1, "block_size": 64}
MINICPM4 |= {"window_size": 2048, "topk": 64}
COARSE = replace(SMALL, coarse=4)


def test_the_preset_chooses_what_minicpm4_does_and_the_default_does_not():
    torch.manual_seed(0)
    q, k = 4 * torch.randn(70, 16, 32), torch.randn(9000, 1, 32)
    expected = minicpm_oracle.chosen_blocks(q.double(), k.double(), MINICPM4)
    expected = expected.nonzero()[:, 2].view(1, 70, 96).int()
    assert torch.equal(topk.select(q, k, topk.Config.minicpm4()), expected)
    assert not torch.equal(topk.select(q, k, topk.Config()), expected)


@pytest.mark.parametrize("keys", [8191, 8192])
def test_the_preset_is_dense_below_8192_keys(keys):
    torch.manual_seed(0)
    q, (k, v) = 2 * torch.randn(70, 2, 16), torch.randn(2, keys, 1, 16)
    expected, other = (
        minicpm_oracle.attention(q, k, v, MINICPM4, is_sparse)
        for is_sparse in (keys >= 8192, keys < 8192)
    )
    torch.testing.assert_close(topk.attention(q, k, v, topk.Config.minicpm4()), expected)
    assert (expected - other).abs().max() > 0.01


@on_each_isa
@pytest.mark.parametrize(
    "config",
    [COARSE, replace(SMALL, coarse=3, kernel=24, pooling="sum"), replace(SMALL, coarse=8)],
)
def test_coarse_sums_in_prefill_and_decode(device, config):
    check_prefill(Batch(config, 200, (40, 319), 0, (1, 129), group=3), Arena(device))
    check_paged(Pages(config, 319, 0, 129, new_tokens=4), Arena(device))


def test_a_logit_far_above_every_coarse_one_is_chosen():
    q, k = np.ones((1, 2, 8), np.float32), np.zeros((400, 1, 8), np.float32)
    k[240:256] = 1000
    assert 7 in topk.select(q, k, COARSE)


@pytest.mark.parametrize("lengths", [[250], [299, 300, (3, 299), (70, 280)], [200, 299]])
def test_each_sequence_below_dense_len_attends_to_every_key(lengths):
    batch = Batch(replace(SMALL, dense_len=300), *lengths, dtype="float32")
    q, k, v, packed = batch.on(Arena("cpu"))
    result = topk.attention(q, k, v, batch.config, return_lse=True, **packed)
    qkv = batch.q, batch.k, with_magnitudes(batch.v)
    exact = reference.topk.attention(*qkv, batch.config, **batch.offsets)
    assert_result(result, exact, batch.logit_bound(batch.k))
    assert (result[0] - topk.attention(q, k, v, SMALL, **packed)).abs().max() > 0.01


def test_decode_turns_sparse_at_dense_len():
    check_paged(Pages(replace(COARSE, dense_len=300), 299, 300, 0, new_tokens=2), Arena("cpu"))


@on_each_isa
@pytest.mark.parametrize(("head_dim", "block"), [(256, 4), (136, 1), (256, 48)])
def test_wide_heads_and_any_block(device, head_dim, block):
    config = topk.Config(block, block, block, topk=3, local_blocks=1)
    check_prefill(Batch(config, 30, (20, 203), head_dim=head_dim, group=8), Arena(device))
    check_paged(Pages(config, 203, 5, page_size=2 * block, head_dim=head_dim), Arena(device))


def test_one_list_of_513_runs_serves_every_kv_head():
    batch = Batch(topk.Config.qwen4(), (5, 2603), head_dim=256, group=8)
    runs = np.stack([np.random.permutation(651)[:513] for _ in range(5)])
    check_attend(batch, runs[None], Arena("cpu"))


def test_masked_keys_are_never_read():
    batch = Batch(SMALL, 90, (9, 150))
    real = np.random.rand(240) < 0.6
    real[:37] = False
    blocks = np.random.randint(-1, 5, (2, 99, 3))
    qkv = batch.q, batch.k, with_magnitudes(batch.v)
    exact = reference.topk.attend(*qkv, blocks, SMALL, key_mask=real, **batch.offsets)
    batch.k[~real] = batch.v[~real] = np.nan
    options = {"key_mask": real, "return_lse": True, **batch.offsets, **batch.limits}
    result = topk.attend(batch.q, batch.k, batch.v, blocks, SMALL, **options)
    assert_result(result, exact, batch.logit_bound(batch.k))


def test_decode_on_lists_is_attend():
    pages, config = Pages(SMALL, 150, 0, 61, new_tokens=3, head_dim=256), topk.Config.qwen4()
    blocks = np.random.randint(-1, 38, (2, 9, 20))
    real = np.random.rand(3, pages.table.shape[1] * pages.page_size) < 0.8
    arguments = pages.q, topk.PagedCache(pages.k, pages.v, None), pages.table, pages.lengths, config
    out = topk.decode(*arguments, blocks=blocks, key_mask=real)
    assert not out[1].any()
    for entry, length in ((0, 150), (2, 61)):
        slots, lists = pages.slots(entry, 0, length), blocks[:, 3 * entry : 3 * entry + 3]
        own = pages.q[entry], pages.k[slots], pages.v[slots], lists
        expected = topk.attend(*own, config, key_mask=real[entry, :length], max_seqlen_k=152)
        np.testing.assert_array_equal(out[entry], expected)

    blocks[1, 8, 2] = 48
    with raises(ValueError, "topk.decode", "blocks", 48):
        topk.decode(*arguments, blocks=blocks)


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"coarse": 0}, "coarse"),
        ({"coarse": 9}, 144),
        ({"dense_len": -1}, "dense_len"),
        ({"indexer": "max"}, "indexer"),
        ({"indexer": "relu"}, "kernel"),
        ({"indexer": "relu", "kernel": 8, "dense_len": 1}, "dense_len"),
    ],
)
def test_a_bad_config_is_refused(changes, mention):
    with raises(ValueError, "topk.Config", mention):
        replace(SMALL, **changes)


def test_a_config_and_a_graph_of_the_first_release_still_run():
    fields = {name: getattr(SMALL, name) for name in list(vars(SMALL))[:7]}
    stored = b"cskiptile.topk\nConfig\n)\x81" + pickle.dumps(fields, 0)[:-1] + b"b."
    assert pickle.loads(stored) == SMALL

    batch = Batch(SMALL, 200)
    q, k, out = to_torch(batch.q), to_torch(batch.k), torch.empty(2, 200, 4, dtype=torch.int32)
    packing = None, None, 200, 200, [16, 8, 32, 4, 1, 1, 0]
    torch.ops.skiptile.topk_select(q, k, None, None, out, None, *packing)
    assert torch.equal(out, topk.select(q, k, SMALL))
