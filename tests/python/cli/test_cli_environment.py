"""The command among users' files, pipes, terminals and devices."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from helpers import on

import skiptile
from skiptile import _native, bench, demo
from skiptile._tools import devices
from skiptile.cli import main

QUICK = ["bench", "--device", "cpu", "--only", "gather_decode"]


@pytest.fixture
def capture(tmp_path):
    shapes = {"q": (50, 2, 32), "k": (50, 2, 32), "v": (50, 2, 32), "weight": (4, 4)}
    path = tmp_path / "layer-\u00e9\u5c42.svg"
    safetensors.torch.save_file({name: torch.randn(shape) for name, shape in shapes.items()}, path)
    return path


def command(*arguments, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [sys.executable, "-m", "skiptile", *arguments],
        env={**os.environ, **environment},
        stdout=stdout,
        stderr=subprocess.PIPE,
    )


@pytest.mark.parametrize("flag", ["--json", "--plot"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_bench_never_writes_its_input(capture, flag, link, capsys):
    output, before = capture.with_name("link.svg") if link else capture, capture.read_bytes()
    if link:
        link(capture, output)
    assert main([*QUICK, "--tensors", str(capture), flag, str(output)]) == 2
    assert "it is the input" in capsys.readouterr().err
    assert capture.read_bytes() == before


def test_bench_refuses_one_file_for_both_outputs(tmp_path, capsys):
    assert main([*QUICK, "--json", f"{tmp_path}/a.svg", "--plot", f"{tmp_path}/./a.svg"]) == 2
    assert "both name" in capsys.readouterr().err


def test_bench_keeps_a_write_protected_file(capture, capsys):
    capture.chmod(0o444)
    assert main([*QUICK, "--json", str(capture)]) == 2
    assert "write-protected" in capsys.readouterr().err


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", [["info"], ["--help"], ["demo", "--device", "cpu"]], ids=str)
def test_a_closed_pipe_ends_the_command_quietly(arguments, closed_pipe):
    process = command(*arguments, stdout=closed_pipe, PYTHONUNBUFFERED="")
    assert (process.returncode, process.stderr) == (141, b"")


def test_a_closed_pipe_loses_no_measurement(closed_pipe, tmp_path):
    process = command(*QUICK, "--json", tmp_path / "out.json", stdout=closed_pipe)
    assert (process.returncode, process.stderr) == (141, b"")
    assert json.loads((tmp_path / "out.json").read_text())["cases"][0]["seconds"] > 0


def test_a_terminal_that_is_not_utf8(capture):
    process = command("demo", "--device", "cpu", "--tensors", capture, PYTHONIOENCODING="latin-1")
    assert (process.returncode, process.stderr) == (0, b"")
    assert "layer-\u00e9\\u5c42" in process.stdout.decode("latin-1")


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_running_out_of_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr(demo.Inputs, "seeded", lambda: allocate(2**55))
    assert main(["demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("skiptile demo: out of memory")


def test_info_as_json(capsys):
    assert main(["info", "--json"]) == 0
    facts, machine = json.loads(capsys.readouterr().out), _native.platform()
    assert (facts["skiptile"], facts["threads"]) == (skiptile.__version__, machine.threads)
    assert tuple(gpu["name"] for gpu in facts["gpus"]) == machine.gpus


@on("cuda")
def test_info_says_which_code_a_gpu_runs(device, capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    major, minor = torch.cuda.get_device_capability(0)
    capability = 10 * major + minor
    has_binary = f"sm_{capability}" in facts["cuda_build"]
    assert facts["gpus"][0]["capability"] == capability
    assert facts["gpus"][0]["compiled_for"] == (capability if has_binary else 80)


def test_list_names_the_cases_and_runs_none(monkeypatch, capsys):
    monkeypatch.delattr(bench, "measure")
    assert main(["bench", "--device", "cpu", "--list", "--only", "dense 32k d128"]) == 0
    assert capsys.readouterr().out == "attention.dense 32k d128 causal\n"


def test_a_gpu_can_be_chosen_by_its_index(monkeypatch, capsys):
    machine, chosen = replace(_native.platform(), gpus=("first", "second")), []
    monkeypatch.setattr(_native, "platform", lambda: machine)
    monkeypatch.setattr(devices, "cuda_problem", lambda: "")
    monkeypatch.setattr(devices, "multiplies_fp8", lambda device: True)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert main(["bench", "--list", "--device", "cuda:1"]) == 0
    assert main(["bench", "--list", "--device", "cuda:2"]) == 2
    assert chosen == [1]
    assert "the last GPU here is cuda:1" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device", "cuda:x"])


@on("cuda")
def test_the_demo_runs_on_the_last_gpu(device):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    assert command("demo", "--device", last).returncode == 0
