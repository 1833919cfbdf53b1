"""The arguments that the operations share, as the library takes them."""

from typing import Any

from .. import _checks
from .._arrays import AnyArray, Array, empty, shape_of
from ._config import Config, fields_of

PACKED = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "int[] config"
)
RESULTS = "Tensor(a!) out, Tensor(b!)? lse, float? scale"
PAGES = "Tensor? page_table, Tensor? lengths"


def _longest(
    operation: str, side: str, cu_seqlens: AnyArray | None, given: int | None, default: int
) -> int:
    if given is not None:
        return _checks.integer(operation, f"max_seqlen_{side}", given, 0)
    if cu_seqlens is not None:
        raise ValueError(f"{operation}: cu_seqlens_{side} is given, so max_seqlen_{side} is needed")
    return default


def packing_of(
    operation: str,
    config: Config,
    totals: tuple[int, int],
    cu_q: AnyArray | None,
    cu_k: AnyArray | None,
    max_q: int | None,
    max_k: int | None,
) -> tuple[AnyArray | None, AnyArray | None, int, int, tuple[int, ...]]:
    """The arguments that end the schema of an operation on a packed batch."""
    fields = fields_of(operation, config)
    max_q = _longest(operation, "q", cu_q, max_q, totals[0])
    max_k = _longest(operation, "k", cu_k, max_k, totals[1] if cu_q is None else max_q)
    return cu_q, cu_k, max_q, max_k, fields


def totals_of(operation: str, q: AnyArray, k: AnyArray) -> tuple[int, int]:
    return shape_of(operation, "q", q, 3)[0], shape_of(operation, "k", k, 3)[0]


def keys_and_offsets(operation: str, name: str, pair: Any) -> tuple[Any, Any]:
    if pair is None:
        return None, None
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(
            f"{operation}: {name} is a {type(pair).__name__}, but must be a pair (keys, offsets)"
        )
    keys, offsets = pair
    shape_of(operation, f"{name}[0]", keys, 3)
    shape_of(operation, f"{name}[1]", offsets, 1)
    return keys, offsets


def rank_for(operation: str, page_table: AnyArray | None, lengths: AnyArray | None) -> int:
    """The rank of q and k in a call that may be on a paged cache."""
    if (page_table is None) != (lengths is None):
        raise ValueError(f"{operation}: page_table and lengths must be given together")
    return 3 if page_table is None else 4


def results_for(q: Array, out: Array | None, return_lse: bool) -> tuple[Array, Array | None]:
    *batch, tokens, heads, _ = q.shape
    lse = empty(q, (*batch, heads, tokens), "float32") if return_lse else None
    return empty(q, q.shape) if out is None else out, lse
