"""The build's own decisions, with stand-ins for NVIDIA's programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import skiptile

ROOT = Path(__file__).parents[3]
SERIALISED = (
    "ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to non wgmma instructions defining accumulator registers in function 'kernel'"
)


def report(target, spilled):
    return (
        f"ptxas info    : Compiling entry function 'kernel' for '{target}'\n"
        "ptxas info    : Function properties for kernel\n"
        f"    64 bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads\n"
        "ptxas info    : Used 255 registers\n"
    )


def compile_with(output, mode="fail", status=0):
    nvcc = ["sh", "-c", f'printf %s "$0" >&2; exit {status}', output]
    launcher = ["sh", ROOT / "cmake/check-kernels.sh", mode]
    return subprocess.run([*launcher, *nvcc], capture_output=True, text=True)


@pytest.mark.parametrize("output", [SERIALISED, report("sm_90", 8), report("sm_90a", 8)])
def test_a_slow_hopper_kernel_fails_the_build_unless_it_is_allowed(output):
    refused, allowed = compile_with(output), compile_with(output, "warn")
    assert (refused.returncode, allowed.returncode) == (1, 0)
    assert "'kernel'" in allowed.stderr
    assert "SKIPTILE_ALLOW_SLOW_KERNELS" in refused.stderr


def test_other_reports_pass_in_silence_and_errors_are_kept():
    process = compile_with(report("sm_80", 8) + report("sm_90", 0) + report("sm_120", 8))
    assert (process.returncode, process.stderr) == (0, "")
    process = compile_with("kernel.cu(3): error: no such name", status=2)
    assert (process.returncode, process.stderr) == (2, "kernel.cu(3): error: no such name\n")


@pytest.mark.skipif(not shutil.which("cmake"), reason="no cmake")
@pytest.mark.parametrize(
    ("wanted", "gpus", "expected"),
    [
        ("AUTO", "", "80-real;90-real;80-virtual"),
        ("AUTO", "7.5 8.9 9.0", "80-real;90-real;80-virtual"),
        ("AUTO", "12.0 10.0 12.0", "80-real;90-real;120-real;100-real;80-virtual"),
        ("AUTO", "13.0", "80-real;90-real;80-virtual"),
        ("RELEASE", "", "80-real;90-real;100-real;120-real;80-virtual"),
        ("80-virtual", "12.0", "80-virtual"),
    ],
)
def test_the_architectures(wanted, gpus, expected, tmp_path):
    for name, lines in (("nvidia-smi", gpus), ("nvcc", "sm_80 sm_90 sm_100 sm_120")):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "choose.cmake").write_text(
        f"cmake_minimum_required(VERSION 3.25)\ninclude({ROOT}/cmake/CudaArchitectures.cmake)\n"
        f'skiptile_cuda_architectures(chosen {wanted})\nmessage(STATUS "${{chosen}}")\n'
    )
    process = subprocess.run(
        ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", "-P", tmp_path / "choose.cmake"],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert process.stdout == f"-- {expected}\n"
    assert ("too old for the sm_130" in process.stderr) == (gpus == "13.0")


def test_the_package_has_the_version_of_the_headers():
    assert f'\nversion = "{skiptile.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
