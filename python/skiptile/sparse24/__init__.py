"""2:4 sparse weights: at most two non-zeros in each aligned group of four. See docs/sparse24.md."""

import importlib
from typing import Any

from ._format import add_product_, compress, decompress, mask_, prune
from ._linear import Packed, linear, pack, unpack

__all__ = [
    "Packed",
    "add_product_",
    "compress",
    "decompress",
    "linear",
    "mask_",
    "pack",
    "prune",
    "unpack",
]

# These need PyTorch, which is optional, so they load on first use.
_LAZY_MODULES = {
    "Report": "._convert",
    "SparseLinear": "._module",
    "convert": "._convert",
    "load": "._checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(_LAZY_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
