"""Reference for `skiptile.sparse24`. Matrices are [N, K], or [L, N, K] for a batch."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_PADDING_NIBBLE = 0xE
_NIBBLE_SHIFTS = 4 * np.arange(8)


def _split(matrix: NDArray[Any], size: int) -> NDArray[Any]:
    return matrix.reshape(*matrix.shape[:-1], matrix.shape[-1] // size, size)


def _join(groups: NDArray[Any]) -> NDArray[Any]:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])


def _scatter(kept: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[Any]:
    """The dense matrix that has each group's two `kept` elements at `columns`, and +0 elsewhere."""
    groups = np.zeros((*kept.shape[:-1], 4), kept.dtype)
    np.put_along_axis(groups, columns, kept, axis=-1)
    return _join(groups)


def _pack(columns: NDArray[np.int64]) -> NDArray[np.int32]:
    *rows, groups, _ = columns.shape
    nibbles = np.full((*rows, -(-groups // 8) * 8), _PADDING_NIBBLE, np.int64)
    nibbles[..., :groups] = columns[..., 0] + 4 * columns[..., 1]
    words: NDArray[np.int64] = (_split(nibbles, 8) << _NIBBLE_SHIFTS).sum(axis=-1)
    return words.astype(np.uint32).view(np.int32)


def _unpack(meta: ArrayLike, groups: int) -> NDArray[np.int64]:
    words = np.asarray(meta).astype(np.int64)
    nibbles = _join((words[..., None] >> _NIBBLE_SHIFTS) & 0xF)[..., :groups]
    first, second = nibbles % 4, nibbles // 4
    if (first >= second).any():
        raise ValueError("reference.sparse24: meta has a nibble whose columns do not ascend")
    return np.stack([first, second], axis=-1)


def prune(weight: ArrayLike, scores: ArrayLike | None = None) -> NDArray[Any]:
    """`weight` with all but the two best-scoring elements of each group set to +0."""
    dense = np.asarray(weight)
    merit = np.abs(dense.astype(np.float64)) if scores is None else np.asarray(scores, np.float64)
    merit = _split(merit, 4)
    is_nan = np.isnan(merit)
    # A stable sort, so ties keep column order. The last key counts most.
    best_first = np.lexsort((np.where(is_nan, 0.0, -merit), ~is_nan), axis=-1)
    columns = best_first[..., :2]
    return _scatter(np.take_along_axis(_split(dense, 4), columns, axis=-1), columns)


def compress(weight: ArrayLike) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The values and meta of a 2:4 matrix."""
    groups = _split(np.asarray(weight), 4)
    non_zero = groups.astype(np.float64) != 0
    crowded = np.argwhere(non_zero.sum(axis=-1) > 2)
    if len(crowded):
        row, group = crowded[0][-2:]
        raise ValueError(
            f"reference.sparse24.compress: too many non-zeros at row {row}, column {4 * group}"
        )
    # Non-zeros are kept first; zeros fill up from the last column.
    priority = 4 * non_zero + np.arange(4)
    columns = np.sort(np.argsort(priority, axis=-1)[..., 2:], axis=-1)
    return _join(np.take_along_axis(groups, columns, axis=-1)), _pack(columns)


def decompress(values: ArrayLike, meta: ArrayLike) -> NDArray[Any]:
    """The dense matrix of `values` and `meta`."""
    kept = _split(np.asarray(values), 2)
    return _scatter(kept, _unpack(meta, kept.shape[-2]))


def mask(weight: ArrayLike, meta: ArrayLike) -> NDArray[Any]:
    """`weight` with +0 in the columns that `meta` does not keep."""
    groups = _split(np.asarray(weight), 4)
    columns = _unpack(meta, groups.shape[-2])
    return _scatter(np.take_along_axis(groups, columns, axis=-1), columns)


def product(values: ArrayLike, meta: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """A [M, K], given as `values` and `meta`, times b [N, K] transposed."""
    dense = decompress(np.asarray(values, np.float64), meta)
    result: NDArray[np.float64] = dense @ np.asarray(b, np.float64).swapaxes(-1, -2)
    return result


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    x_scale: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """x [..., K] times the dense weight [N, K] transposed, scaled by token and row, plus bias."""
    result: NDArray[np.float64] = np.asarray(x, np.float64) @ np.asarray(weight, np.float64).T
    if x_scale is not None:
        result *= np.asarray(x_scale, np.float64)[..., None]
    if scale is not None:
        result *= np.asarray(scale, np.float64)
    if bias is not None:
        result += np.asarray(bias, np.float64)
    return result
