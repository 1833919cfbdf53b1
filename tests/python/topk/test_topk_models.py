"""MiniCPM4's rule, and the heads, blocks and masks that the models with an indexer need."""

import pickle
from dataclasses import replace

import minicpm_oracle
import numpy as np
import pytest
import torch
from attention_helpers import (
    HALVES,
    logit_bound,
    memchecked_on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    with_magnitudes,
)
from helpers import Arena, on, on_each_device, raises, tight_arena, to_numpy, to_torch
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


@on("cuda")
@pytest.mark.parametrize("queries", [1, 70, 2900])
def test_a_gpu_chooses_what_minicpm4_does(device, queries):
    torch.manual_seed(0)
    q, k = (4 * torch.randn(queries, 16, 128)).half(), torch.randn(9000, 1, 128).half()
    expected = minicpm_oracle.chosen_blocks(q[-70:].double(), k.double(), MINICPM4)[0]
    ours, default = (
        topk.select(q.to(device), k.to(device), config)[0, -70:].cpu()
        for config in (topk.Config.minicpm4(), topk.Config())
    )
    # Rounded keys may change a close call.
    assert (~expected.gather(1, ours.long())).sum() <= 2
    assert queries == 1 or (~expected.gather(1, default.long())).sum() > 10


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


@memchecked_on_every_kernel
@pytest.mark.parametrize(
    "config",
    [COARSE, replace(SMALL, coarse=3, kernel=24, pooling="sum"), replace(SMALL, coarse=8)],
)
def test_coarse_sums_in_prefill_and_decode(device, config):
    check_prefill(Batch(config, 200, (40, 319), 0, (1, 129), group=3), Arena(device))
    check_prefill(Batch(config, (2, 2900), (1, 700), head_dim=128), Arena(device))
    for new_tokens in (4, 20):
        check_paged(Pages(config, 319, 0, 129, new_tokens=new_tokens), Arena(device))


@on_each_device
def test_a_logit_far_above_every_coarse_one_is_chosen(device):
    q, k = np.ones((1, 2, 8), np.float16), np.zeros((400, 1, 8), np.float16)
    k[240:256] = 1000
    assert 7 in topk.select(to_torch(q, device), to_torch(k, device), COARSE)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize(
    "lengths", [[250], [299, 300, (3, 299), (70, 280)], [200, 299], [(9, 299)]]
)
def test_each_sequence_below_dense_len_attends_to_every_key(device, lengths):
    batch = Batch(replace(SMALL, dense_len=300), *lengths)
    q, k, v, packed = batch.on(Arena(device))
    result = topk.attention(q, k, v, batch.config, return_lse=True, **packed)
    qkv = batch.q, batch.k, with_magnitudes(batch.v)
    options = {"compressed": tuple(map(to_numpy, topk.compress_keys(k, SMALL, **packed)))}
    exact = reference.topk.attention(*qkv, batch.config, **options, **batch.offsets)
    assert_result(result, exact, batch.logit_bound(batch.k))
    assert (result[0] - topk.attention(q, k, v, SMALL, **packed)).abs().max() > 0.01


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("head_dim", [64, 256])
def test_decode_turns_sparse_at_dense_len(device, head_dim):
    pages = Pages(replace(COARSE, dense_len=300), 299, 300, 0, new_tokens=2, head_dim=head_dim)
    check_paged(pages, Arena(device))


@memchecked_on_every_kernel
@pytest.mark.parametrize(
    ("head_dim", "block", "group", "dtype", "arrangement"),
    [
        (256, 4, 8, "float16", "contiguous"),
        (136, 1, 3, "float16", "misaligned"),
        (256, 48, 33, "bfloat16", "contiguous"),
        (40, 12, 1, "float16", "stepped"),
        (128, 4, 16, "bfloat16", "contiguous"),
    ],
)
def test_wide_heads_and_any_block(device, head_dim, block, group, dtype, arrangement):
    config = topk.Config(block, block, block, topk=3, local_blocks=1)
    options = {"head_dim": head_dim, "group": group, "dtype": dtype}
    arena = tight_arena(device, arrangement, "q", "k", "v", "blocks", "out")
    check_prefill(Batch(config, 30, (20, 203), **options), arena)
    check_paged(Pages(config, 203, 5, page_size=2 * block, **options), Arena(device))


@on_one_cpu_and_both_gpu_kernels
def test_a_prompt_with_wide_heads(device):
    check_prefill(Batch(COARSE, 700, head_dim=256, group=2), Arena(device))


@memchecked_on_every_kernel
@pytest.mark.parametrize("dtype", HALVES)
def test_one_list_of_513_runs_serves_every_kv_head(device, dtype):
    batch = Batch(topk.Config.qwen4(), (5, 2603), head_dim=256, group=8, dtype=dtype)
    runs = np.stack([np.random.permutation(651)[:513] for _ in range(5)])
    runs[0, :9] = runs[0, 9]
    check_attend(batch, runs[None], Arena(device, guard_bytes=0))


@on_each_device
def test_a_list_of_513_whole_blocks(device):
    blocks = np.stack([np.random.permutation(520)[:513] for _ in range(3)])
    check_attend(Batch(SMALL, (3, 520 * 32), head_dim=8), blocks[None], Arena(device))


@memchecked_on_every_kernel
def test_masked_keys_are_never_read(device):
    batch = Batch(SMALL, 90, (9, 150))
    real = np.random.rand(240) < 0.6
    real[:37] = False
    blocks = np.random.randint(-1, 5, (2, 99, 3))
    qkv = batch.q, batch.k, with_magnitudes(batch.v)
    exact = reference.topk.attend(*qkv, blocks, SMALL, key_mask=real, **batch.offsets)
    batch.k[~real] = batch.v[~real] = np.nan
    q, k, v, packed = batch.on(Arena(device))
    options = {"key_mask": to_torch(real, device), "return_lse": True, **packed}
    result = topk.attend(q, k, v, to_torch(blocks, device), SMALL, **options)
    assert_result(result, exact, batch.logit_bound(batch.k))


@memchecked_on_every_kernel
@pytest.mark.parametrize(
    ("config", "head_dim", "share"), [(topk.Config.qwen4(), 256, 0.8), (SMALL, 128, None)]
)
def test_decode_on_lists_is_attend(device, config, head_dim, share):
    pages = Pages(SMALL, 150, 0, 61, new_tokens=3, head_dim=head_dim)
    blocks = np.random.randint(-1, 152 // config.block, (2, 9, 20))
    real = np.random.rand(3, pages.table.shape[1] * pages.page_size) < (share or 1)
    arrays = pages.q, pages.k, pages.v, pages.table, pages.lengths, blocks, real
    q, k, v, table, lengths, lists, mask = (to_torch(x, device) for x in arrays)
    options = {"blocks": lists, "key_mask": mask if share else None, "return_lse": True}
    out, lse = topk.decode(q, topk.PagedCache(k, v, None), table, lengths, config, **options)
    assert not out[1].any()
    for entry, length in ((0, 150), (2, 61)):
        slots, own_lists = pages.slots(entry, 0, length), blocks[:, 3 * entry : 3 * entry + 3]
        own = pages.q[entry], pages.k[slots], with_magnitudes(pages.v[slots]), own_lists
        exact = reference.topk.attend(*own, config, key_mask=real[entry, :length])
        assert_result((out[entry], lse[entry]), exact, logit_bound(own[0][None], own[1], None))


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
