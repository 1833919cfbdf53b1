"""Prefill: given its choice of blocks, the result is the reference's; and it finds what matters."""

import numpy as np
import pytest
import torch
from adaptive_helpers import clustered, errors_of, moved, on_every_kernel, passages, with_choice
from helpers import CPU_BACK_ENDS, GPU_BACK_ENDS, assert_same_bits, on, on_each_device, to_numpy

from skiptile import adaptive, attention, reference


def assert_matches_reference(q, k, v, density, **options):
    out, densities, (_, _, taken) = with_choice(q, k, v, density, causal=True, **options)
    queries, keys = q.shape[1], k.shape[1]
    lengths = options.get("key_lengths", torch.full([len(q)], keys)).tolist()
    shown = options.get("mask", torch.ones(len(q), 1, 1, keys, dtype=torch.bool)).cpu().numpy()
    for entry, length in enumerate(lengths):
        real = shown[entry, 0, 0, :length]
        visible = np.tri(queries, length, length - queries, dtype=bool) & real
        pairs = visible.astype(np.int32)
        for axis, size in enumerate((128, 64)):
            pairs = np.add.reduceat(pairs, np.arange(0, pairs.shape[axis], size), axis)
        own = taken[entry, ..., : pairs.shape[1]]
        ran = (own * pairs).sum() / len(own) / visible.sum()
        assert densities[entry].item() == pytest.approx(ran, rel=1e-6)
        assert density - 2 * 128 * 64 / len(own) / visible.sum() < ran <= density + 1e-6

        tiles, blocks = np.indices(pairs.shape)
        is_near = blocks >= (128 * tiles + length - queries) // 64 - 1
        assert own[:, (pairs > 0) & (is_near | (blocks == real.argmax() // 64))].all()
        assert not own[:, pairs == 0].any()

        inputs = [to_numpy(x) for x in (q[entry], k[entry, :length], v[entry, :length])]
        expected = reference.adaptive.causal_attention(
            *inputs, own, real, scale=options.get("scale")
        )
        error = np.linalg.norm(out[entry].double().cpu().numpy() - expected, axis=-1)
        allowed = max(2 * torch.finfo(q.dtype).eps, 2e-5) * np.linalg.norm(expected, axis=-1)
        assert (error <= allowed).all()


@on(*CPU_BACK_ENDS, "cpu", *GPU_BACK_ENDS)
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_chunk_that_no_tile_divides_matches_the_reference(device, dtype):
    tensors = clustered(333, 2101, heads=6, head_dim=40, value_dim=24, batch=2)
    assert_matches_reference(*moved(device, tensors, dtype), 0.3)


@on_every_kernel
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "scale"),
    [(2048, 2048, 128, None), (2400, 2100, 16, -0.3), (1, 3300, 256, None), (130, 6500, 8, 0.0)],
)
def test_matches_the_reference_at_any_size_and_scale(device, queries, keys, head_dim, scale):
    tensors = clustered(queries, keys, kv_heads=1, head_dim=head_dim, value_dim=head_dim)
    assert_matches_reference(*moved(device, tensors), 0.4, scale=scale)


@on_every_kernel
@pytest.mark.memcheck
@pytest.mark.parametrize("masked", [False, True])
def test_padding_that_holds_nan_reaches_no_row(device, masked):
    q, k, v = clustered(700, 2900, batch=2)
    lengths = torch.tensor([2900, 2707])
    real = torch.arange(2900) < lengths[:, None]
    options = {"key_lengths": lengths.to(device)}
    if masked:
        mask = torch.from_numpy(np.random.rand(2, 2900) < 0.97)
        mask[0, :300] = mask[1, 2000:2250] = False
        real &= mask
        options["mask"] = mask[:, None, None].to(device)
    k[~real] = v[~real] = torch.nan
    assert_matches_reference(*moved(device, (q, k, v)), 0.3, **options)


@on_every_kernel
@pytest.mark.memcheck
def test_strides_do_not_change_the_choice(device):
    q, k, v = moved(device, clustered(300, 2100))
    views = [x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in (q, k, v)]
    (out, _, choice), (expected, _, wanted) = (
        with_choice(*tensors, 0.3, causal=True) for tensors in (views, (q, k, v))
    )
    assert (choice[2] == wanted[2]).all()
    torch.testing.assert_close(out, expected, rtol=0.02, atol=0.02)


@on_each_device
@pytest.mark.parametrize(("keys", "budget"), [(2100, {"density": 1}), (2047, {"density": 0.1})])
def test_exact_calls_are_dense_attention(device, keys, budget):
    q, k, v = moved(device, clustered(200, keys))
    out = adaptive.attention(q, k, v, causal=True, **budget)
    assert_same_bits(out, attention.dense(q, k, v, causal=True))


@on_each_device
def test_an_entry_with_few_real_keys_runs_exactly(device):
    q, k, v = moved(device, clustered(200, 2100, batch=3))
    options = {"causal": True, "key_lengths": torch.tensor([0, 2100, 70], device=device)}
    out, report = adaptive.attention(q, k, v, density=0.3, return_report=True, **options)
    assert report.density.tolist() == pytest.approx([1, 0.3, 1], abs=0.01)
    torch.testing.assert_close(out[::2], attention.dense(q, k, v, **options)[::2])


@on_each_device
def test_samples_find_what_matters(device):
    q, k, v = passages(device, 4096, 2, 1, 32)
    out = adaptive.attention(q, k, v, density=0.3, causal=True)
    local = attention.dense(q, k, v, causal=True, window=(700, 0))
    errors = [errors_of(result, q, k, v, causal=True)[0] for result in (out, local)]
    assert errors[0] < errors[1] / 2


@on_each_device
def test_one_key_that_matters_to_the_last_query(device):
    q, k, v = moved(device, (0.3 * x for x in clustered(3001, 3001)))
    k[:, 777] = q[:, -1] * 200 / q[:, -1].square().sum(-1, keepdim=True)
    v[:, 777] = 5
    out = adaptive.attention(q, k, v, density=0.25, causal=True)
    torch.testing.assert_close(out[:, -1], v[:, 777], rtol=0.01, atol=0)


@on("cpu", pytest.param("cuda", marks=pytest.mark.memcheck))
@pytest.mark.parametrize("tolerance", [0.05, 0.2])
def test_a_tolerance_is_met_with_little_to_spare(device, tolerance):
    sizes = (8300, 2, 1, 16) if device == "cpu" else (20_000, 16, 4, 96)
    q, k, v = passages(device, *sizes)
    mask = (torch.arange(k.shape[1], device=device) >= 70)[None, None, None]
    k[:, :70] = v[:, :70] = torch.nan
    options = {"causal": True, "mask": mask}
    out, report = adaptive.attention(q, k, v, tolerance=tolerance, return_report=True, **options)
    (error,) = errors_of(out, q, k, v, **options)
    assert 0.7 < error / tolerance <= 1
    assert report.density.item() < 1
    assert report.error.item() == pytest.approx(error, rel=0.25)


@on_each_device
@pytest.mark.parametrize("padded", [False, True])
def test_a_long_prompt_goes_in_chunks_that_each_keep_the_density(device, padded):
    """More queries than keys make it long, and cheap."""
    keys = 150_000 if device == "cuda" else 5000
    q, k, v = moved(device, clustered(140_000, keys + 50 * padded, 1, 1, 8, 8))
    options = {"key_lengths": torch.tensor([keys], device=device)} if padded else {}
    out, densities, (_, _, taken) = with_choice(q, k, v, 0.25, causal=True, **options)
    assert densities.item() == pytest.approx(0.25, abs=0.005)
    for tile in 3, 600, 1080:
        end = max(keys - 140_000 + 128 * (tile + 1), 0)
        rows = slice(128 * tile, 128 * (tile + 1))
        mask = torch.from_numpy(taken[0, 0, tile].repeat(64)[:end]).to(device)
        expected = attention.dense(q[:, rows], k[:, :end], v[:, :end], causal=True, mask=mask)
        torch.testing.assert_close(out[:, rows], expected, rtol=0.02, atol=0.02)
