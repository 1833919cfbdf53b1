"""The `skiptile` command."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from rich.console import Console

import skiptile
from skiptile import _native, adaptive, attention, bench, rope, sparse24, topk, video
from skiptile._tools import devices, models
from skiptile.bench.case import Case, Workload
from skiptile.cli import main, terminal
from skiptile.demo import tensor_file
from skiptile.demo.check import bit_exact, within_rounding

on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)

OPERATIONS = [
    f"{module.__name__.removeprefix('skiptile.')}.{name}"
    for module in (rope, attention, adaptive, video, topk, sparse24)
    for name in module.__all__
    if name.islower()
]
NO_KERNEL = {"rope.axis_map", "adaptive.new_sketch", "video.half_width"}
# Only `pack` makes a packed weight, and the demo reads one back with `unpack`.
ALSO_SPOILS = {
    "sparse24.pack": {"sparse24.unpack", "sparse24.linear"},
    "sparse24.unpack": {"sparse24.pack"},
}


def small_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (50, 6, 32), "k": (50, 2, 32), "v": (50, 2, 32), "weight": (20, 44)}
    return {
        name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()
    }


@pytest.fixture
def tensors_path(tmp_path):
    path = tmp_path / "layer.safetensors"
    safetensors.torch.save_file(small_tensors(), path)
    return path


def pretend_platform(monkeypatch, **changes):
    machine = replace(_native.platform(), **changes)
    monkeypatch.setattr(_native, "platform", lambda: machine)


def operations_marked(mark, output):
    rows = [line.split() for line in output.splitlines()]
    return {row[0] for row in rows if row and row[-1] == mark}


def error_line(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    (line,) = captured.err.splitlines()
    return line


@pytest.fixture
def run_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('No module named torch')")
    search_path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "skiptile", *arguments],
            env={**os.environ, "PYTHONPATH": search_path},
            capture_output=True,
            text=True,
        )

    return run


def test_info_describes_this_machine(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    machine = _native.platform()
    for fact in (skiptile.__version__, machine.cuda_build, machine.cpu_isa, *machine.gpus):
        assert fact in output
    assert ["Threads", str(machine.threads)] in [line.split() for line in output.splitlines()]


def test_a_cpu_only_build_says_so(monkeypatch, capsys):
    pretend_platform(monkeypatch, cuda_build="", gpus=(), gpu_problem="")
    assert main(["info"]) == 0
    assert "CPU only" in capsys.readouterr().out
    assert "nvcc" in error_line(capsys, "demo", "--device", "cuda")


def test_a_missing_gpu_is_explained(monkeypatch, capsys):
    pretend_platform(monkeypatch, cuda_build="13.0", gpus=(), gpu_problem="the driver is too old")
    assert main(["info"]) == 0
    assert "the driver is too old" in capsys.readouterr().out
    assert "the driver is too old" in error_line(capsys, "bench", "--device", "cuda")


@on_each_device
def test_demo_checks_every_operation(device, capsys):
    status = main(["demo", "--device", device])
    output = capsys.readouterr().out
    assert status == 0, output
    assert operations_marked("ok", output) == set(OPERATIONS)


def test_demo_reads_bf16_without_torch(run_without_torch, tensors_path):
    process = run_without_torch("demo", "--tensors", tensors_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "NumPy arrays" in process.stdout
    assert operations_marked("ok", process.stdout) == set(OPERATIONS)


@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name not in NO_KERNEL])
def test_demo_fails_when_one_element_is_wrong(operation, tensors_path, monkeypatch, capsys):
    family, name = operation.split(".")
    correct = getattr(getattr(skiptile, family), name)

    def wrong(*arguments, **keywords):
        result = correct(*arguments, **keywords)
        written = arguments[0] if name.endswith("_") else result
        written = written[-1] if isinstance(written, tuple) else written
        if isinstance(written, sparse24.Packed):
            written.data[0, 0, 100] = 77  # a kept value in every layout, where the last is padding
        else:
            written[(-1,) * written.ndim] = 77
        return result

    monkeypatch.setattr(f"skiptile.{operation}", wrong)
    assert main(["demo", "--tensors", str(tensors_path)]) == 1
    failed = operations_marked("FAILED", capsys.readouterr().out)
    assert failed == {operation, *ALSO_SPOILS.get(operation, ())}


def test_demo_notices_swapped_position_axes(tensors_path, monkeypatch, capsys):
    correct = rope.axis_map
    monkeypatch.setattr(rope, "axis_map", lambda *layout: [-axis % 3 for axis in correct(*layout)])
    assert main(["demo", "--tensors", str(tensors_path)]) == 1
    assert operations_marked("FAILED", capsys.readouterr().out) == {"rope.axis_map", "rope.apply_"}


def test_demo_notices_a_wrong_width(tensors_path, monkeypatch, capsys):
    monkeypatch.setattr(video, "half_width", lambda *arguments, **keywords: 15616)
    assert main(["demo", "--tensors", str(tensors_path)]) == 1
    assert operations_marked("FAILED", capsys.readouterr().out) == {"video.half_width"}


def test_demo_goes_on_after_an_operation_raises(tensors_path, monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(video, "place", broken)
    assert main(["demo", "--tensors", str(tensors_path), "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "launch failed" in output
    assert operations_marked("ok", output) == set(OPERATIONS) - {"video.place"}


@pytest.mark.parametrize(
    ("got", "expected", "passes"),
    [
        (1 + 2**-7, 1.0, True),
        (1 + 3 * 2**-7, 1.0, False),
        (np.inf, np.inf, True),
        (-np.inf, np.inf, False),
        (1.0, np.inf, False),
        (np.nan, 1.0, False),
    ],
)
def test_the_rounding_limit(got, expected, passes):
    result = torch.tensor([2.0, got], dtype=torch.bfloat16)
    assert within_rounding(result, [2.0, expected], terms=1, magnitude=2.0).passed == passes


def test_bit_exact_sees_signed_zeros_and_shapes():
    assert bit_exact(torch.zeros(2), [0.0, 0.0]).passed
    assert not bit_exact(torch.zeros(2), [0.0, -0.0]).passed
    assert not bit_exact(torch.zeros(2), [0.0]).passed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensor_files_are_widened_exactly(dtype, tmp_path):
    tensors = {"a": torch.randn(3, 5).to(dtype), "b": torch.randn(7).to(dtype)}
    unused = {"c": torch.ones(3).to(torch.float8_e4m3fn)}
    safetensors.torch.save_file(tensors | unused, tmp_path / "file", {"note": "ignored"})
    for name, values in tensor_file.read(tmp_path / "file", ["b", "a"]).items():
        np.testing.assert_array_equal(values, tensors[name].float().numpy(), strict=True)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("v", None, "is missing"),
        ("q", torch.ones(50, 192), "[tokens, heads, head_dim]"),
        ("q", torch.ones(3, 6, 32), "at least 16 tokens"),
        ("q", torch.ones(50, 0, 32), "must not be empty"),
        ("k", torch.ones(49, 2, 32), "[50, kv_heads, 32]"),
        ("k", torch.ones(50, 4, 32), "must divide"),
        ("v", torch.ones(50, 2, 16), "k's shape"),
        ("v", torch.full((50, 2, 32), torch.nan), "NaN"),
        ("weight", torch.ones(8), "[N, K]"),
        ("weight", torch.ones(8, 6), "multiple of 4"),
        ("weight", torch.ones(8, 8, dtype=torch.int32), "I32"),
    ],
)
def test_a_wrong_tensor_is_named(name, tensor, message, tensors_path, capsys):
    tensors = {key: x for key, x in {**small_tensors(), name: tensor}.items() if x is not None}
    safetensors.torch.save_file(tensors, tensors_path)
    line = error_line(capsys, "demo", "--tensors", tensors_path)
    assert f"{tensors_path}: tensor '{name}'" in line
    assert message in line


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:40],
        lambda data: b"",
        lambda data: b"just some text in a file",
        lambda data: data.replace(b"[20,44]", b"[20,48]"),
        lambda data: data.replace(b"[20,44]", b"[-2,44]"),
    ],
)
def test_a_damaged_file_is_named(damage, tensors_path, capsys):
    tensors_path.write_bytes(damage(tensors_path.read_bytes()))
    line = error_line(capsys, "demo", "--tensors", tensors_path)
    assert str(tensors_path) in line
    assert "is truncated, or is not a safetensors file" in line


def test_a_missing_file_is_named(tmp_path, capsys):
    for path in (tmp_path / "absent.safetensors", tmp_path):
        assert f"{path}: cannot read" in error_line(capsys, "demo", "--tensors", path)


def small_workloads():
    for model in models.ROPE_MODELS:
        yield model.name, partial(bench.rope.packed_qkv, model=model, tokens=9)
    yield "video rope", partial(bench.rope.per_token_tables, model=models.WAN, tokens=9)
    yield "prefill", partial(bench.rope.gather_prefill, sequences=5, longest=30)
    yield "decode", partial(bench.rope.gather_decode, sequences=5)
    for model in models.VIDEO_MODELS:
        small = replace(model, layout=replace(model.layout, frame_tokens=3))
        for restore, heads_first in ((False, False), (True, False), (False, True), (True, True)):
            options = {"model": small, "restore": restore, "heads_first": heads_first}
            name = f"{model.name} {restore=} {heads_first=}"
            yield name, partial(bench.video.placement, **options)
    for model in models.TOPK_MODELS:
        for queries, keys in ((512, 512), (100, 4096)):
            options = {"model": model, "queries": queries, "keys": keys}
            yield f"{model.name} {keys}", partial(bench.topk.block_scores, **options)
    for dtype in (torch.bfloat16, torch.float32, torch.int8):
        matrix = {"rows": 24, "columns": 256, "dtype": dtype}
        for name in ("prune", "compress", "decompress", "mask"):
            yield f"{name} {dtype}", partial(getattr(bench.sparse24, name), **matrix)
        if dtype.is_floating_point:
            yield f"product {dtype}", partial(bench.sparse24.add_product, **matrix, tokens=7)


@on_each_device
@pytest.mark.parametrize("build", [pytest.param(b, id=name) for name, b in small_workloads()])
def test_baselines_compute_what_skiptile_does(build, device):
    def fresh():
        torch.manual_seed(0)
        return build(device)

    workload = fresh()
    expected = workload.run()
    # Only the operations that work in place do inexact arithmetic.
    tolerance = {"rtol": 0.02, "atol": 0.05}
    if workload.output != "in place":
        tolerance = {"rtol": 1e-6, "atol": 0}
    assert workload.baselines
    for name in workload.baselines:
        torch.testing.assert_close(fresh().baselines[name](), expected, **tolerance)


def test_block_scores_counts_only_the_scores_it_needs():
    model = models.TopkModel("one head", 1, 1, 64, topk.Config(init_blocks=1, local_blocks=2))
    workload = bench.topk.block_scores("cpu", model, queries=1, keys=640)
    # Of ten blocks, 1 to 7 are pooled, and they cover compressed keys 3 to 31.
    assert workload.bytes_moved == 29 * 2 + 10 * 4


def test_bench_covers_every_kernel():
    for device in "cpu", "cuda":
        cases = bench.select(device, [])
        assert {case.operation for case in cases} == set(OPERATIONS) - NO_KERNEL
        assert len({case.name for case in cases}) == len(cases)


@on_each_device
def test_bench_json_on_standard_output(device, capsys):
    assert main(["bench", "--device", device, "--only", "GATHER*decode", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["device_name"] == devices.describe(device)
    (case,) = document["cases"]
    assert case["name"].startswith("rope.gather_decode")
    times = {name: baseline["seconds"] for name, baseline in case["baselines"].items()}
    assert case["fastest_baseline"] == min(times, key=times.get)
    assert case["vs_pytorch"] == pytest.approx(min(times.values()) / case["seconds"])
    assert case["vs_copy"] == pytest.approx(case["copy"]["seconds"] / case["seconds"])
    assert case["tb_per_s"] == pytest.approx(case["bytes"] / case["seconds"] / 1e12)


def out_of_memory():
    raise torch.OutOfMemoryError("no room for 3 GiB")


@pytest.fixture
def fragile_cases(monkeypatch):
    def cases(device):
        def fine():
            return torch.ones(1024, device=device)

        baselines = {"greedy": out_of_memory, "modest": fine}
        yield Case("unbuildable", "case", out_of_memory)
        yield Case("buildable", "case", lambda: Workload("4", "out=", fine, baselines, 4096))

    monkeypatch.setattr(bench.rope, "cases", cases)


@on_each_device
def test_bench_reports_failures_in_their_rows(device, fragile_cases, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "--device", device, "--only", "buildable", "--json", str(path)]) == 1
    unbuildable, buildable = json.loads(path.read_text())["cases"]
    assert "no room" in unbuildable["error"]
    assert "no room" in buildable["baselines"]["greedy"]["error"]
    assert buildable["seconds"] > 0
    assert buildable["fastest_baseline"] == "modest"
    assert "modest; greedy failed: OutOfMemoryError: no room" in capsys.readouterr().out


def test_a_narrow_terminal_still_shows_failures(fragile_cases, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "console", lambda: Console(width=80))
    main(["bench", "--only", "buildable"])
    output = capsys.readouterr().out
    assert "greedy failed" in output
    assert "vs PyTorch" in output
    assert "Shape" not in output


def test_bench_refuses_bad_options_before_measuring(tmp_path, capsys):
    assert "'ropes'" in error_line(capsys, "bench", "--only", "video", "ropes")
    path = tmp_path / "absent" / "results.json"
    assert str(path) in error_line(capsys, "bench", "--json", path)


def test_bench_says_that_it_needs_torch(run_without_torch):
    process = run_without_torch("bench")
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert "needs PyTorch" in line
