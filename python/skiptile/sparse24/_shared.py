"""Runs layers that are called with the same tensor, such as q, k and v, as one product."""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._linear import fills_its_bands
from ._product import product
from ._writes import write_stamp

if TYPE_CHECKING:
    from ._module import SparseLinear


class Joined(NamedTuple):
    """A layer's place among weights that lie end to end.

    Before each step, compiled code checks all that it read when it was traced. So it reads this,
    which is cheap to check, and neither the `SharedInput` nor the other layers.
    """

    place: int
    part: Tensor  # the layer's own weight, unless someone has replaced that
    whole: Tensor
    scale: Tensor | None
    rows: tuple[int, ...]


class _Results(NamedTuple):
    x: Tensor
    stamp: object
    whole: Tensor
    has_bias: bool
    parts: list[Tensor | None]  # each is taken once


class _Tray:
    """Where a first layer leaves the results of the others."""

    results: _Results | None = None


_traced_tray = _Tray()  # for every set of layers, since they run one after another


class SharedInput(_Tray):
    """Keeps its layers' weights end to end."""

    def __init__(self, count: int) -> None:
        # Weak, because a cycle would keep a deleted model on the GPU until the collector runs.
        self._layers: list[weakref.ref[SparseLinear] | None] = [None] * count

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, and the layers that were copied with it enrol again."""
        return SharedInput, (len(self._layers),)

    def enrol(self, index: int, layer: "SparseLinear") -> bool:
        """False if the place is taken."""
        if self._layers[index] is not None:
            return False
        self._layers[index] = weakref.ref(layer)
        return True

    def refresh(self) -> None:
        """Call after any change to a layer's weight. Weights that are still joined do not move."""
        self.results = None
        layers = [layer for one in self._layers if one and (layer := one()) is not None]
        parts = [layer._packed for layer in layers if layer._packed is not None]
        is_complete = len(parts) == len(self._layers)
        if is_complete and all(one._joined and one._joined.part is one._packed for one in layers):
            return
        for layer in layers:
            layer._joined = None
        if not is_complete or len({(x.dtype, x.device) for x in parts}) > 1:
            return
        if not all(fills_its_bands(layer._as_packed()) for layer in layers):
            return
        rows = tuple(layer.out_features for layer in layers)
        whole, scale = torch.cat(parts), None
        if scales := [layer._scale for layer in layers if layer._scale is not None]:
            scale = torch.cat(scales)
            for layer, own_scale in zip(layers, scale.split(rows), strict=True):
                layer._scale = own_scale
        for place, part in enumerate(whole.split([len(part) for part in parts])):
            layers[place]._packed = part
            layers[place]._joined = Joined(place, part, whole, scale, rows)

    def biases(self) -> list[Tensor] | None:
        """Of every layer or of none. Anyone may change or replace them, so no copy is kept."""
        biases = []
        for reference in self._layers:
            if reference is None or (layer := reference()) is None:
                return None
            if (bias := layer._bias()) is not None:
                biases.append(bias)
        return None if 0 < len(biases) < len(self._layers) else biases


def _tray_of(layer: "SparseLinear") -> _Tray | None:
    return _traced_tray if is_dynamo_compiling() else layer._shared


def multiply_for_all(
    layer: "SparseLinear", joined: Joined, bias: Tensor | None, x: Tensor
) -> Tensor | None:
    """The result of a first layer; None if it must multiply for itself."""
    # A model may need each result to be contiguous. For more than one token that takes copies,
    # which cost what the one product saves, unless a compiler folds them into the next step.
    compiling, rows, columns = is_dynamo_compiling(), joined.rows, layer.in_features
    if not (compiling or x.numel() == columns) or (stamp := write_stamp(x)) is None:
        return None
    if (tray := _tray_of(layer)) is None:
        return None
    if not compiling or bias is not None:  # otherwise a layer that has a bias refuses its part
        if (shared := layer._shared) is None or (biases := shared.biases()) is None:
            return None
        bias = torch.cat(biases) if biases else None
    whole = product(x, joined.whole, bias, joined.scale, sum(rows), columns)
    first: Tensor
    if compiling:
        first, *others = [part.contiguous() for part in whole.split(rows, -1)]
    else:
        first, *others = whole.unsafe_split_with_sizes(rows, -1)
    tray.results = _Results(x, stamp, joined.whole, bias is not None, [None, *others])
    return first


def take_part(
    layer: "SparseLinear", joined: Joined, bias: Tensor | None, x: Tensor
) -> Tensor | None:
    """The same for a later layer, if its input is the first one's and is unchanged."""
    tray = _tray_of(layer)
    if tray is None or (results := tray.results) is None or results.whole is not joined.whole:
        return None
    parts, place = results.parts, joined.place
    part, parts[place] = parts[place], None
    if place == len(parts) - 1:
        tray.results = None
    is_own = results.has_bias == (bias is not None) and results.stamp == write_stamp(x)
    return part if is_own and results.x is x else None
