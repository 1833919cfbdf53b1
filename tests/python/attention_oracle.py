"""The attention operations in float64 PyTorch, on their tensors' device.

It is fast on a GPU where the NumPy reference is not, and the two check each other.
"""

from itertools import pairwise

import torch


def _one_sequence(q, k, v, bias=0, *, causal, window=None, softcap=None, sinks=None, scale=None):
    """Every key is real. Gives [queries, heads, channels] and [heads, queries]."""
    (queries, heads, head_dim), (keys, kv_heads, _) = q.shape, k.shape
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    left, right = (None if side == -1 else side for side in window or (None, None))
    if causal or right is not None:
        visible.tril_(keys - queries + (0 if causal else min(right, queries)))
    if left is not None:
        visible.triu_(keys - queries - min(left, keys))
    k, v = (x.double().nan_to_num().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k)
    logits *= head_dim**-0.5 if scale is None else scale
    if softcap is not None:
        logits = (logits / softcap).tanh_() * softcap
    logits = (logits + bias).masked_fill_(~visible, -torch.inf)
    sink = logits.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    logits = torch.cat([logits, sink[:, None, None].expand(heads, queries, 1)], dim=-1)
    weights = logits.softmax(-1).nan_to_num_()[..., :keys]
    return torch.einsum("hqk,khd->qhd", weights, v), logits.logsumexp(-1)


def _stacked(results):
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def dense(q, k, v, *, causal=False, key_lengths=None, mask=None, **options):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    bias = q.new_zeros(()) if mask is None else mask
    bias = bias.double().log() if bias.dtype == torch.bool else bias.double()
    bias = bias.expand(batch, heads, queries, keys)
    lengths = [keys] * batch if key_lengths is None else key_lengths.tolist()
    return _stacked(
        _one_sequence(q[b], k[b, :n], v[b, :n], bias[b, ..., :n], causal=causal, **options)
        for b, n in enumerate(lengths)
    )


def block_sparse(q, k, v, block_mask, *, block_size=128, **options):
    mask = block_mask.repeat_interleave(block_size, 2).repeat_interleave(block_size, 3)
    return dense(q, k, v, mask=mask[..., : q.shape[1], : k.shape[1]], **options)


def _packed(q, offsets, sequences, channels, **options):
    out = q.new_zeros((*q.shape[:2], channels), dtype=torch.float64)
    lse = out.new_full((q.shape[1], len(q)), -torch.inf)
    for (start, end), (k, v) in zip(pairwise(offsets.tolist()), sequences, strict=True):
        out[start:end], lse[:, start:end] = _one_sequence(q[start:end], k, v, **options)
    return out, lse


def varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal=False, **options
):
    sequences = [(k[start:end], v[start:end]) for start, end in pairwise(cu_seqlens_k.tolist())]
    return _packed(q, cu_seqlens_q, sequences, v.shape[-1], causal=causal, **options)


def paged(
    q, k_pages, v_pages, page_table, lengths, *, cu_seqlens_q=None, max_seqlen_q=None, **options
):
    options = {"causal": True, **options}
    tables = page_table.long().clamp(0, len(k_pages) - 1)  # garbage belongs to hidden keys
    sequences = [
        (k_pages[table].flatten(0, 1)[:length], v_pages[table].flatten(0, 1)[:length])
        for table, length in zip(tables, lengths.tolist(), strict=True)
    ]
    if cu_seqlens_q is not None:
        return _packed(q, cu_seqlens_q, sequences, v_pages.shape[-1], **options)
    return _stacked(_one_sequence(q[b], k, v, **options) for b, (k, v) in enumerate(sequences))
