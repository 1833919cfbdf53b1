"""Demo checks for packed 2:4 weights. The reference has no packed form, so each uses `pack`."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference, sparse24
from .._tools import devices
from .arrays import Arrays, to_float64
from .check import Check, Verdict, bit_exact, first_failure, within_rounding
from .inputs import Inputs

_MAX_ROWS, _MAX_COLUMNS = 1024, 2048
_FEW_TOKENS, _MANY_TOKENS = 16, 300  # a GPU has a kernel for each
_LARGEST_FP8 = 448


class _Layer:
    def __init__(self, inputs: Inputs, arrays: Arrays) -> None:
        self._inputs, self._arrays = inputs, arrays

    @cached_property
    def _weight(self) -> NDArray[np.float64]:
        dense = self._arrays.put(self._inputs.weight[:_MAX_ROWS, :_MAX_COLUMNS])
        return reference.sparse24.prune(to_float64(dense))

    @cached_property
    def _portable(self) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
        return reference.sparse24.compress(self._weight)

    def _activations(self, tokens: int) -> NDArray[np.float32]:
        return np.resize(self._inputs.v, (tokens, self._weight.shape[1]))

    def _in_fp8(self, matrix: NDArray[Any]) -> tuple[Any, Any]:
        """The matrix with each row scaled to fill fp8's range, and the scales."""
        largest = np.abs(matrix).max(axis=1)
        scale = np.where(largest > 0, largest / _LARGEST_FP8, 1)
        put = self._arrays.put
        return put(matrix / scale[:, None], "float8_e4m3fn"), put(scale, "float32")

    def _round_trip(self, weight_or_pair: Any) -> Verdict:
        values, meta = sparse24.unpack(sparse24.pack(weight_or_pair))
        expected_values, expected_meta = self._portable
        return first_failure(bit_exact(values, expected_values), bit_exact(meta, expected_meta))

    def _product(self, x: Any, weight: Any, scale: Any = None, x_scale: Any = None) -> Verdict:
        bias = self._arrays.put(np.resize(self._inputs.k, len(weight)))
        result = sparse24.linear(x, sparse24.pack(weight, scale=scale), bias, x_scale=x_scale)
        given = {"x": x, "weight": weight, "bias": bias, "scale": scale, "x_scale": x_scale}
        exact = {name: to_float64(array) for name, array in given.items() if array is not None}
        magnitude = reference.sparse24.linear(**{name: abs(exact[name]) for name in exact})
        # Tensor cores keep only 14 bits of a running fp8 sum.
        loses_bits = scale is not None and self._arrays.device == "cuda"
        return within_rounding(
            result,
            reference.sparse24.linear(**exact),
            terms=weight.shape[1] // 2 + 1,
            magnitude=magnitude,
            narrowed=magnitude / 4 if loses_bits else 0.0,
        )

    def pack(self) -> Verdict:
        return self._round_trip(self._arrays.put(self._weight))

    def unpack(self) -> Verdict:
        values, meta = self._portable
        return self._round_trip((self._arrays.put(values), self._arrays.put(meta)))

    def linear(self, tokens: int) -> Verdict:
        put = self._arrays.put
        return self._product(put(self._activations(tokens)), put(self._weight))

    def linear_in_fp8(self, tokens: int) -> Verdict:
        x, x_scale = self._in_fp8(self._activations(tokens))
        weight, scale = self._in_fp8(self._weight)
        return self._product(x, weight, scale, x_scale)


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    layer = _Layer(inputs, arrays)
    yield Check("sparse24.pack", "dense weight, and back", layer.pack)
    yield Check("sparse24.unpack", "values and meta", layer.unpack)
    for tokens in (_FEW_TOKENS, _MANY_TOKENS):
        yield Check("sparse24.linear", f"{tokens} tokens, bias", partial(layer.linear, tokens))
        if devices.multiplies_fp8(arrays.device):
            in_fp8 = partial(layer.linear_in_fp8, tokens)
            yield Check("sparse24.linear", f"{tokens} tokens, fp8 with scales", in_fp8)
