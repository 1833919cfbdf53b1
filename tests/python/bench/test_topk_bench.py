"""The benchmark's cases for top-k block attention."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import on_each_device
from topk_helpers import SMALL

from skiptile import bench, reference
from skiptile._tools import models
from skiptile.bench.case import Case, Workload
from skiptile.bench.timing import Timer
from skiptile.cli import main

MODEL = replace(models.MINICPM4, heads=8)  # up to 6144 tokens, it chooses every block
assert_close = partial(torch.testing.assert_close, rtol=0.02, atol=0.01)


@on_each_device
@pytest.mark.parametrize("name", ["attention", "compress_keys"])
def test_baselines_compute_what_skiptile_does(device, name):
    torch.manual_seed(0)
    workload = getattr(bench.topk_attention, name)(device, MODEL, 256)
    assert workload.baselines
    for baseline in workload.baselines.values():
        assert_close(baseline(), workload.run())


@pytest.mark.parametrize("model", [models.MINIMAX_M3, models.QWEN4], ids=lambda model: model.name)
def test_an_indexer_with_room_for_every_key_computes_what_its_baselines_do(model):
    torch.manual_seed(0)
    workload = bench.topk_models.indexed("cpu", replace(model, heads=8), 130)
    assert workload.baselines
    for baseline in workload.baselines.values():
        assert_close(baseline(), workload.run())


@on_each_device
def test_all_dense_forms_compute_what_decode_does(device):
    torch.manual_seed(0)
    workload = bench.topk_attention.decode(device, MODEL, sequences=3, tokens=256, caches=2)
    results = torch.stack(workload.run())
    assert len(results) == workload.calls == 2
    assert "skiptile dense" in workload.baselines
    assert not torch.equal(*results)
    for baseline in workload.baselines.values():
        assert_close(torch.stack(baseline()).view_as(results), results)


def test_a_decode_step_compresses_the_window_that_it_completes():
    history = bench.topk_attention._History("cpu", MODEL, sequences=1, tokens=256)
    expected = history.cache.compressed.clone()
    history.cache.compressed[history.table[0, -1], -1] = 7
    history.decode()
    assert torch.equal(history.cache.compressed, expected)


def test_the_rate_counts_visible_pairs():
    workload = bench.topk_attention.attend("cpu", models.TopkModel("small", 2, 1, 8, SMALL), 300)
    x = np.zeros((300, 1, 8))
    keys_seen = np.exp(reference.topk.attention(x, x, x, SMALL).lse)
    assert workload.flops == 4 * 2 * 8 * round(keys_seen.sum())


def test_times_are_for_one_of_a_workloads_calls(monkeypatch):
    monkeypatch.setattr(Timer, "seconds", lambda *arguments: 8.0)
    workload = Workload("4", "allocated", list, {"dense": list}, bytes_moved=64, calls=4)
    result = bench.measure(Case("rotated", "case", lambda: workload), Timer("cpu"))
    timings = result.skiptile, result.baselines["dense"], result.copy
    assert [timing.seconds for timing in timings] == [2.0, 2.0, 8.0]


def test_a_capture_adds_two_rows(tmp_path, capsys):
    shapes = {"q": (600, 6, 36), "k": (600, 2, 36), "v": (600, 2, 36), "weight": (4, 4)}
    path = tmp_path / "layer.safetensors"
    safetensors.torch.save_file({name: torch.randn(shape) for name, shape in shapes.items()}, path)
    options = ["--device", "cpu", "--tensors", str(path), "--only", "captured", "--json"]
    assert main(["bench", *options]) == 0
    captured, randomized = json.loads(capsys.readouterr().out)["cases"]
    assert captured["name"] == "topk.attention captured"
    assert captured["shape"] == randomized["shape"] == "600x6x32, 2 kv"
    assert captured["vs_pytorch"] > 0


def test_a_missing_capture_is_named_before_measuring(tmp_path, capsys):
    assert main(["bench", "--tensors", str(tmp_path / "absent")]) == 2
    assert "absent: cannot read" in capsys.readouterr().err
