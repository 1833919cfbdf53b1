"""The whole layer of Native Sparse Attention."""

from .. import _checks
from .._arrays import AnyArray, Array, empty, shape_of
from .._dispatch import define
from ._arguments import PACKED, PAGES, packing_of, rank_for
from ._config import Config

_nsa = define(
    "topk.nsa",
    "topk_nsa(Tensor q, Tensor k, Tensor v, Tensor k_compressed, Tensor v_compressed, "
    "Tensor gates, Tensor? k_window, Tensor? v_window, Tensor(a!) out, int window, float? scale, "
    f"{PAGES}, {PACKED}) -> ()",
)


def nsa(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    k_compressed: AnyArray,
    v_compressed: AnyArray,
    gates: AnyArray,
    config: Config,
    *,
    window: int = 512,
    k_window: AnyArray | None = None,
    v_window: AnyArray | None = None,
    scale: float | None = None,
    page_table: AnyArray | None = None,
    lengths: AnyArray | None = None,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """The gated sum of attention over the compressed keys, the chosen blocks and a window.

    `gates` is [total_q, heads, 3], in that order, and already through its sigmoid. The compressed
    keys and values are packed as `compress_keys` packs them. The window is the last `window` keys,
    the query's own included, of k and v unless it has its own.

    With `page_table` and `lengths` it is a decode step: q and `gates` begin with [batch, new
    tokens], and the other tensors are pages as in a `PagedCache`.
    """
    operation = "topk.nsa"
    rank = rank_for(operation, page_table, lengths)
    totals = shape_of(operation, "q", q, rank)[0], shape_of(operation, "k", k, rank)[0]
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, totals, *sequences)
    window = _checks.integer(operation, "window", window, 0)
    scale = _checks.optional_real(operation, "scale", scale)
    if out is None:
        out = empty(q, q.shape)
    branches = k, v, k_compressed, v_compressed, gates, k_window, v_window
    _nsa(q, *branches, out, window, scale, page_table, lengths, *packing)
    return out
