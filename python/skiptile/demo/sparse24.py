"""Demo checks for skiptile.sparse24.

Each operation gets its arguments from the reference, so a fault shows in its own row alone.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference, sparse24
from .arrays import Arrays, to_float64
from .check import Check, Verdict, bit_exact, first_failure, within_rounding
from .inputs import Inputs

_MAX_ROWS, _MAX_COLUMNS = 1024, 2048
_TOKENS = 48


class _Weight:
    """The checks on one matrix, which share the reference's pruned and compressed forms."""

    def __init__(self, arrays: Arrays, dense: NDArray[Any], x: NDArray[Any], dtype: str) -> None:
        self._arrays, self._unrounded, self._x, self._dtype = arrays, dense, x, dtype

    def _put(self, values: NDArray[Any]) -> Any:
        return self._arrays.put(values, self._dtype)

    @cached_property
    def _dense(self) -> NDArray[np.float64]:
        return to_float64(self._put(self._unrounded))

    @cached_property
    def _pruned(self) -> NDArray[np.float64]:
        return reference.sparse24.prune(self._dense)

    @cached_property
    def _compressed(self) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
        return reference.sparse24.compress(self._pruned)

    def prune(self) -> Verdict:
        return bit_exact(sparse24.prune(self._put(self._dense)), self._pruned)

    def prune_by_wanda_scores(self) -> Verdict:
        scores = self._arrays.put(np.abs(self._dense) * np.linalg.norm(self._x, axis=0), "float32")
        return bit_exact(
            sparse24.prune(self._put(self._dense), scores),
            reference.sparse24.prune(self._dense, to_float64(scores)),
        )

    def compress(self) -> Verdict:
        values, meta = sparse24.compress(self._put(self._pruned))
        expected_values, expected_meta = self._compressed
        return first_failure(bit_exact(values, expected_values), bit_exact(meta, expected_meta))

    def decompress(self) -> Verdict:
        values, meta = self._compressed
        return bit_exact(
            sparse24.decompress(self._put(values), self._arrays.put(meta)),
            reference.sparse24.decompress(values, meta),
        )

    def mask(self) -> Verdict:
        _, meta = self._compressed
        weight = self._put(self._dense)
        sparse24.mask_(weight, self._arrays.put(meta))
        return bit_exact(weight, reference.sparse24.mask(self._dense, meta))

    def add_product(self) -> Verdict:
        values, meta = self._compressed
        b = self._put(self._x)
        d = self._put(np.resize(self._x, (len(values), len(self._x))))
        before, x = to_float64(d), to_float64(b)
        sparse24.add_product_(d, self._put(values), self._arrays.put(meta), b)
        return within_rounding(
            d,
            before + reference.sparse24.product(values, meta, x),
            terms=values.shape[1] + 1,
            magnitude=np.abs(before) + reference.sparse24.product(np.abs(values), meta, np.abs(x)),
        )


def _quantized(weight: NDArray[np.float32]) -> NDArray[np.int8]:
    largest = np.abs(weight).max(axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    quantized: NDArray[np.int8] = np.rint(weight / largest * 127).astype(np.int8)
    return quantized


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    dense = inputs.weight[:_MAX_ROWS, :_MAX_COLUMNS]
    activations = np.resize(inputs.v, (_TOKENS, dense.shape[1]))
    floats = _Weight(arrays, dense, activations, arrays.dtype)
    # Quantizing makes many ties and zeros, which are the format's corner cases.
    integers = _Weight(arrays, _quantized(dense), activations, "int8")
    yield Check("sparse24.prune", "by magnitude", floats.prune)
    yield Check("sparse24.prune", "by Wanda scores", floats.prune_by_wanda_scores)
    yield Check("sparse24.prune", "quantized", integers.prune)
    yield Check("sparse24.compress", "values and meta", floats.compress)
    yield Check("sparse24.compress", "quantized", integers.compress)
    yield Check("sparse24.decompress", "values and meta", floats.decompress)
    yield Check("sparse24.mask_", "dense weight", floats.mask)
    yield Check("sparse24.add_product_", f"{_TOKENS} tokens", floats.add_product)
