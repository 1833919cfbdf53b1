"""Pruning and the portable format.

A matrix is [N, K], or [L, N, K] for a batch, and K is a multiple of 4.
"""

from .._arrays import AnyArray, Array, empty, shape_of
from .._dispatch import define

_prune = define(
    "sparse24.prune", "sparse24_prune(Tensor weight, Tensor? scores, Tensor(a!) out) -> ()"
)
_compress = define(
    "sparse24.compress",
    "sparse24_compress(Tensor weight, Tensor(a!) values, Tensor(b!) meta) -> ()",
)
_decompress = define(
    "sparse24.decompress", "sparse24_decompress(Tensor values, Tensor meta, Tensor(a!) out) -> ()"
)
_mask = define("sparse24.mask_", "sparse24_mask(Tensor(a!) weight, Tensor meta) -> ()")
_add_product = define(
    "sparse24.add_product_",
    "sparse24_add_product(Tensor(a!) d, Tensor values, Tensor meta, Tensor b) -> ()",
)


def prune(weight: Array, scores: AnyArray | None = None, *, out: Array | None = None) -> Array:
    """A copy of `weight` that keeps the two highest `scores` (default |weight|) of each group.

    NaN ranks highest, and a tie goes to the lower column.
    """
    if out is None:
        out = empty(weight, shape_of("sparse24.prune", "weight", weight, 2, 3))
    _prune(weight, scores, out)
    return out


def compress(weight: Array, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """The portable form of a 2:4 matrix: values [N, K / 2] and int32 meta [N, ceil(K / 32)].

    Synchronises on a GPU, to name the first group with more than two non-zeros.
    """
    if out is None:
        *rows, columns = shape_of("sparse24.compress", "weight", weight, 2, 3)
        out = (
            empty(weight, (*rows, columns // 2)),
            empty(weight, (*rows, (columns + 31) // 32), "int32"),
        )
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(
            f"sparse24.compress: out is a {type(out).__name__}, but must be a pair (values, meta)"
        )
    values, meta = out
    _compress(weight, values, meta)
    return values, meta


def decompress(values: Array, meta: AnyArray, *, out: Array | None = None) -> Array:
    """The dense matrix that `values` and `meta` describe."""
    if out is None:
        *rows, kept = shape_of("sparse24.decompress", "values", values, 2, 3)
        out = empty(values, (*rows, 2 * kept))
    _decompress(values, meta, out)
    return out


def mask_(weight: Array, meta: AnyArray) -> Array:
    """Zero, in place, what `meta` does not keep. Returns `weight`."""
    _mask(weight, meta)
    return weight


def add_product_(d: Array, values: AnyArray, meta: AnyArray, b: AnyArray) -> Array:
    """Add A times b transposed to d, in place, without tensor cores. Returns d.

    `values` and `meta` describe A [M, K]; b is [N, K] and d is [M, N], with L first in a batch.
    Sums are fp32, or int32 for int8.
    """
    _add_product(d, values, meta, b)
    return d
