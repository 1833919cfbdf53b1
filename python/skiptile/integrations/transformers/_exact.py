"""The function for transformers' attention interface behind "skiptile" and "skiptile_int8"."""

from dataclasses import replace
from typing import Any

import torch

from ... import attention
from ..._checks import Precision
from .._precision import precision_for
from . import _indexed_attention, _indexers
from ._call import Call, Packing, is_plain, read_call
from ._pattern import Pattern, sequence_numbers

_UNROUNDED = 0  # `precision=None`, as the engine's operations take it


def attend(
    operation: str,
    precision: Precision,
    /,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """It takes the arguments of `read_call`. The result has tokens before heads."""
    if is_plain(query, key, value, attention_mask, dropout, options) and (
        precision is None or precision_for(precision, *attention_mask.shape[2:]) is None
    ):
        return run_plain(query, key, value, attention_mask, scaling), None
    if index := options.pop(_indexers.ARGUMENT, None):
        operands = module, query, key, value
        return _indexed_attention.attend(operation, index, *operands, dropout, scaling, options)
    arguments = module, query, key, value, attention_mask, dropout, scaling
    call = read_call(operation, *arguments, **options)
    return call.result(run(call, precision_of(call, precision)))


def run_plain(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    scale: float | None,
) -> torch.Tensor:
    """For a call that `is_plain`, in 16 bits. It skips the Python of `attention.dense` too."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask, lengths = pattern.mask, None
    if pattern.end is not None:
        k, v, mask, lengths = held_keys(k, v, mask, pattern.end)
    batch, queries, heads, _ = q.shape
    out = q.new_empty((batch, queries, heads, v.shape[3]))
    scale = None if scale is None else float(scale)
    attention._dense(q, k, v, lengths, out, None, True, scale, -1, -1, None, None, mask, _UNROUNDED)
    return out


def precision_of(call: Call, wanted: Precision) -> Precision:
    """It goes by one sequence's queries, and by the keys that a query can see."""
    if wanted is None:
        return None
    pattern, queries = call.pattern, call.q.shape[1]
    keys = pattern.end if isinstance(pattern.end, int) else call.k.shape[1]
    if call.packing is not None:
        queries, keys = call.packing.max_seqlen_q, call.packing.max_seqlen_k
    if pattern.offsets is not None:
        queries = min(queries, pattern.longest)
    if pattern.left is not None and pattern.right is not None:
        keys = min(keys, pattern.left + 1 + pattern.right)
    return precision_for(wanted, queries, keys)


def run(call: Call, precision: Precision) -> torch.Tensor:
    pattern = call.pattern
    if call.packing is None and pattern.offsets is None:
        return _dense(call, precision)
    if not call.masks and pattern.mask is None and not isinstance(pattern.end, torch.Tensor):
        return _varlen(call, precision)
    # varlen takes neither a mask nor lengths.
    if pattern.offsets is not None:
        call = call._replace(pattern=replace(pattern, mask=pattern.visible()))
    if call.packing is not None:
        call = call._replace(masks=[*call.masks, _same_sequence(call.q, call.k, call.packing)])
    return _dense(call, precision)


def _same_sequence(q: torch.Tensor, k: torch.Tensor, packing: Packing) -> torch.Tensor:
    of_queries = sequence_numbers(packing.cu_seqlens_q, *q.shape[:2])
    of_keys = sequence_numbers(packing.cu_seqlens_k, *k.shape[:2])
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]


def _combined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else _combined(second, first)
    return torch.where(second, first, -torch.inf) if second.dtype == torch.bool else first + second


def held_keys(
    k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, end: int | torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """k, v, the mask and `key_lengths`, without the room that a static cache has left."""
    if end is None:
        return k, v, mask, None
    if isinstance(end, torch.Tensor):
        return k, v, mask, end.expand(len(k))
    return k[:, :end], v[:, :end], None if mask is None else mask[..., :end], None


def _dense(call: Call, precision: Precision) -> torch.Tensor:
    mask = call.pattern.mask
    for other in call.masks:
        mask = other if mask is None else _combined(mask, other)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, call.q.dtype):
        mask = mask.float()
    k, v, mask, lengths = held_keys(call.k, call.v, mask, call.pattern.end)
    out: torch.Tensor = attention.dense(
        call.q,
        k,
        v,
        causal=call.pattern.right == 0,
        key_lengths=lengths,
        mask=mask,
        window=call.pattern.window(),
        softcap=call.softcap,
        sinks=call.sinks,
        scale=call.scale,
        precision=precision,
    )
    return out


def _varlen(call: Call, precision: Precision) -> torch.Tensor:
    pattern, packing = call.pattern, call.packing
    if pattern.offsets is not None:
        offsets = pattern.offsets
        if packing is not None:  # a boundary that both have makes an empty sequence
            offsets = torch.cat([offsets, packing.cu_seqlens_q]).sort().values
        packing = Packing(offsets, offsets, pattern.longest, pattern.longest)
    assert packing is not None
    k, v, _, _ = held_keys(call.k, call.v, None, pattern.end)
    out: torch.Tensor = attention.varlen(
        call.q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        **packing._asdict(),
        causal=pattern.right == 0,
        window=pattern.window(),
        softcap=call.softcap,
        sinks=call.sinks,
        scale=call.scale,
        precision=precision,
    )
    return out.view(*call.q.shape[:3], v.shape[3])
