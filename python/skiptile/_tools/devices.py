"""Chooses the device that a command runs on, and names it."""

import contextlib
import os
import platform
from pathlib import Path

from .. import _native
from .._arrays import HAS_TORCH
from .errors import UsageError

if HAS_TORCH:
    import torch


def cuda_problem() -> str:
    """Why the commands cannot use a GPU; empty if they can."""
    machine = _native.platform()
    if not machine.cuda_build:
        return "this is a CPU-only build; reinstall skiptile with nvcc on the PATH"
    if not machine.gpus:
        return machine.gpu_problem or "no GPU was found"
    if not HAS_TORCH:
        return "GPU tensors need PyTorch, which is not installed"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use the GPU"
    return ""


def choose(requested: str | None) -> str:
    """The kind of device: as requested, or the best present. cuda:N becomes the current GPU."""
    if requested == "cpu":
        return "cpu"
    problem = cuda_problem()
    if requested is None:
        return "cpu" if problem else "cuda"
    _, _, index = requested.partition(":")
    if index and not problem and int(index) >= (count := len(_native.platform().gpus)):
        problem = f"the last GPU here is cuda:{count - 1}"
    if problem:
        raise UsageError(f"cannot use --device {requested}: {problem}")
    if index:
        torch.cuda.set_device(int(index))
    return "cuda"


def multiplies_fp8(device: str) -> bool:
    """Whether the commands can run `sparse24.linear` in fp8, which NumPy lacks."""
    if not HAS_TORCH or device == "cpu":
        return HAS_TORCH
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return hopper and os.environ.get("SKIPTILE_GPU_ISA") != "sm80"


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    machine = _native.platform()
    return f"{cpu_name()} ({machine.cpu_isa}, {machine.threads} threads)"
