"""The benchmark's cases for adaptive attention."""

import json
from dataclasses import replace

import pytest
import torch

from skiptile import bench
from skiptile._tools.models import WAN
from skiptile.cli import main


def error(result, exact):
    return (result - exact).norm() / exact.norm()


@pytest.mark.parametrize(
    ("budget", "is_sparse"), [({"density": 0.25}, True), ({"tolerance": 0.05}, False)]
)
def test_the_baselines_are_dense_and_only_computed_pairs_count(budget, is_sparse):
    torch.manual_seed(0)
    workload = bench.adaptive.whole_call("cpu", 2048, 2, 32, **budget)
    assert list(workload.baselines) == ["SDPA dense", "skiptile dense"]
    pytorch, own = (baseline() for baseline in workload.baselines.values())
    assert pytorch.dtype == torch.float32
    assert error(own, pytorch) < 1e-5
    assert (error(workload.run(), pytorch) > 0.01) == is_sparse
    share = workload.flops / (4 * 2 * 2048**2 * 32)
    assert share == pytest.approx(budget.get("density", 1), abs=0.03)


def test_a_tolerance_that_skips_is_also_timed_against_its_density():
    torch.manual_seed(0)
    workload = bench.adaptive.whole_call("cpu", 8192, 1, 16, tolerance=0.2, clustered=True)
    assert error(workload.baselines["skiptile at that density"](), workload.run()) < 0.01


def test_a_wan_block_is_sparse_beside_the_stock_one():
    pytest.importorskip("diffusers")
    model = replace(WAN, heads=1, layout=replace(WAN.layout, frames=2, frame_tokens=45 * 23))
    workload = bench.video_model.wan_block("cpu", model)
    assert 0 < error(workload.run(), workload.baselines["stock"]()) < 0.1


def test_prefill_is_timed_against_causal_attention():
    torch.manual_seed(0)
    workload = bench.adaptive_causal.prefill("cpu", 2048, (2, 1, 128), density=0.5)
    for baseline in workload.baselines.values():
        assert 0 < error(workload.run(), baseline()) < 0.3
    assert workload.flops == pytest.approx(0.5 * 2 * 2 * 2048**2 * 128, rel=0.02)


def test_decode_is_timed_against_the_same_keys():
    workload = bench.adaptive_causal.decode("cpu", 2, 1024, (4, 2, 16), 1)
    (result,) = workload.run()
    for baseline in workload.baselines.values():
        assert error(result.flatten(), baseline()[0].flatten()) < 0.01


def test_the_command_times_both_cases(monkeypatch, capsys):
    monkeypatch.setattr(bench.adaptive, "_CPU_SHAPE", (2048, 1, 16))
    assert main(["bench", "--device", "cpu", "--only", "adaptive.attention 16k", "--json"]) == 0
    by_density, by_tolerance = json.loads(capsys.readouterr().out)["cases"]
    assert "density 0.1" in by_density["shape"]
    assert "density 1.00" in by_tolerance["shape"]
    for case in by_density, by_tolerance:
        assert list(case["vs_baselines"]) == ["SDPA dense", "skiptile dense"]
