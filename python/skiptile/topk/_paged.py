"""The operations on a paged cache."""

from typing import Any, NamedTuple

from .. import _checks
from .._arrays import AnyArray, Array, shape_of
from .._dispatch import define
from ._arguments import RESULTS, results_for
from ._config import Config, fields_of

_update_compressed = define(
    "topk.update_compressed_",
    "topk_update_compressed(Tensor cache_k, Tensor cache_v, Tensor(a!) cache_compressed, "
    "Tensor page_table, Tensor starts, Tensor lengths, int[] config) -> ()",
)
_decode = define(
    "topk.decode",
    "topk_decode(Tensor q, Tensor cache_k, Tensor cache_v, Tensor cache_compressed, "
    f"Tensor page_table, Tensor lengths, {RESULTS}, int[] config) -> ()",
)
_decode_listed = define(
    "topk.decode",
    "topk_decode_listed(Tensor q, Tensor cache_k, Tensor cache_v, Tensor page_table, "
    f"Tensor lengths, Tensor blocks, Tensor? key_mask, {RESULTS}, int[] config) -> ()",
)


class PagedCache(NamedTuple):
    """Views of the caller's cache, with any strides."""

    k: AnyArray  # [pages, page_size, kv_heads, head_dim]
    v: AnyArray  # the same
    # [pages, page_size / stride, kv_heads, head_dim]; None will do for `decode` on given blocks
    compressed: Any


def update_compressed_(
    cache: PagedCache, page_table: AnyArray, starts: AnyArray, lengths: AnyArray, config: Config
) -> None:
    """Rewrite each compressed key whose window ends in [starts[b], lengths[b]).

    Call it after writing those keys to `cache.k`. `page_table` is [batch, width].
    """
    operation = "topk.update_compressed_"
    _checks.instance(operation, "cache", cache, PagedCache)
    _update_compressed(*cache, page_table, starts, lengths, fields_of(operation, config))


def decode(
    q: Array,
    cache: PagedCache,
    page_table: AnyArray,
    lengths: AnyArray,
    config: Config,
    *,
    blocks: AnyArray | None = None,
    key_mask: AnyArray | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`attention` on a paged cache, for q [batch, new tokens, heads, head_dim].

    The cache and `lengths` include the new tokens, and a length of 0 marks a padding slot. Returns
    the output, and with `return_lse` also the log-sum-exp, fp32 [batch, heads, new tokens].

    With `blocks` [kv_heads or 1, batch * new tokens, n] it is `attend`, whose `key_mask` is then
    [batch, width * page_size].
    """
    operation = "topk.decode"
    _checks.instance(operation, "cache", cache, PagedCache)
    fields = fields_of(operation, config)
    scale = _checks.optional_real(operation, "scale", scale)
    shape_of(operation, "q", q, 4)
    out, lse = results_for(q, out, return_lse)
    if blocks is not None:
        _decode_listed(
            q, *cache[:2], page_table, lengths, blocks, key_mask, out, lse, scale, fields
        )
    elif key_mask is not None:
        raise ValueError(f"{operation}: key_mask is given, so blocks are needed")
    else:
        _decode(q, *cache, page_table, lengths, out, lse, scale, fields)
    return out if lse is None else (out, lse)
