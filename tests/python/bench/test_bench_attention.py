"""The benchmark's attention cases, and how it times and reports them."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import on, on_each_device
from rich.console import Console

from skiptile import bench, reference, video
from skiptile._tools import models
from skiptile.bench.case import Case, Method, Workload
from skiptile.cli import main, terminal

SMALL_WAN = replace(models.WAN, heads=4, layout=video.Layout(12, 90), sink=90)
on_each_device_with_flex = on("cpu", pytest.param("cuda", marks=pytest.mark.compile))
assert_close = partial(torch.testing.assert_close, rtol=0.02, atol=0.03)


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mma_sync", [False, True])
def test_dense_baselines_compute_what_skiptile_does(device, causal, mma_sync):
    workload = bench.attention.dense(device, 256, 2, 64, causal=causal, mma_sync=mma_sync)
    assert workload.flops == 4 * 2 * 64 * (np.tri(256).sum() if causal else 256**2)
    for baseline in workload.baselines.values():
        assert_close(baseline(), workload.run())


@on_each_device_with_flex
def test_the_block_sparse_baseline_computes_what_skiptile_does(device):
    torch.manual_seed(0)
    workload = bench.attention.block_sparse(device, 1024, 2, 128, block_size=64, density=0.5)
    masked, own_dense = workload.baselines.values()
    assert_close(masked(), workload.run())
    assert not torch.allclose(own_dense(), workload.run(), atol=0.03)


@on(pytest.param("cuda", marks=pytest.mark.compile))
def test_flex_attention_matches_the_step_on_spatial_heads(device):
    torch.manual_seed(0)
    workload = bench.video_attention.step(device, SMALL_WAN)
    assert_close(workload.baselines["FlexAttention"]()[:, :, ::2], workload.run()[:, :, ::2])


@on_each_device
def test_half_of_the_benchmarks_heads_are_temporal(device):
    torch.manual_seed(0)
    assert bench.video_attention.profile(device, SMALL_WAN).run().tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize(
    ("layout", "half_width", "sink"),
    [
        (video.Layout(5, 200, 150), 256, 0),
        (video.Layout(5, 200), 128, 200),
        (video.Layout(5, 200, 226, text_first=True), 300, 30),
    ],
)
def test_flex_attention_gets_the_same_mask(layout, half_width, sink):
    expected = reference.video.mask(layout, temporal=False, half_width=half_width, sink=sink)
    assert bench.video_attention.visible_pairs(layout, half_width, sink) == expected.sum()

    mask = bench.video_attention.flex_mask("cpu", layout, half_width, sink)
    tokens = torch.arange(layout.tokens)
    np.testing.assert_array_equal(mask.mask_mod(0, 0, tokens[:, None], tokens), expected)
    padded = np.pad(expected, (0, -layout.tokens % 128))
    blocks = padded.reshape(len(padded) // 128, 128, -1, 128)
    full, touched = blocks.all(axis=(1, 3)), blocks.any(axis=(1, 3))
    for counts, columns, wanted in (
        (mask.kv_num_blocks, mask.kv_indices, touched & ~full),
        (mask.full_kv_num_blocks, mask.full_kv_indices, full),
    ):
        for row, flags in enumerate(wanted):
            assert columns[0, 0, row, : counts[0, 0, row]].tolist() == flags.nonzero()[0].tolist()


@pytest.fixture
def turns(monkeypatch):
    """Makes a case named "long" whose calls note their names, in the list returned."""
    names = []

    def note(name, device):
        if names[-1:] != [name]:
            names.append(name)
        if name == "broken":
            raise RuntimeError("no kernel")
        return torch.ones(1024, device=device)

    def cases(device):
        baselines = {name: partial(note, name, device) for name in ("cuDNN", "broken", "Flex")}
        workload = Workload("4", "allocated", partial(note, "skiptile", device), baselines)
        yield Case("long", "case", lambda: workload, Method.ALTERNATING)

    monkeypatch.setattr(bench.rope, "cases", cases)
    return names


@on_each_device
@pytest.mark.parametrize("width", [80, 200])
def test_long_cases_take_turns_and_show_every_ratio(
    device, width, turns, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(terminal, "console", lambda: Console(width=width))
    path = tmp_path / "results.json"
    assert main(["bench", "--device", device, "--only", "long case", "--json", str(path)]) == 0
    assert turns == ["skiptile", "cuDNN", "broken", "Flex", *["skiptile", "cuDNN", "Flex"] * 3]
    (case,) = json.loads(path.read_text())["cases"]
    output = capsys.readouterr().out
    assert "broken failed" in output
    for name in ("cuDNN", "Flex"):
        ratio = case["baselines"][name]["seconds"] / case["seconds"]
        assert case["vs_baselines"][name] == pytest.approx(ratio)
        assert f"{ratio:.2f}x {name}" in output


def test_a_skipped_baseline_never_runs(turns):
    assert main(["bench", "--only", "long case", "--skip-baseline", "flex", "bro*n"]) == 0
    assert set(turns) == {"skiptile", "cuDNN"}


def test_profiled_cases_run_last_and_keep_their_rows(monkeypatch, capsys):
    built = []

    def build(name):
        built.append(name)
        return Workload("4", "allocated", lambda: torch.ones(4), {})

    methods = {"profiled": Method.KERNELS_ONLY, "timed": Method.PER_CALL}
    cases = [Case("order", name, partial(build, name), how) for name, how in methods.items()]
    monkeypatch.setattr(bench.rope, "cases", lambda device: cases)
    monkeypatch.setattr(bench.Timer, "_kernel_seconds", lambda self, call: 1.0)
    assert main(["bench", "--device", "cpu", "--only", "order", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["cases"]
    assert built == ["timed", "profiled"]
    assert [row["name"] for row in rows] == ["order profiled", "order timed"]


@on("cuda")
def test_compress_has_a_row_for_its_kernel_alone(device, capsys):
    options = ["--only", "sparse24.compress int8, kernel", "--skip-baseline", "*", "--json"]
    assert main(["bench", "--device", device, *options]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert "profiler" in case["method"]
    assert case["seconds"] > 0


@pytest.mark.parametrize(("bytes_moved", "seconds_each"), [(0, 2), (4096, 0.09)])
def test_arithmetic_is_held_for_two_seconds_and_timed_once_the_clock_has_fallen(
    bytes_moved, seconds_each, monkeypatch
):
    turns = []

    def times(timer, call, repeats, method):
        if repeats == 1:
            turns.append([])
        before = len(turns[-1])
        turns[-1] += [0.001 if at < 10 else 0.0012 for at in range(before, before + repeats)]
        return turns[-1][before:]

    timer = bench.Timer("cpu")
    timer.device, timer._wait = "cuda", lambda: None
    monkeypatch.setattr(bench.Timer, "_times", times)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    workload = Workload("4", "allocated", list, {"cuDNN": list}, bytes_moved)
    result = bench.measure(Case("held", "case", lambda: workload, Method.ROTATED), timer)
    assert result.skiptile.seconds == result.baselines["cuDNN"].seconds == 0.0012
    assert sum(map(len, turns[:6:2])) == pytest.approx(1000 * seconds_each, abs=2)


def test_the_ratio_to_pytorch_leaves_other_libraries_out_and_versions_are_named(
    monkeypatch, capsys
):
    seconds = {"SDPA": 4.0, "FlashAttention-4": 2.0, "skiptile dense": 3.0}
    baselines = {name: partial(seconds.get, name) for name in seconds}
    case = Case("a", "case", lambda: Workload("4", "out=", lambda: 1.0, baselines), Method.ROTATED)
    monkeypatch.setattr(bench, "select", lambda *arguments: [case])
    monkeypatch.setattr(bench.Timer, "_times", lambda _, call, *arguments: [call()])
    assert main(["bench", "--device", "cpu", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["cases"][0]["vs_pytorch"], document["cases"][0]["vs_baselines"]) == (
        4,
        seconds,
    )
    assert document["versions"] == {"PyTorch": torch.__version__}
