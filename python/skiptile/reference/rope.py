"""Reference for `skiptile.rope`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def axis_map(layout: str, sections: Sequence[int]) -> list[int]:
    """The position axis of each frequency."""
    frequencies = range(sum(sections))
    if layout == "chunked":
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    if layout == "interleaved":
        return [j % 3 if j < 3 * sections[j % 3] else 0 for j in frequencies]
    if layout == "ernie":
        height, width, _ = sections
        return [1 + j % 2 if j < height + width else 0 for j in frequencies]
    if layout == "round_robin":
        axes: list[int] = []
        for j in frequencies:
            in_turn = (j % 3, (j + 1) % 3, (j + 2) % 3)
            axes.append(next(axis for axis in in_turn if axes.count(axis) < sections[axis]))
        return axes
    raise ValueError(f"reference.rope.axis_map: unknown layout {layout!r}")


def apply(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    positions: ArrayLike | None,
    *,
    axes: ArrayLike | None = None,
    pairing: str = "half",
) -> NDArray[np.float64]:
    """x [..., tokens, heads, head_dim], rotated by the tables cos and sin [max_position, F]."""
    rotated = np.array(x, np.float64)
    cos_table, sin_table = np.asarray(cos, np.float64), np.asarray(sin, np.float64)
    j = np.arange(cos_table.shape[1])

    # The table row of each token and frequency; a last dimension of 1 serves all frequencies.
    if positions is None:
        rows = np.arange(rotated.shape[-3])[:, None]
    elif axes is None:
        rows = np.asarray(positions, np.int64)[..., None]
    else:
        rows = np.moveaxis(np.asarray(positions, np.int64)[np.asarray(axes, np.int64)], 0, -1)
    if (rows < 0).any():
        raise ValueError("reference.rope.apply: a position is negative")
    token_cos, token_sin = cos_table[rows, j][..., None, :], sin_table[rows, j][..., None, :]

    first, second = {"half": (j, j + len(j)), "adjacent": (2 * j, 2 * j + 1)}[pairing]
    a, b = rotated[..., first], rotated[..., second]
    rotated[..., first] = a * token_cos - b * token_sin
    rotated[..., second] = b * token_cos + a * token_sin
    return rotated


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    eps: float = 1e-6,
    across_heads: bool = False,
    weight_offset: float = 0.0,
) -> NDArray[np.float64]:
    """x [..., heads, head_dim] over the root of its mean square, times the weight."""
    values = np.asarray(x, np.float64)
    dims = (-2, -1) if across_heads else (-1,)
    factors = np.asarray(weight, np.float64).reshape(values.shape[dims[0] :]) + weight_offset
    count = max(factors.size, 1)
    normed: NDArray[np.float64] = values / np.sqrt(
        (values**2).sum(dims, keepdims=True) / count + eps
    )
    return normed * factors


def write_slots(pages: ArrayLike, x: ArrayLike, slots: ArrayLike) -> NDArray[np.float64]:
    """pages [pages, page_size, heads, head_dim], with each token of x in its slot but for -1."""
    written, tokens, places = np.array(pages, np.float64), np.asarray(x), np.asarray(slots)
    for token in np.ndindex(places.shape):
        if places[token] != -1:
            written[divmod(places[token], written.shape[1])] = tokens[token]
    return written


def _checked_lengths(lengths: ArrayLike, rows: int) -> list[int]:
    counts = [int(length) for length in np.asarray(lengths)]
    if any(not 0 <= count <= rows for count in counts):
        raise ValueError(f"reference.rope: lengths must be from 0 to {rows}")
    return counts


def gather_prefill(cache: ArrayLike, lengths: ArrayLike) -> NDArray[Any]:
    """The first L rows of the cache for each length L, one after another."""
    table = np.asarray(cache)
    counts = _checked_lengths(lengths, len(table))
    return table[np.array([row for count in counts for row in range(count)], np.int64)]


def gather_decode(cache: ArrayLike, lengths: ArrayLike) -> NDArray[Any]:
    """Row L - 1 of the cache for each length L; zeros where L is 0."""
    table = np.asarray(cache)
    counts = _checked_lengths(lengths, len(table))
    gathered = np.zeros((len(counts), table.shape[1]), table.dtype)
    for slot, count in enumerate(counts):
        if count:
            gathered[slot] = table[count - 1]
    return gathered
