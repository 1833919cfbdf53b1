"""flash_attn_func and flash_attn_varlen_func."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import surface
import torch
from drop_in_helpers import assert_flash_result, captured, int32, randn, slopes_for
from helpers import assert_same_bits, offsets, on, on_each_device, raises

from skiptile import compat
from skiptile.compat import flash_attn_func, flash_attn_varlen_func

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.2},
    "window": {"window_size": (9, 4)},
    "causal window": {"causal": True, "window_size": (20, 7)},
    "open left": {"window_size": (-5, 3)},
    "softcap": {"softcap": 1.5},
    "no softcap": {"softcap": -1.0},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)


def test_signatures_are_the_originals():
    assert surface.parameters(flash_attn_func) == f"q, k, v, {SHARED}"
    assert surface.parameters(flash_attn_varlen_func) == (
        "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, "
        f"{SHARED}, block_table=None"
    )
    assert surface.parameters(compat.flash_attn_with_kvcache) == (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    )


@on_each_device
@each_option
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(37, 150, 64), (70, 33, 59)])
def test_a_batch(device, queries, keys, head_dim, options):
    q = randn(device, 2, queries, 6, head_dim)
    k, v = randn(device, 2, keys, 2, 2, head_dim).unbind(2)
    out, lse, probabilities = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    assert out.is_contiguous() and probabilities.shape == (0,)
    for parts in zip(out, lse, q, k, v, strict=True):
        assert_flash_result(*parts, **options)
    assert_same_bits(flash_attn_func(q, k, v, **options, deterministic=True), out)


@on_each_device
@pytest.mark.parametrize("slopes_shape", [(4,), (2, 4)])
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (40, {"causal": True}),
        (170, {"causal": True, "softcap": 2.0}),
        (40, {"window_size": (30, 0)}),
        (1, {}),
    ],
)
def test_alibi(device, slopes_shape, queries, options):
    q, (k, v) = randn(device, 2, queries, 4, 64), randn(device, 2, 2, 150, 2, 64)
    slopes = slopes_for(device, *slopes_shape)
    out, lse, _ = flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)
    for *parts, own in zip(out, lse, q, k, v, slopes.expand(2, 4), strict=True):
        assert_flash_result(*parts, alibi_slopes=own, **options)


def test_the_window_may_be_a_tensor():
    q, k, v = randn("cpu", 3, 1, 20, 2, 16)
    expected = flash_attn_func(q, k, v, window_size=(3, 1))
    assert_same_bits(flash_attn_func(q, k, v, window_size=torch.tensor([3, 1])), expected)


class PackedBatch:
    """Four sequences. With `paged`, their keys lie on shuffled pages of 16."""

    def __init__(self, device, paged, head_dim):
        self.q = randn(device, 60, 4, head_dim)
        self.k, self.v = randn(device, 2, *((24, 16) if paged else (140,)), 2, head_dim)
        self.cu_q = int32(device, offsets([1, 0, 40, 19]))
        self.cu_k = int32(device, offsets([90, 5, 33, 12]))
        self.table = int32(device, np.random.permutation(24).reshape(4, 6)) if paged else None

    def run(self, **options):
        arguments = self.q, self.k, self.v, self.cu_q, self.cu_k, 40, 96
        return flash_attn_varlen_func(
            *arguments, **options, return_attn_probs=True, block_table=self.table
        )[:2]

    def check(self, out, lse, **options):
        spans = zip(pairwise(self.cu_q.tolist()), pairwise(self.cu_k.tolist()), strict=True)
        for entry, ((first, last), (start, end)) in enumerate(spans):
            if self.table is None:
                k, v = self.k[start:end], self.v[start:end]
            else:
                k, v = (x[self.table[entry]].flatten(0, 1)[: end - start] for x in (self.k, self.v))
            rows = slice(first, last)
            assert_flash_result(out[rows], lse[:, rows], self.q[rows], k, v, **options)


@on_each_device
@each_option
@pytest.mark.parametrize(("paged", "head_dim"), [(False, 59), (True, 64), (True, 20)])
def test_a_packed_batch(device, paged, head_dim, options):
    batch = PackedBatch(device, paged, head_dim)
    batch.check(*batch.run(**options), **options)


@on("cuda")
@pytest.mark.parametrize("paged", [False, True])
def test_a_graph_replays_with_other_offsets(device, paged):
    batch = PackedBatch(device, paged, 59)
    graph, result = captured(lambda: batch.run(causal=True))
    batch.cu_q.copy_(int32(device, offsets([30, 10, 0, 20])))
    batch.cu_k.copy_(int32(device, offsets([30, 80, 0, 30])))
    graph.replay()
    batch.check(*result, causal=True)


@pytest.mark.compile
def test_both_compile_to_one_graph():
    batch = PackedBatch("cpu", True, 20)
    q, k, v = randn("cpu", 3, 2, 9, 2, 20)
    slopes = slopes_for("cpu", 2)

    def both():
        return flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes), *batch.run(softcap=2.0)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), both(), rtol=0, atol=0)


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_varlen_func])
@pytest.mark.parametrize(
    ("change", "kind", "mentions"),
    [
        (lambda q: {"dropout_p": 0.1}, ValueError, ["dropout_p", 0.1, "not supported"]),
        (lambda q: {"alibi_slopes": torch.ones(2)}, ValueError, ["alibi_slopes", "not supported"]),
        (lambda q: {"v": q.clone().requires_grad_()}, ValueError, ["v", "gradient"]),
        (lambda q: {"k": q[..., :11]}, ValueError, ["k", 11, 12]),
        (lambda q: {"v": q.repeat_interleave(22, -1)}, ValueError, ["v", 264, 256]),
        (lambda q: {"k": q[0]}, ValueError, ["k", "shape"]),
        (lambda q: {"k": q.float()}, TypeError, ["k", "torch.float32"]),
        (lambda q: {"q": q.double()}, TypeError, ["q", "torch.float64"]),
        (lambda q: {"q": q.numpy()}, TypeError, ["q", "ndarray"]),
        (lambda q: {"v": q.to("meta")}, ValueError, ["v", "meta"]),
        (lambda q: {"window_size": 4}, TypeError, ["window_size", "pair"]),
        (lambda q: {"window_size": (1.5, 0)}, TypeError, ["window_size", 1.5]),
        (lambda q: {"softcap": float("nan")}, ValueError, ["softcap", "nan"]),
        (lambda q: {"softmax_scale": "auto"}, TypeError, ["softmax_scale"]),
    ],
)
def test_refusals(function, change, kind, mentions):
    q, sequences = randn("cpu", 1, 5, 2, 12), {}
    if "cu_seqlens_q" in inspect.signature(function).parameters:
        q, cu_seqlens = q[0], int32("cpu", [0, 5])
        sequences = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
        sequences |= {"max_seqlen_q": 5, "max_seqlen_k": 5}
    with raises(kind, function.__name__, *mentions):
        function(**{"q": q, "k": q, "v": q, **sequences, **change(q)})
