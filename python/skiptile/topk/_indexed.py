"""Choosing blocks by the scores of a model's own indexer."""

from .._arrays import AnyArray, Array, empty, shape_of
from .._dispatch import define
from ._arguments import PACKED, PAGES, keys_and_offsets, packing_of, rank_for
from ._config import Config

_select_indexed = define(
    "topk.select_indexed",
    "topk_select_indexed(Tensor q, Tensor k, Tensor? k_offsets, Tensor? key_mask, Tensor(a!) out, "
    f"{PAGES}, {PACKED}) -> ()",
)


def select_indexed(
    q: Array,
    k: AnyArray | tuple[AnyArray, AnyArray],
    config: Config,
    *,
    key_mask: AnyArray | None = None,
    page_table: AnyArray | None = None,
    lengths: AnyArray | None = None,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Each query's blocks, by an indexer's q [total_q, heads, head_dim] and k [keys, 1, head_dim].

    k has a key for each whole run of `config.stride` tokens, while lengths count tokens. With a
    stride above 1, a packed batch passes a pair like the result of `compress_keys`.

    The result is int32 [lists, total_q, n], ascending and padded with -1. "logit" makes a list for
    each head, and "relu" one. n is `topk`, or with a stride above 1 one more, for the run that the
    query leaves unfinished.

    `key_mask` is as in `attend`. With `page_table` and `lengths`, q is [batch, new tokens, heads,
    head_dim] and k is [pages, page_size / stride, 1, head_dim].
    """
    operation = "topk.select_indexed"
    rank = rank_for(operation, page_table, lengths)
    keys, offsets = keys_and_offsets(operation, "k", k) if isinstance(k, tuple) else (k, None)
    q_shape, k_shape = shape_of(operation, "q", q, rank), shape_of(operation, "k", keys, rank)
    rows = q_shape[0] if rank == 3 else q_shape[0] * q_shape[1]
    is_by_token = isinstance(config, Config) and config.stride == 1
    totals = rows, k_shape[0] if is_by_token else rows
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, totals, *sequences)
    if out is None:
        lists = q_shape[-2] if config.indexer == "logit" else 1
        out = empty(q, (lists, rows, config.topk + (not is_by_token)), "int32")
    _select_indexed(q, keys, offsets, key_mask, out, page_table, lengths, *packing)
    return out
