"""The operations on a packed batch."""

from typing import Any

from .. import _checks
from .._arrays import AnyArray, Array, empty, shape_of
from .._dispatch import define
from ._arguments import PACKED, RESULTS, keys_and_offsets, packing_of, results_for, totals_of
from ._config import Config

_COMPRESSED = "Tensor? compressed_keys, Tensor? compressed_offsets"
_block_scores = define(
    "topk.block_scores", f"topk_block_scores(Tensor scores, Tensor(a!) out, {PACKED}) -> ()"
)
_compress_keys = define(
    "topk.compress_keys",
    f"topk_compress_keys(Tensor k, Tensor(a!) keys, Tensor(b!) offsets, {PACKED}) -> ()",
)
_select = define(
    "topk.select",
    f"topk_select(Tensor q, Tensor k, {_COMPRESSED}, Tensor(a!) out, float? scale, {PACKED}) -> ()",
)
_attend = define(
    "topk.attend",
    f"topk_attend(Tensor q, Tensor k, Tensor v, Tensor blocks, {RESULTS}, {PACKED}, "
    "Tensor? key_mask=None) -> ()",
)
_attention = define(
    "topk.attention",
    f"topk_attention(Tensor q, Tensor k, Tensor v, {_COMPRESSED}, {RESULTS}, {PACKED}) -> ()",
)


def block_scores(
    scores: Array,
    config: Config,
    *,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Pool the scores of compressed keys into scores of blocks.

    `scores` is [kv_heads, total_q, compressed keys]. The result is fp32 [kv_heads, total_q,
    ceil(max_seqlen_k / block)], with +inf for forced blocks and -inf for those after the query's.

    Without `cu_seqlens_q` there is one sequence, of `max_seqlen_k` keys. A sequence's queries are
    its last tokens; it has as many keys as queries unless the `_k` arguments say otherwise.
    """
    operation = "topk.block_scores"
    heads, total_q, _ = shape_of(operation, "scores", scores, 3)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, (total_q, total_q), *sequences)
    if out is None:
        out = empty(scores, (heads, total_q, -(-packing[3] // config.block)), "float32")
    _block_scores(scores, out, *packing)
    return out


def compress_keys(
    k: Array,
    config: Config,
    *,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> tuple[Array, Array]:
    """The mean of each full window of keys, packed, and int32 offsets [sequences + 1] into them.

    The result is sized as for one sequence, so in a packed batch it ends in rows of zeros.
    """
    operation = "topk.compress_keys"
    total, heads, head_dim = shape_of(operation, "k", k, 3)
    if cu_seqlens_k is not None:
        cu_seqlens_q = None
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, (total, total), *sequences)
    count = 2
    for name, given in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if given is not None:
            count = shape_of(operation, name, given, 1)[0]
    rows = max((total - config.kernel) // config.stride + 1, 0)
    keys, offsets = empty(k, (rows, heads, head_dim)), empty(k, (count,), "int32")
    _compress_keys(k, keys, offsets, *packing)
    return keys, offsets


def select(
    q: Array,
    k: AnyArray,
    config: Config,
    *,
    compressed: tuple[AnyArray, AnyArray] | None = None,
    scale: float | None = None,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Each query's blocks: int32 [kv_heads, total_q, topk], ascending and padded with -1.

    `compressed` is a pair like the result of `compress_keys`, for models that learn their
    compressed keys. k then gives only the lengths.
    """
    operation = "topk.select"
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, totals_of(operation, q, k), *sequences)
    scale = _checks.optional_real(operation, "scale", scale)
    if out is None:
        out = empty(q, (k.shape[1], q.shape[0], config.topk), "int32")
    _select(q, k, *keys_and_offsets(operation, "compressed", compressed), out, scale, *packing)
    return out


def attend(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    blocks: AnyArray,
    config: Config,
    *,
    key_mask: AnyArray | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Any:
    """Causal attention over the blocks listed in [kv_heads or 1, total_q, n].

    A list may be in any order. Repeats, -1 and blocks after the query's own are ignored, and so
    are keys that are false in `key_mask`, bool [total_k]. Returns the output, and with
    `return_lse` also the log-sum-exp, fp32 [heads, total_q].
    """
    operation = "topk.attend"
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, totals_of(operation, q, k), *sequences)
    out, lse = results_for(q, out, return_lse)
    scale = _checks.optional_real(operation, "scale", scale)
    _attend(q, k, v, blocks, out, lse, scale, *packing, key_mask)
    return out if lse is None else (out, lse)


def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    config: Config,
    *,
    compressed: tuple[AnyArray, AnyArray] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Any:
    """`select`, then `attend`; but a sequence shorter than `config.dense_len` takes every key."""
    operation = "topk.attention"
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = packing_of(operation, config, totals_of(operation, q, k), *sequences)
    scale = _checks.optional_real(operation, "scale", scale)
    out, lse = results_for(q, out, return_lse)
    _attention(
        q, k, v, *keys_and_offsets(operation, "compressed", compressed), out, lse, scale, *packing
    )
    return out if lse is None else (out, lse)
