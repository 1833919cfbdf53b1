"""`skiptile info`: what this build can run on this machine."""

import json
from typing import Any

from .. import __version__, _native
from .._arrays import HAS_TORCH
from .._tools.devices import cpu_name

if HAS_TORCH:
    import torch


def _gpu(index: int, name: str) -> dict[str, Any]:
    code = problem = None
    try:
        code = _native.function("gpu_code")(index)
    except RuntimeError as error:
        problem = str(error)
    capability = _native.function("gpu_capability")(index)
    return {"name": name, "capability": capability, "compiled_for": code, "problem": problem}


def _facts() -> dict[str, Any]:
    machine = _native.platform()
    return {
        "skiptile": __version__,
        "cuda_build": machine.cuda_build or None,
        "gpus": [_gpu(index, name) for index, name in enumerate(machine.gpus)],
        "gpu_problem": machine.gpu_problem or None,
        "cpu": cpu_name(),
        "cpu_isa": machine.cpu_isa,
        "cpu_isas": machine.cpu_isas,
        "threads": machine.threads,
        "pytorch": str(torch.__version__) if HAS_TORCH else None,
    }


def _gpu_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for index, gpu in enumerate(facts["gpus"]):
        code = gpu["problem"] or f"runs the code for sm_{gpu['compiled_for']}"
        rows.append((f"GPU {index}", f"{gpu['name']} (sm_{gpu['capability']}; {code})"))
    return rows or [("GPU", f"none ({facts['gpu_problem']})" if facts["gpu_problem"] else "none")]


def run(*, as_json: bool = False) -> int:
    facts = _facts()
    if as_json:
        print(json.dumps(facts, indent=2))
        return 0
    build = facts["cuda_build"]
    rows = [
        ("skiptile", facts["skiptile"]),
        ("Back ends", f"CPU, CUDA ({build})" if build else "CPU only (built without nvcc)"),
        *_gpu_rows(facts),
        ("CPU", facts["cpu"]),
        ("CPU ISA", f"{facts['cpu_isa']} (available: {', '.join(facts['cpu_isas'])})"),
        ("Threads", str(facts["threads"])),
        ("PyTorch", facts["pytorch"] or "not installed (NumPy arrays only)"),
    ]
    for label, value in rows:
        print(f"{label:<11}{value}")
    return 0
