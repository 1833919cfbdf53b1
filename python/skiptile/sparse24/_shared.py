"""Runs layers that are called with the same tensor, such as q, k and v, as one product."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._linear import fills_its_bands
from ._product import product
from ._writes import write_stamp

if TYPE_CHECKING:
    from ._module import SparseLinear


class SharedInput:
    """Keeps its layers' weights end to end. The first layer's call multiplies by them all.

    Each other layer then takes its part, if its input is that same tensor and is unchanged.
    """

    def __init__(self, count: int) -> None:
        # Weak, because a cycle would keep a deleted model on the GPU until the collector runs.
        self._layers: list[weakref.ref[SparseLinear] | None] = [None] * count
        self._waiting: list[tuple[Tensor, object, Tensor] | None] = [None] * count
        self._separate()

    def _separate(self) -> None:
        self._data: Tensor | None = None
        self._scale: Tensor | None = None
        self._parts: list[Tensor | None] = [None] * len(self._layers)
        self._rows: list[int] = []
        self._columns = 0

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
        self._waiting = [None] * len(self._layers)
        layers = [layer for one in self._layers if one and (layer := one()) is not None]
        parts = [layer._packed for layer in layers if layer._packed is not None]
        if list(map(id, parts)) == list(map(id, self._parts)):
            return
        self._separate()
        if len(parts) < len(self._layers) or len({(x.dtype, x.device) for x in parts}) > 1:
            return
        if not all(fills_its_bands(layer._as_packed()) for layer in layers):
            return
        self._rows = [layer.out_features for layer in layers]
        self._columns = layers[0].in_features
        self._data = torch.cat(parts)
        self._parts = [*self._data.split([len(part) for part in parts])]
        for layer, part in zip(layers, self._parts, strict=True):
            layer._packed = part
        if scales := [layer._scale for layer in layers if layer._scale is not None]:
            self._scale = torch.cat(scales)
            for layer, scale in zip(layers, self._scale.split(self._rows), strict=True):
                layer._scale = scale

    def result(self, index: int, data: Tensor, x: Tensor) -> Tensor | None:
        """The result of the layer at `index`, whose weight is `data`; None if it must multiply."""
        if data is not self._parts[index]:
            return None
        if index:
            if (waiting := self._waiting[index]) is None:
                return None
            self._waiting[index] = None
            return waiting[2] if waiting[1] == write_stamp(x) and waiting[0] is x else None

        # A model may need each result to be contiguous. For more than one token that takes copies,
        # which cost what the one product saves, unless a compiler folds them into the next step.
        compiling, rows, columns = is_dynamo_compiling(), self._rows, self._columns
        if not (compiling or x.numel() == columns) or (stamp := write_stamp(x)) is None:
            return None
        biases = []
        for reference in self._layers:
            if reference is None or (layer := reference()) is None:
                return None
            if (bias := layer._bias()) is not None:
                biases.append(bias)
        if self._data is None or 0 < len(biases) < len(rows):
            return None
        # Biases are parameters, which anyone may change or replace, so no copy of them is kept.
        bias = torch.cat(biases) if biases else None
        whole = product(x, self._data, bias, self._scale, sum(rows), columns)
        if compiling:
            results: tuple[Tensor, ...] = tuple(part.contiguous() for part in whole.split(rows, -1))
        else:
            results = whole.unsafe_split_with_sizes(rows, -1)
        for other in range(1, len(rows)):
            self._waiting[other] = x, stamp, results[other]
        return results[0]
