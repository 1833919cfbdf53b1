"""Given its choice of blocks, the result is the reference's; and the choice keeps its promises."""

import numpy as np
import pytest
import torch
from adaptive_helpers import clustered, errors_of, with_choice
from helpers import CPU_BACK_ENDS, FLOATS, assert_same_bits, on, to_numpy

from skiptile import adaptive, attention, reference


def assert_matches_reference(q, k, v, density, real=None, tile=128, **options):
    out, densities, choice = with_choice(q, k, v, density, tile=tile, **options)
    for entry, (query_order, key_order, taken) in enumerate(zip(*choice, strict=True)):
        keys = np.arange(k.shape[1]) if real is None else np.flatnonzero(real[entry])
        key_order = key_order[:, : len(keys)]
        assert (np.sort(query_order) == np.arange(q.shape[1])).all()
        assert (np.sort(key_order) == keys).all()
        assert taken.any(axis=-1).all()
        rows = np.bincount(np.arange(q.shape[1]) // tile)
        columns = np.bincount(np.arange(len(keys)) // 64, minlength=taken.shape[-1])
        ran = (taken @ columns @ rows).mean() / q.shape[1] / len(keys)
        assert densities[entry].item() == pytest.approx(ran, rel=1e-6)
        assert density - 2 / taken.size < ran <= density + 1e-6

        inputs = (to_numpy(x[entry]) for x in (q, k, v))
        expected = reference.adaptive.attention(
            *inputs, query_order, key_order, taken, tile=tile, scale=options.get("scale")
        )
        error = np.linalg.norm(out[entry].double().numpy() - expected, axis=-1)
        allowed = max(2 * torch.finfo(q.dtype).eps, 2e-5) * np.linalg.norm(expected, axis=-1)
        np.testing.assert_array_less(error, allowed)


@on(*CPU_BACK_ENDS, "cpu")
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_the_reference_on_counts_that_no_tile_divides(device, dtype):
    tensors = clustered(333, 2101, heads=4, head_dim=40, value_dim=24, batch=2)
    assert_matches_reference(*(x.to(getattr(torch, dtype)) for x in tensors), 0.2)


@pytest.mark.parametrize(
    ("queries", "head_dim", "scale"),
    [(1, 8, None), (129, 256, None), (200, 64, -0.2), (200, 64, 0.0), (200, 16, 2.0)],
)
def test_matches_the_reference_at_any_size_and_scale(queries, head_dim, scale):
    tensors = clustered(queries, 2048, head_dim=head_dim, value_dim=head_dim)
    assert_matches_reference(*tensors, 0.3, scale=scale)


def test_very_many_queries_share_larger_tiles():
    tensors = clustered(131_100, 2048, heads=1, kv_heads=1, head_dim=8, value_dim=8)
    assert_matches_reference(*tensors, 0.1, tile=256)


def test_padding_that_holds_nan_is_never_read():
    q, k, v = clustered(300, 2600, batch=2)
    mask, lengths = torch.rand(2, 2600) < 0.95, torch.tensor([2600, 2400])
    real = mask & (torch.arange(2600) < lengths[:, None])
    k[~real] = v[~real] = torch.nan
    options = {"mask": mask[:, None, None], "key_lengths": lengths}
    assert_matches_reference(q, k, v, 0.25, real.numpy(), **options)


def test_strides_do_not_change_the_bits():
    q, k, v = clustered(300, 2100, batch=2)
    expected = adaptive.attention(q, k, v, density=0.2)
    views = [x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in (q, k, v)]
    buffer = torch.full((2, 2, 300, 70), 7.0)
    out = buffer[..., 3:67:2].transpose(1, 2)
    assert adaptive.attention(*views, density=0.2, out=out) is out
    assert_same_bits(out, expected)
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize(
    ("queries", "keys", "budget"),
    [(200, 2100, {"density": 1}), (200, 2047, {"density": 0.1}), (2048, 8191, {}), (9, 8192, {})],
)
def test_exact_calls_are_dense_attention(queries, keys, budget):
    q, k, v = clustered(queries, keys, heads=1, kv_heads=1, batch=2)
    options = {"key_lengths": torch.tensor([keys, 1000]), "scale": 0.1}
    out, report = adaptive.attention(q, k, v, **budget, **options, return_report=True)
    assert_same_bits(out, attention.dense(q, k, v, **options))
    assert (report.density.tolist(), report.error.tolist()) == ([1, 1], [0, 0])


def test_an_entry_with_few_real_keys_runs_exactly():
    q, k, v = clustered(200, 2100, batch=3)
    lengths = torch.tensor([0, 2100, 70])
    out, report = adaptive.attention(q, k, v, density=0.2, key_lengths=lengths, return_report=True)
    assert report.density.tolist() == pytest.approx([1, 0.2, 1], abs=0.01)
    torch.testing.assert_close(out[::2], attention.dense(q, k, v, key_lengths=lengths)[::2])


@pytest.mark.parametrize("budget", [{"density": 0.1}, {"tolerance": 0.05}])
def test_a_result_depends_on_its_own_inputs_alone(budget):
    q, k, v = clustered(2048, 8192, heads=1, kv_heads=1, head_dim=16, value_dim=8, batch=2)
    both, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert (report.density < 0.9).all()
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert_same_bits(adaptive.attention(q[1:], k[1:], v[1:], **budget), both[1:])
    finally:
        torch.set_num_threads(threads)


def test_regrouping_finds_what_matters():
    q, k, v = clustered(2048, 4096)
    sparse, denser = (
        errors_of(adaptive.attention(q, k, v, density=density), q, k, v)[0]
        for density in (0.1, 0.3)
    )
    assert denser < sparse / 2 < 0.04


@on(*CPU_BACK_ENDS)
@pytest.mark.parametrize("tolerance", [0.02, None, 0.1])
def test_a_tolerance_is_met_with_little_to_spare(device, tolerance):
    q, k, v = clustered(2048, 8192, spread=0.6, head_dim=24, value_dim=16)
    out, report = adaptive.attention(q, k, v, tolerance=tolerance, return_report=True)
    (error,) = errors_of(out, q, k, v)
    assert error <= (tolerance or 0.05)
    assert report.error.item() == pytest.approx(error, rel=0.25)
    sparser = adaptive.attention(q, k, v, density=report.density.item() / 1.3)
    assert errors_of(sparser, q, k, v)[0] > (tolerance or 0.05)


def test_noise_gets_everything():
    q, k, v = (torch.from_numpy(np.random.randn(1, n, 1, 64)).float() for n in (2048, 8192, 8192))
    out, report = adaptive.attention(q, k, v, return_report=True)
    assert report.density.item() == 1
    assert_same_bits(out, attention.dense(q, k, v))


def test_a_tolerance_below_the_rounding_gets_everything():
    q, k, v = (x.bfloat16() for x in clustered(2048, 8192, heads=1, kv_heads=1, spread=0.01))
    densities = [
        adaptive.attention(q, k, v, tolerance=tolerance, return_report=True)[1].density.item()
        for tolerance in (0.001, 0.02)
    ]
    assert densities[0] == 1 > densities[1]


def test_numpy_arrays_give_numpy_arrays():
    q, k, v = clustered(100, 2048)
    out, report = adaptive.attention(
        q.numpy(), k.numpy(), v.numpy(), density=0.2, return_report=True
    )
    assert all(isinstance(x, np.ndarray) for x in (out, *report))
    assert_same_bits(out, adaptive.attention(q, k, v, density=0.2))
