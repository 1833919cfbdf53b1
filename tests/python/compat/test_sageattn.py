"""sageattn, against the engine's 8 bits and against PyTorch in float64."""

import pytest
import torch
from drop_in_helpers import captured, randn
from helpers import assert_same_bits, on, on_each_device, raises

from skiptile import attention
from skiptile.compat import sageattn

OPERATION = "sageattn"
ERROR_ON_NOISE = 0.06
each_layout = pytest.mark.parametrize("layout", ["HND", "NHD"])


def qkv(device, queries=200, keys=200, head_dim=64):
    """With heads first, and two query heads for each of k's."""
    return randn(device, 2, 4, queries, head_dim), *randn(device, 2, 2, 2, keys, head_dim)


def assert_near_pytorch(out, lse, q, k, v, mask=None, is_causal=False, scale=None):
    q, k, v = (x.cpu().double().repeat_interleave(4 // x.shape[1], 1) for x in (q, k, v))
    logits = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if mask is not None:
        logits += mask.cpu().double().log() if mask.dtype == torch.bool else mask.cpu()
    if is_causal:
        logits += torch.ones(logits.shape[2:]).tril().log()
    exact = logits.softmax(-1) @ v
    assert (out.shape, lse.dtype) == (exact.shape, torch.float32)
    assert (out.cpu() - exact).norm() < ERROR_ON_NOISE * exact.norm()
    torch.testing.assert_close(lse.cpu().double(), logits.logsumexp(-1), rtol=0, atol=0.1)


@on_each_device
@each_layout
@pytest.mark.parametrize("is_causal", [False, True])
def test_it_is_the_engine_in_8_bits_and_copies_nothing(device, layout, is_causal, monkeypatch):
    def swapped(x):
        return x.transpose(1, 2) if layout == "HND" else x

    tensors = randn(device, 2, 200, 8, 64).split([4, 2, 2], dim=2)
    dense, seen = attention.dense, []
    expected = dense(*tensors, causal=is_causal, scale=0.1, precision="int8", return_lse=True)
    monkeypatch.setattr(
        attention, "dense", lambda *x, **o: seen.extend([*x, o["out"]]) or dense(*x, **o)
    )
    out, lse = sageattn(*map(swapped, tensors), layout, is_causal, 0.1, True)
    assert out.is_contiguous()
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in (*tensors, out)]
    assert_same_bits(swapped(out), expected[0])
    assert_same_bits(lse, expected[1])
    assert not torch.equal(expected[0], dense(*tensors, causal=is_causal, scale=0.1))


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (1, 40), (150, 333), (333, 150)])
def test_the_causal_mask_starts_at_the_first_key(device, queries, keys):
    tensors = qkv(device, queries, keys)
    assert_near_pytorch(*sageattn(*tensors, is_causal=True, return_lse=True), *tensors, None, True)


@on_each_device
@each_layout
@pytest.mark.parametrize("head_dim", [20, 96, 256])
def test_head_sizes_and_a_log_sum_exp_that_counts_the_mean_key(device, layout, head_dim):
    q, k, v = qkv(device, 70, 130, head_dim)
    k += 2
    given = [x if layout == "HND" else x.transpose(1, 2) for x in (q, k, v)]
    out, lse = sageattn(*given, tensor_layout=layout, return_lse=True)
    assert out.is_contiguous()
    assert_near_pytorch(out if layout == "HND" else out.transpose(1, 2), lse, q, k, v)


@on_each_device
@pytest.mark.parametrize("shape", [(2, 1, 1, 200), (200, 200), (1, 4, 200, 200)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_pytorchs_keywords_have_pytorchs_meaning(device, shape, is_boolean):
    tensors, mask = qkv(device), randn(device, *shape)
    mask = mask > -0.5 if is_boolean else mask
    options = {"attn_mask": mask, "dropout_p": 0.0, "scale": 0.08, "enable_gqa": True}
    results = sageattn(*tensors, return_lse=True, **options)
    assert_near_pytorch(*results, *tensors, mask, scale=0.08)


def test_tuning_and_arguments_that_are_none_change_nothing():
    tensors = qkv("cpu")
    tuning = {"smooth_k": False, "smooth_v": True, "qk_quant_gran": "per_warp"}
    tuning |= {"pv_accum_dtype": "fp32+fp16", "quantization_backend": "cuda", "window_size": None}
    out = sageattn(*tensors, sm_scale=0.125, scale=0.125, attn_mask=None, **tuning)
    assert_same_bits(out, sageattn(*tensors))


@pytest.mark.parametrize(
    ("kind", "mention", "change"),
    [
        (ValueError, "dropout_p", {"dropout_p": 0.1}),
        (ValueError, "window_size", {"window_size": (8, 0)}),
        (ValueError, "causal", {"causal": True}),
        (ValueError, "BHSD", {"tensor_layout": "BHSD"}),
        (TypeError, "attn_mask", {"tensor_layout": torch.ones(6, 6)}),
        (ValueError, "agree", {"sm_scale": 0.1, "scale": 0.2}),
        (ValueError, "sm_scale", {"sm_scale": float("nan")}),
        (ValueError, "attn_mask", {"attn_mask": torch.ones(3, 6).bool()}),
        (ValueError, "q", {"q": torch.ones(4, 6, 8)}),
        (ValueError, "k", {"k": torch.ones(2, 4, 6, 8)}),
        (ValueError, "v", {"v": torch.ones(1, 4, 5, 8)}),
        (ValueError, "divide", dict.fromkeys("kv", torch.ones(1, 3, 6, 8))),
        (ValueError, 264, dict.fromkeys("qkv", torch.ones(1, 4, 6, 264))),
        (TypeError, "torch.float16", {"v": torch.ones(1, 4, 6, 8).half()}),
        (ValueError, "gradient", {"q": torch.ones(1, 4, 6, 8, requires_grad=True)}),
    ],
)
def test_refusals(kind, mention, change):
    with raises(kind, OPERATION, mention):
        sageattn(**dict.fromkeys("qkv", torch.ones(1, 4, 6, 8)) | change)


@on_each_device
@pytest.mark.compile
def test_it_compiles(device):
    tensors, options = qkv(device), {"is_causal": True, "return_lse": True, "smooth_k": True}
    compiled = torch.compile(sageattn, fullgraph=True, backend="aot_eager")
    for pair in zip(compiled(*tensors, **options), sageattn(*tensors, **options), strict=True):
        assert_same_bits(*pair)


@on("cuda")
def test_it_replays_in_a_graph(device):
    q, k, v = qkv(device)
    graph, out = captured(lambda: sageattn(q, k, v))
    k.mul_(2)
    graph.replay()
    assert_same_bits(out, sageattn(q, k, v))
