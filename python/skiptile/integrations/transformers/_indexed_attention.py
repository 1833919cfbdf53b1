"""Attention over the blocks that a layer's indexer chooses.

MiniMax-M3 counts blocks in columns, padding included. Qwen4 counts runs in a row's real tokens.
"""

from collections.abc import Callable
from typing import Any

import torch

from ... import topk
from ._call import HEAD_MULTIPLE, Call, read_call
from ._indexers import Index

_CHUNK = 8192  # queries whose lists are in memory at once


def attend(
    operation: str,
    index: Index,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    scaling: float | None,
    options: dict[str, Any],
) -> tuple[torch.Tensor, None]:
    # The index says all that the mask and these would.
    options = {**options, "indices": None, "is_causal": False}
    call = read_call(operation, module, query, key, value, None, dropout, scaling, **options)
    if call.masks or call.pattern.left is not None or call.softcap or call.sinks is not None:
        raise ValueError(
            f"{operation}: a layer with an indexer takes no bias, window, cap or sinks"
        )
    if missing := -index.q.shape[3] % HEAD_MULTIPLE:
        index.q, index.k = (torch.nn.functional.pad(x, (0, missing)) for x in (index.q, index.k))
    index.k = index.k[:, :, None]
    step: Callable[[Call, Index], torch.Tensor] = _prefill
    if call.q.shape[1] == 1:
        step = _decode_by_columns if index.config.indexer == "logit" else _decode_by_tokens
    return call.result(step(call, index))


def _columns(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which columns of the cache are real, and how many are in use.

    The counts are aligned to their end. A static cache's spare room comes first, and is negative.
    """
    capacity, spare = counts.shape[1] - 1, -counts[0, 0]
    places = torch.arange(capacity, device=counts.device) + spare
    is_real = counts.diff().index_select(1, places.clamp(max=capacity - 1)) > 0
    return is_real & (places < capacity), capacity - spare


def _decode_by_columns(call: Call, index: Index) -> torch.Tensor:
    real, end = _columns(index.counts)
    table = torch.arange(len(real), device=real.device)[:, None]
    pages: Any = {"page_table": table, "lengths": end.expand(len(real)), "key_mask": real}
    blocks = topk.select_indexed(index.q, index.k, index.config, **pages)
    cache = topk.PagedCache(call.k, call.v, None)
    out: torch.Tensor = topk.decode(
        call.q, cache, config=index.config, blocks=blocks, scale=call.scale, **pages
    )
    return out


def _decode_by_tokens(call: Call, index: Index) -> torch.Tensor:
    """Each key is a page, so that the table skips the padding. Each kv head is a sequence."""
    batch, capacity, kv_heads, channels = call.k.shape
    counts, device = index.counts, call.q.device
    rows, lengths = torch.arange(batch, device=device)[:, None], counts[:, -1]
    blocks = topk.select_indexed(index.q, index.k, index.config, page_table=rows, lengths=lengths)

    ranks = torch.arange(capacity, device=device).repeat(batch, 1)
    columns = torch.searchsorted(counts, ranks, right=True) + (counts[0, 0] - 1)
    firsts = capacity * torch.arange(batch * kv_heads, device=device).view(batch, kv_heads, 1)
    k, v = (x.transpose(1, 2).reshape(-1, 1, 1, channels) for x in (call.k, call.v))
    out: torch.Tensor = topk.decode(
        call.q.reshape(batch * kv_heads, 1, -1, channels),
        topk.PagedCache(k, v, None),
        (firsts + columns[:, None]).flatten(0, 1),
        lengths.repeat_interleave(kv_heads),
        index.config,
        blocks=blocks.repeat_interleave(kv_heads, dim=1),
        scale=call.scale,
    )
    return out.view(call.q.shape)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _prefill(call: Call, index: Index) -> torch.Tensor:
    config, out = index.config, call.q.new_zeros(call.q.shape)
    real, end = _columns(index.counts)
    past = int(end) - call.q.shape[1]
    for row, is_real in enumerate(real[:, : int(end)]):
        columns, mask = torch.arange(len(is_real), device=out.device), None
        k, v = call.k[row], call.v[row]
        is_padded = not is_real.all()
        if is_padded and config.indexer == "logit":
            mask = is_real
        elif is_padded:
            columns = columns[is_real]
            k, v = k[columns], v[columns]
        for first in range(int((columns < past).sum()), len(columns), _CHUNK):
            queries = columns[first : first + _CHUNK] - past
            keys = first + len(queries)
            options: Any = {"max_seqlen_k": keys, "key_mask": None if mask is None else mask[:keys]}
            scored = index.q[row, queries], index.k[row, : keys // config.stride]
            blocks = topk.select_indexed(*scored, config, **options)
            own = call.q[row, queries], k[:keys], v[:keys]
            out[row, queries] = topk.attend(*own, blocks, config, scale=call.scale, **options)
    return out
