"""Tells whether a tensor has been written to, in eager mode and under torch.compile."""

import itertools

import torch
from torch.compiler import is_dynamo_compiling

from .._dispatch import constant_when_compiled

_serial_numbers = itertools.count()


def _traced_marker(x: torch.Tensor) -> torch.Tensor:
    # Each trace counts from zero, so its count means nothing to another.
    serial = vars(x).setdefault("_skiptile_serial", next(_serial_numbers))
    return x.new_empty(serial, 0 if x.is_inference() else x._version, 0)


# Dynamo cannot branch on `x._version`, but it can on a shape that is worked out from it. Nothing
# reads the marker itself, so compilers drop the call.
_library = torch.library.Library("skiptile_tracing", "DEF")
_library.define("write_marker(Tensor x) -> Tensor")
_library.impl("write_marker", lambda x: x.new_empty(0, 0, 0), "CompositeExplicitAutograd")
torch.library.register_fake("skiptile_tracing::write_marker", _traced_marker, lib=_library)
_marker = torch.ops.skiptile_tracing.write_marker.default


@constant_when_compiled
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # if it is traced, PyTorch 2.10 always says so


def write_stamp(x: torch.Tensor) -> object:
    """A value that changes when `x` is written to, or None if PyTorch keeps no count for it."""
    if is_dynamo_compiling():
        return None if _is_exporting() else tuple(_marker(x).shape)
    return None if type(x) is not torch.Tensor or x.is_inference() else x._version
