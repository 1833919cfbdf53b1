"""`skiptile info`: what this build can run on this machine."""

from .. import __version__, _native
from .._arrays import HAS_TORCH
from .devices import cpu_name

if HAS_TORCH:
    import torch


def _gpu_rows(machine: _native.Platform) -> list[tuple[str, str]]:
    if machine.gpus:
        return [(f"GPU {index}", name) for index, name in enumerate(machine.gpus)]
    return [("GPU", f"none ({machine.gpu_problem})" if machine.gpu_problem else "none")]


def run() -> int:
    machine = _native.platform()
    back_ends = (
        f"CPU, CUDA ({machine.cuda_build})"
        if machine.cuda_build
        else "CPU only (built without nvcc)"
    )
    rows = [
        ("skiptile", __version__),
        ("Back ends", back_ends),
        *_gpu_rows(machine),
        ("CPU", cpu_name()),
        ("CPU ISA", f"{machine.cpu_isa} (available: {', '.join(machine.cpu_isas)})"),
        ("Threads", str(machine.threads)),
        ("PyTorch", str(torch.__version__) if HAS_TORCH else "not installed (NumPy arrays only)"),
    ]
    for label, value in rows:
        print(f"{label:<11}{value}")
    return 0
