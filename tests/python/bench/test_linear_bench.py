"""The benchmark's cases for packed 2:4 weights, and its geometric means."""

import json
from functools import partial

import pytest
import torch
from helpers import on, on_each_device
from linear_helpers import FP8, has_hopper, with_dtypes

from skiptile import bench
from skiptile._tools import devices
from skiptile.bench.case import Case, Method, Workload
from skiptile.bench.rotation import in_rotation
from skiptile.bench.timing import Timer
from skiptile.cli import main

assert_close = partial(torch.testing.assert_close, rtol=0.02, atol=0.1)


def assert_baselines_agree(workload):
    results = torch.stack(workload.run())
    assert not torch.equal(results[0], results[1])
    assert workload.baselines
    for baseline in workload.baselines.values():
        assert_close(torch.stack(baseline()), results)


@with_dtypes("cpu", "cuda", only=[torch.bfloat16])
def test_baselines_compute_what_linear_does(device, dtype):
    torch.manual_seed(0)
    assert_baselines_agree(bench.sparse24_linear.linear(device, 3, 128, 256, dtype))


@on("cuda")
def test_scaled_mm_computes_what_linear_does(device):
    if not has_hopper():
        pytest.skip("fp8 needs a Hopper GPU")
    torch.manual_seed(0)
    assert_baselines_agree(bench.sparse24_linear.linear(device, 16, 128, 256, FP8))


@on_each_device
def test_the_eager_baseline_computes_what_linear_does(device):
    torch.manual_seed(0)
    workload = bench.sparse24_linear.eager_call(device)
    assert_close(workload.baselines["dense"](), workload.run())


@on_each_device
def test_a_rotation_makes_every_call_of_every_round(device):
    counters = [torch.zeros(1, device=device) for _ in range(4)]
    run = in_rotation(device, lambda counter: counter.add_(1), counters, rounds=5)
    before = torch.cat(run())
    assert (torch.cat(run()) - before).tolist() == [5] * 4


def test_the_rate_counts_bytes_for_few_tokens_and_operations_for_many():
    few, many = (bench.sparse24_linear.linear("cpu", n, 16, 64, torch.bfloat16) for n in (1, 200))
    assert (few.bytes_moved, few.flops) == (16 * 64 * 2 * 9 // 16 + 2 * (64 + 16), 0)
    assert (many.bytes_moved, many.flops) == (0, 2 * 200 * 16 * 64)
    assert few.calls == len(few.run())


@pytest.mark.parametrize(("has_fp8", "groups"), [(False, 11), (True, 13)])
def test_each_token_count_is_a_group_of_four_weights(has_fp8, groups, monkeypatch):
    monkeypatch.setattr(devices, "multiplies_fp8", lambda device: has_fp8)
    names = [case.group for case in bench.sparse24_linear.cases("cuda") if case.group]
    assert [names.count(name) for name in set(names)] == [4] * groups


def test_a_geometric_mean_leaves_out_a_baseline_that_failed_once(monkeypatch, tmp_path, capsys):
    def broken():
        raise RuntimeError("no algorithm")

    def case(variant, dense_seconds, sparse):
        baselines = {"dense": lambda: dense_seconds, "sparse": sparse}
        workload = Workload("4", "allocated", lambda: 1.0, baselines)
        return Case("product", variant, lambda: workload, Method.ROTATED, "products")

    cases = [case("narrow", 2.0, lambda: 3.0), case("wide", 8.0, broken)]
    monkeypatch.setattr(bench, "select", lambda *arguments: cases)
    monkeypatch.setattr(Timer, "_times", lambda _, call, *arguments: [call()])
    path = tmp_path / "results.json"
    assert main(["bench", "--device", "cpu", "--json", str(path)]) == 0
    (mean,) = json.loads(path.read_text())["geometric_means"]
    assert mean == {"group": "products", "cases": 2, "vs_baselines": {"dense": pytest.approx(4)}}
    output = capsys.readouterr().out
    assert ["products", "2", "4.00x", "dense"] in [line.split() for line in output.splitlines()]
    assert "sparse failed: RuntimeError: no algorithm" in output
