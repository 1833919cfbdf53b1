"""Top-k block attention for long contexts (InfLLM-v2, NSA). See docs/topk.md.

q is [total_q, heads, head_dim], and k and v are [total_k, kv_heads, head_dim]. A sequence's queries
are its last tokens. `cu_seqlens_q` and `cu_seqlens_k` divide a packed batch into sequences, and
each needs its `max_seqlen`; the `_k` arguments default to the `_q` ones. Without them there is one
sequence.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _checks
from ._arrays import AnyArray, Array, empty, shape_of
from ._dispatch import define

__all__ = [
    "Config",
    "PagedCache",
    "attend",
    "attention",
    "block_scores",
    "compress_keys",
    "decode",
    "select",
    "update_compressed_",
]

_PACKED = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "int[] config"
)
_COMPRESSED = "Tensor? compressed_keys, Tensor? compressed_offsets"
_RESULTS = "Tensor(a!) out, Tensor(b!)? lse, float? scale"
_block_scores = define(
    "topk.block_scores", f"topk_block_scores(Tensor scores, Tensor(a!) out, {_PACKED}) -> ()"
)
_compress_keys = define(
    "topk.compress_keys",
    f"topk_compress_keys(Tensor k, Tensor(a!) keys, Tensor(b!) offsets, {_PACKED}) -> ()",
)
_select = define(
    "topk.select",
    f"topk_select(Tensor q, Tensor k, {_COMPRESSED}, Tensor(a!) out, float? scale, "
    f"{_PACKED}) -> ()",
)
_attend = define(
    "topk.attend",
    f"topk_attend(Tensor q, Tensor k, Tensor v, Tensor blocks, {_RESULTS}, {_PACKED}) -> ()",
)
_attention = define(
    "topk.attention",
    f"topk_attention(Tensor q, Tensor k, Tensor v, {_COMPRESSED}, {_RESULTS}, {_PACKED}) -> ()",
)
_update_compressed = define(
    "topk.update_compressed_",
    "topk_update_compressed(Tensor cache_k, Tensor cache_v, Tensor(a!) cache_compressed, "
    "Tensor page_table, Tensor starts, Tensor lengths, int[] config) -> ()",
)
_decode = define(
    "topk.decode",
    "topk_decode(Tensor q, Tensor cache_k, Tensor cache_v, Tensor cache_compressed, "
    f"Tensor page_table, Tensor lengths, {_RESULTS}, int[] config) -> ()",
)


@dataclass(frozen=True)
class Config:
    """How keys are compressed and blocks are chosen. The defaults are MiniCPM4's."""

    kernel: int = 32  # keys that one compressed key averages
    stride: int = 16  # keys from one compressed key to the next
    block: int = 64  # keys in a block
    topk: int = 96  # blocks that a query attends to, the forced ones included
    init_blocks: int = 1  # forced blocks at the sequence's start
    local_blocks: int = 33  # forced blocks that end with the query's own
    pooling: str = "max"  # or "sum"

    def __post_init__(self) -> None:
        _checks.integer_fields(
            "topk.Config", self, kernel=1, stride=1, block=1, topk=1, init_blocks=0, local_blocks=0
        )
        for name, size in (("kernel", self.kernel), ("block", self.block)):
            if size % self.stride:
                raise ValueError(
                    f"topk.Config: {name} is {size}, but must be a multiple of stride {self.stride}"
                )
        if self.init_blocks + self.local_blocks > self.topk:
            raise ValueError(
                f"topk.Config: init_blocks + local_blocks is {self.init_blocks} + "
                f"{self.local_blocks}, but must be at most topk {self.topk}"
            )
        if self.pooling not in ("max", "sum"):
            raise ValueError(
                f'topk.Config: pooling is {self.pooling!r}, but must be "max" or "sum"'
            )


class PagedCache(NamedTuple):
    """Views of the caller's cache, with any strides."""

    k: AnyArray  # [pages, page_size, kv_heads, head_dim]
    v: AnyArray  # the same
    compressed: AnyArray  # [pages, page_size / stride, kv_heads, head_dim]


def _fields(operation: str, config: Config) -> tuple[int, ...]:
    _checks.instance(operation, "config", config, Config)
    sizes = config.kernel, config.stride, config.block, config.topk
    return *sizes, config.init_blocks, config.local_blocks, int(config.pooling == "sum")


def _longest(
    operation: str, side: str, cu_seqlens: AnyArray | None, given: int | None, default: int
) -> int:
    if given is not None:
        return _checks.integer(operation, f"max_seqlen_{side}", given, 0)
    if cu_seqlens is not None:
        raise ValueError(f"{operation}: cu_seqlens_{side} is given, so max_seqlen_{side} is needed")
    return default


def _packing(
    operation: str,
    config: Config,
    totals: tuple[int, int],
    cu_q: AnyArray | None,
    cu_k: AnyArray | None,
    max_q: int | None,
    max_k: int | None,
) -> tuple[AnyArray | None, AnyArray | None, int, int, tuple[int, ...]]:
    """The arguments that end the schema of an operation on a packed batch."""
    fields = _fields(operation, config)
    max_q = _longest(operation, "q", cu_q, max_q, totals[0])
    max_k = _longest(operation, "k", cu_k, max_k, totals[1] if cu_q is None else max_q)
    return cu_q, cu_k, max_q, max_k, fields


def _totals(operation: str, q: AnyArray, k: AnyArray) -> tuple[int, int]:
    return shape_of(operation, "q", q, 3)[0], shape_of(operation, "k", k, 3)[0]


def _keys_and_offsets(operation: str, compressed: Any) -> tuple[Any, Any]:
    if compressed is None:
        return None, None
    if not isinstance(compressed, (tuple, list)) or len(compressed) != 2:
        raise TypeError(
            f"{operation}: compressed is a {type(compressed).__name__}, "
            "but must be a pair (keys, offsets)"
        )
    keys, offsets = compressed
    shape_of(operation, "compressed[0]", keys, 3)
    shape_of(operation, "compressed[1]", offsets, 1)
    return keys, offsets


def _results(q: Array, out: Array | None, return_lse: bool) -> tuple[Array, Array | None]:
    *batch, tokens, heads, _ = q.shape
    lse = empty(q, (*batch, heads, tokens), "float32") if return_lse else None
    return empty(q, q.shape) if out is None else out, lse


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
    packing = _packing(operation, config, (total_q, total_q), *sequences)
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
    packing = _packing(operation, config, (total, total), *sequences)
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
    packing = _packing(operation, config, _totals(operation, q, k), *sequences)
    scale = _checks.optional_real(operation, "scale", scale)
    if out is None:
        out = empty(q, (k.shape[1], q.shape[0], config.topk), "int32")
    _select(q, k, *_keys_and_offsets(operation, compressed), out, scale, *packing)
    return out


def attend(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    blocks: AnyArray,
    config: Config,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Any:
    """Causal attention over the blocks listed in [kv_heads, total_q, n].

    A list may be in any order. Repeats, -1 and blocks after the query's own are ignored. Returns
    the output, and with `return_lse` also the log-sum-exp, fp32 [heads, total_q].
    """
    operation = "topk.attend"
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = _packing(operation, config, _totals(operation, q, k), *sequences)
    out, lse = _results(q, out, return_lse)
    _attend(q, k, v, blocks, out, lse, _checks.optional_real(operation, "scale", scale), *packing)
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
    """`select`, then `attend`. Queries that take every block run on the dense kernel."""
    operation = "topk.attention"
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = _packing(operation, config, _totals(operation, q, k), *sequences)
    scale = _checks.optional_real(operation, "scale", scale)
    out, lse = _results(q, out, return_lse)
    _attention(q, k, v, *_keys_and_offsets(operation, compressed), out, lse, scale, *packing)
    return out if lse is None else (out, lse)


def update_compressed_(
    cache: PagedCache, page_table: AnyArray, starts: AnyArray, lengths: AnyArray, config: Config
) -> None:
    """Rewrite each compressed key whose window ends in [starts[b], lengths[b]).

    Call it after writing those keys to `cache.k`. `page_table` is [batch, width].
    """
    operation = "topk.update_compressed_"
    _checks.instance(operation, "cache", cache, PagedCache)
    _update_compressed(*cache, page_table, starts, lengths, _fields(operation, config))


def decode(
    q: Array,
    cache: PagedCache,
    page_table: AnyArray,
    lengths: AnyArray,
    config: Config,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`attention` on a paged cache, for q [batch, new tokens, heads, head_dim].

    The cache and `lengths` include the new tokens, and a length of 0 marks a padding slot. Returns
    the output, and with `return_lse` also the log-sum-exp, fp32 [batch, heads, new tokens].
    """
    operation = "topk.decode"
    _checks.instance(operation, "cache", cache, PagedCache)
    fields = _fields(operation, config)
    scale = _checks.optional_real(operation, "scale", scale)
    shape_of(operation, "q", q, 4)
    out, lse = _results(q, out, return_lse)
    _decode(q, *cache, page_table, lengths, out, lse, scale, fields)
    return out if lse is None else (out, lse)
