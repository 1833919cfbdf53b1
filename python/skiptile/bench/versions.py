"""The version of each library behind a baseline."""

import importlib.metadata

import torch

from .case import FLASH_ATTENTION_4, SAGE_ATTENTION


def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _dotted(number: int | None, major_unit: int) -> str | None:
    if number is None:
        return None
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def of_baselines(device: str) -> dict[str, str]:
    pytorch = str(torch.__version__)
    versions: dict[str, str | None] = {"PyTorch": pytorch}
    if device == "cuda":
        versions |= {
            "cuDNN": _dotted(torch.backends.cudnn.version(), 10_000),
            "cuBLAS": installed("nvidia-cublas") or installed("nvidia-cublas-cu12"),
            "cuSPARSELt": _dotted(torch.backends.cusparselt.version(), 1000),
            "FlashAttention-2": f"as in PyTorch {pytorch}",
            FLASH_ATTENTION_4: installed("flash-attn-4"),
            SAGE_ATTENTION: installed("sageattention"),
            "Triton": installed("triton"),
            "diffusers": installed("diffusers"),
        }
    return {name: version for name, version in versions.items() if version}
