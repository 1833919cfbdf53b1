"""adaptive.attention with precision="int8"."""

import numpy as np
import pytest
import torch
from adaptive_helpers import (
    clustered,
    errors_of,
    moved,
    on_every_kernel,
    passages,
    with_choice,
    worth_choosing,
)
from helpers import GPU_BACK_ENDS, assert_same_bits, on

from skiptile import adaptive, attention

either_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def in_8_bits(*tensors, **options):
    return adaptive.attention(*tensors, precision="int8", return_report=True, **options)


def distance(out, other):
    return ((out.float() - other.float()).norm() / other.float().norm()).item()


@on("cpu", *(pytest.param(name, marks=pytest.mark.memcheck) for name in GPU_BACK_ENDS))
@either_mask
@pytest.mark.parametrize(("head_dim", "value_dim"), [(32, 32), (128, 128), (192, 128)])
def test_takes_the_blocks_of_16_bits_and_only_rounds(device, head_dim, value_dim, causal):
    q, k, v = moved(device, clustered(700, 2500, 4, 2, head_dim, value_dim, batch=2))
    mask = torch.from_numpy(np.random.random((2, 1, 1, 2500)) < 0.95).to(device)
    lengths = torch.tensor([2500, 2333], device=device)
    hidden = ~mask[:, 0, 0] | (torch.arange(2500, device=device) >= lengths[:, None])
    k[hidden] = v[hidden] = torch.nan
    options = {"key_lengths": lengths, "mask": mask, "causal": causal}
    wide, densities, choice = with_choice(q, k, v, 0.3, **options)
    narrow, same_densities, same_choice = with_choice(q, k, v, 0.3, int8=True, **options)
    np.testing.assert_equal(same_choice, choice)
    assert_same_bits(same_densities, densities)
    assert (densities < 0.5).all()
    assert 0.0005 < distance(narrow, wide) < 0.03


@on_every_kernel
@either_mask
def test_summaries_and_near_keys_have_their_weight(device, causal):
    """With flat attention, most of each result comes from outside the chosen blocks."""
    q, k, v = moved(device, clustered(2200, 4300, head_dim=64, value_dim=64))
    v += torch.linspace(-3, 3, 4300, device=device)[:, None, None].to(v)
    options = {"density": 0.1, "causal": causal, "scale": 0.01}
    out, _ = in_8_bits(q, k, v, **options)
    assert distance(out, adaptive.attention(q, k, v, **options)) < 0.015


@on_every_kernel
@either_mask
@pytest.mark.parametrize(("keys", "density"), [(2100, 1.0), (500, 0.2)])
def test_a_dense_call_is_dense_in_8_bits_and_reports_its_rounding(device, keys, density, causal):
    tensors = moved(device, torch.randn(3, 2, keys, 2, 64))
    tensors[0] = tensors[0][:, -200:]
    options = {"causal": causal, "key_lengths": torch.tensor([keys, keys - 9], device=device)}
    out, report = in_8_bits(*tensors, density=density, **options)
    assert_same_bits(out, attention.dense(*tensors, precision="int8", **options))
    assert report.density.tolist() == [1, 1]
    np.testing.assert_allclose(report.error.cpu(), errors_of(out, *tensors, **options), rtol=0.2)


@on_every_kernel
@either_mask
def test_the_rounding_counts_towards_a_tolerance(device, causal):
    tensors = worth_choosing(device)
    if causal:
        tensors = passages(device, *((8300, 1, 1, 16) if device == "cpu" else (20_000, 16, 4, 96)))
    out, report = in_8_bits(*tensors, tolerance=0.05, causal=causal)
    (error,) = errors_of(out, *tensors, causal=causal)
    assert report.density.item() < 1
    assert error <= 0.05
    assert report.error.item() == pytest.approx(error, rel=0.35)


@on_every_kernel
@pytest.mark.parametrize(("tolerance", "precision"), [(0.008, None), (0.06, "int8")])
def test_on_noise_a_tolerance_decides_between_8_and_16_bits(device, tolerance, precision):
    tensors = [torch.randn_like(x) for x in worth_choosing(device)]
    out, report = in_8_bits(*tensors, tolerance=tolerance)
    assert_same_bits(out, attention.dense(*tensors, precision=precision))
    assert report.density.item() == 1
    assert report.error.item() == pytest.approx(errors_of(out, *tensors)[0], rel=0.2, abs=1e-6)


@on_every_kernel
def test_a_short_call_under_a_tolerance_stays_exact(device):
    tensors = moved(device, clustered(100, 300))
    out, report = in_8_bits(*tensors, tolerance=0.5)
    assert_same_bits(out, attention.dense(*tensors))
    assert report.error.item() == 0
