"""CUDA and CPU kernels for sparse, long-context and multimodal transformer inference."""

import importlib
from types import ModuleType

from . import _native, adaptive, attention, rope, sparse24, topk, video
from ._after_import import after_import as _after_import
from ._arrays import HAS_TORCH as _HAS_TORCH

__all__ = ["adaptive", "attention", "check", "rope", "sparse24", "topk", "video"]
__version__: str = _native.function("version")()


def check() -> None:
    """Raise, as ValueError, the first bad value that a GPU kernel has skipped, and forget it.

    Waits for every GPU that skiptile has used. On the CPU the call itself raises.
    """
    _native.function("check_faults")()


def __getattr__(name: str) -> ModuleType:
    # compat needs PyTorch, which is optional, so it loads on first use.
    if name == "compat":
        return importlib.import_module(".compat", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _register_quantizer(quantizers: ModuleType) -> None:
    # A program may use skiptile's kernels beside a transformers that is older than its registry.
    if hasattr(quantizers, "register_quantizer"):
        importlib.import_module(".sparse24._quantizer", __name__)


def _extend_peft(lora_model: ModuleType) -> None:
    if hasattr(lora_model, "dispatch_default"):  # which its first releases lack
        importlib.import_module(".sparse24._lora", __name__).extend(lora_model)


if _HAS_TORCH:
    _after_import("peft.tuners.lora.model", _extend_peft)
    _after_import("transformers.quantizers", _register_quantizer)
