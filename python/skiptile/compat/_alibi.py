"""Causal ALiBi as a mask with one row for each head.

The bias of key j for a query at t >= j is slope * (j - t). A softmax ignores what a row's logits
share, so every row can use the bias of the last one.
"""

from typing import Any

import torch
from torch import Tensor

from .. import attention
from ._attention import attend, check_shape, check_tensor, unsupported


def check_slopes(operation: str, slopes: Tensor, q: Tensor, options: dict[str, Any]) -> None:
    batch, queries, heads, _ = q.shape
    check_tensor(operation, "alibi_slopes", slopes, q)
    check_shape(operation, "alibi_slopes", slopes, *((batch,) if slopes.ndim > 1 else ()), heads)
    if not (options["causal"] or options["window"][1] == 0 or queries <= 1):
        raise unsupported(operation, "alibi_slopes without causal=True")


def dense_with_alibi(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    key_lengths: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    queries, keys = q.shape[1], k.shape[1]
    slopes = slopes.float()[..., None]
    lengths = keys if key_lengths is None else key_lengths[:, None, None]
    bias = slopes * (torch.arange(1, keys + 1, device=q.device) - lengths)
    mask = bias.unsqueeze(-2)
    out, lse = attend(attention.dense, q, k, v, key_lengths=key_lengths, mask=mask, **options)
    if lse is not None:
        lse += slopes * torch.arange(queries - 1, -1, -1, device=q.device)
    return out, lse
