"""Top-k block attention at full lengths on a GPU, held to the reference on sampled rows."""

import numpy as np
import pytest
import torch
from attention_helpers import assert_rows_within_an_ulp, logit_bound, peak_bytes
from helpers import assert_rounded_once, offsets, on, to_numpy, to_torch
from topk_helpers import assert_selects

from skiptile import reference, topk
from skiptile._tools.models import MINICPM4, MINIMAX_M3, NSA, QWEN4, TopkModel

pytestmark = on("cuda")

WORKSPACE_LIMIT = 512 << 20
FEW_HEADS = TopkModel("few heads", 2, 1, 64, topk.Config(topk=256))


def random_qkv(model, queries, keys):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    torch.manual_seed(0)
    return [
        torch.randn(rows, heads, model.head_dim, dtype=torch.bfloat16, device="cuda")
        for rows, heads in ((queries, model.heads), (keys, model.kv_heads), (keys, model.kv_heads))
    ]


class LastGroup:
    """The reference for the last kv head, whose offsets are the largest, on some rows."""

    def __init__(self, model, q, k, v, compressed, rows, **cu_seqlens):
        self.config, self.heads = model.config, slice(-(model.heads // model.kv_heads), None)
        sampled = to_numpy(q[rows, self.heads])
        self.q = np.zeros((len(q), *sampled.shape[1:]), sampled.dtype)  # other rows stay unmapped
        self.q[rows] = sampled
        self.k, self.v, means = (to_numpy(x[:, -1:]) for x in (k, v, compressed[0]))
        self.options = {"rows": rows, **cu_seqlens}
        self.scores = reference.topk.selection_scores(
            self.q, self.k, self.config, compressed=(means, to_numpy(compressed[1])), **self.options
        )
        self.largest_logit = logit_bound(sampled[None], means, None)
        (close,) = reference.topk.close_calls(self.scores, self.config.topk, self.largest_logit)
        self.sure = ~close
        assert self.sure.mean() >= 0.25

    def attend(self, blocks):
        return reference.topk.attend(
            self.q, self.k, self.v, blocks, self.config, **self.options
        ).out


def assert_every_list_is_well_formed(blocks, lengths, config):
    own = torch.cat([torch.arange(n, device=blocks.device) for n in lengths]) // config.block
    used = torch.arange(config.topk, device=blocks.device) <= own[:, None]
    assert ((blocks == -1) != used).all()
    assert ((blocks[..., 1:] > blocks[..., :-1]) == used[:, 1:]).all()
    assert (blocks[..., 0] == 0).all()
    assert (blocks.amax(dim=2) == own).all()


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (MINICPM4, [131072]),
        (NSA, [131072]),
        (NSA, [70001, 0, 33, 61038]),
        (FEW_HEADS, [2**20 + 15]),
    ],
    ids=["minicpm4_128k", "nsa_128k", "nsa_packed", "1M"],
)
def test_prefill(device, model, lengths):
    config, total, starts = model.config, sum(lengths), offsets(lengths)
    q, k, v = random_qkv(model, total, total)
    cu_seqlens, packed = {}, {}
    if len(lengths) > 1:
        cu_seqlens = {"cu_seqlens_q": starts}
        packed = {"cu_seqlens_q": to_torch(starts, device), "max_seqlen_q": max(lengths)}
    edges = [*starts, config.topk * config.block, total // 2 // 4096 * 4096]
    beside = np.add.outer(edges, [-1, 0]).ravel() % total
    rows = np.unique([*beside, *np.random.randint(0, total, 14)]).tolist()

    compressed = topk.compress_keys(k, config, **packed)
    last_windows = lengths[-1] // config.stride * config.stride - 20 * config.stride
    means, _ = reference.topk.compress_keys(to_numpy(k[starts[-2] + last_windows :]), config)
    assert_rounded_once(compressed[0][: compressed[1][-1]][-len(means) :], means, magnitude=4)

    group = LastGroup(model, q, k, v, compressed, rows, **cu_seqlens)
    blocks = topk.select(q, k, config, **packed)
    assert_every_list_is_well_formed(blocks, lengths, config)
    assert_selects(blocks[-1:, rows], group.scores, group.largest_logit)
    exact = group.attend(to_numpy(blocks[-1:, rows]))
    in_steps = topk.attend(q, k, v, blocks, config, **packed)
    assert_rows_within_an_ulp(in_steps[rows, group.heads], exact)

    out = torch.full_like(q, torch.nan)
    workspace = peak_bytes(lambda: topk.attention(q, k, v, config, out=out, **packed))
    assert total > 131072 or workspace < WORKSPACE_LIMIT
    assert_rows_within_an_ulp(out[rows, group.heads][group.sure], exact[group.sure])
    # On all rows the two routes agree, but for the odd close call.
    sizes = torch.linalg.vector_norm(out, dim=2)
    agree = torch.linalg.vector_norm(out.sub_(in_steps), dim=2) <= 2**-6 * sizes
    assert sizes.isfinite().all()
    assert (~agree).float().mean() < 2e-3


@pytest.mark.parametrize(
    ("model", "length"), [(MINICPM4, 131072), (FEW_HEADS, 2_000_000)], ids=["128k", "2M"]
)
def test_decode(device, model, length):
    config, page_size, new_tokens = model.config, 64, 8
    q, k, v = random_qkv(model, new_tokens, length)
    order = torch.randperm(length // page_size, device=device)
    paged_k, paged_v = (x.unflatten(0, (-1, page_size))[order.argsort()] for x in (k, v))
    stale = torch.full_like(paged_k[:, :: config.stride], torch.nan)
    cache, lengths = topk.PagedCache(paged_k, paged_v, stale), torch.tensor([length], device=device)
    topk.update_compressed_(cache, order[None], 0 * lengths, lengths, config)
    compressed = topk.compress_keys(k, config)
    assert torch.equal(cache.compressed[order].flatten(0, 1)[1:], compressed[0])

    out = topk.decode(q[None], cache, order[None], lengths, config)[0]
    group = LastGroup(model, q, k, v, compressed, list(range(new_tokens)))
    exact = group.attend(reference.topk.choose(group.scores, config.topk))
    assert_rows_within_an_ulp(out[:, group.heads][group.sure], exact[group.sure])


def test_minicpm4s_own_rule_on_both_routes(device):
    config, (q, k, v) = topk.Config.minicpm4(), random_qkv(MINICPM4, 40000, 40000)
    blocks = topk.select(q, k, config)
    assert_every_list_is_well_formed(blocks, [40000], config)
    for end in (7000, 15360, 15361, 40000):
        on_cpu = topk.select(q[end - 4 : end].cpu(), k[:end].cpu(), config)
        assert torch.isin(blocks[0, end - 1].cpu(), on_cpu[0, -1]).sum() >= config.topk - 1
    whole, in_steps = topk.attention(q, k, v, config), topk.attend(q, k, v, blocks, config)
    assert ((whole - in_steps).norm(dim=2) > 2**-6 * in_steps.norm(dim=2)).float().mean() < 2e-3


def test_nsa_matches_the_cpu(device):
    q, k, v = random_qkv(NSA, 70001, 70001)
    means = [topk.compress_keys(x, NSA.config)[0] for x in (k, v)]
    gates = torch.rand_like(q[..., :3])
    out = topk.nsa(q, k, v, *means, gates, NSA.config)
    assert out.isfinite().all()
    for end in (20, 1100, 33333, 70001):
        rows, windows = slice(end - 4, end), max((end - 16) // 16, 0)
        tensors = q[rows], k[:end], v[:end], *(x[:windows] for x in means), gates[rows]
        expected = topk.nsa(*(x.cpu().float() for x in tensors), NSA.config)
        errors = (out[rows].cpu() - expected).norm(dim=2) / expected.norm(dim=2)
        assert (errors < 2**-7).float().mean() > 0.8  # but for close calls


@pytest.mark.parametrize(("model", "heads"), [(MINIMAX_M3, 4), (QWEN4, 16), (QWEN4, 4)])
def test_an_indexer_matches_the_cpu(device, model, heads):
    config, tokens = model.config, 110_003
    q, k, v = random_qkv(model, tokens, tokens)
    index_q, index_k = (
        torch.randint(-3, 4, (*rows, model.head_dim), dtype=q.dtype, device=device)
        for rows in ((tokens, heads), (tokens // config.stride, 1))
    )
    blocks = topk.select_indexed(index_q, index_k, config)
    out = topk.attend(q, k, v, blocks, config)
    for end in (7, 2052, 2200, 50001, 97000, tokens):
        rows = slice(end - 5, end)
        own = index_q[rows].cpu(), index_k[: end // config.stride].cpu()
        lists = topk.select_indexed(*own, config, max_seqlen_k=end)
        assert torch.equal(blocks[:, rows].cpu(), lists)
        qkv = (x.cpu().float() for x in (q[rows], k[:end], v[:end]))
        assert_rows_within_an_ulp(out[rows], to_numpy(topk.attend(*qkv, lists, config)))
