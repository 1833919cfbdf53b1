"""PyTorch's scaled_dot_product_attention, on [..., heads, tokens, head_dim]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import attention
from .._checks import Precision
from ._attention import (
    attend,
    check_groups,
    check_heads,
    check_tensor,
    finite,
    padded_size,
    refuse_dropout,
)

_OPERATION = "scaled_dot_product_attention"


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.itemsize <= 4:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's dimensions before its tokens."""
    shapes: list[tuple[int, ...]] = [q.shape[:-2]]
    for name, tensor in (("key", k), ("value", v)):
        if enable_gqa and tensor.ndim > 2:
            check_groups(_OPERATION, name, _heads(tensor), _heads(q))
            shapes.append((*tensor.shape[:-3], _heads(q)))
        else:
            shapes.append(tensor.shape[:-2])
    if shapes[0] == shapes[1] == shapes[2]:  # broadcast_shapes costs as much as a launch
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        hint = "" if enable_gqa else "; grouped heads need enable_gqa=True"
        raise ValueError(
            f"{_OPERATION}: query, key and value have shapes {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}, which do not broadcast{hint}"
        ) from None


def _four_dimensions(tensor: Tensor, batch_shape: Sequence[int], heads: int) -> Tensor:
    """[batch, heads, rows, columns]: a view, unless strides cannot describe the merged batch."""
    shape = (math.prod(batch_shape), heads, *tensor.shape[-2:])
    if tensor.shape == shape and len(batch_shape) == 1:
        return tensor
    if _heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
    return tensor.expand(*batch_shape, *shape[1:]).reshape(shape)


def _is_lower_right(operation: str, bias: Any, queries: int, keys: int) -> bool:
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"{operation}: attn_mask is a causal bias for {bias.seq_len_q} queries and "
            f"{bias.seq_len_kv} keys, but there are {queries} and {keys}"
        )
    return bool(bias.variant == torch.nn.attention.bias.CausalVariant.LOWER_RIGHT)


def _is_causal_bias(mask: Tensor | None) -> bool:
    if mask is None or type(mask) is Tensor:
        return False
    from torch.nn.attention.bias import CausalBias  # its import takes a second

    return isinstance(mask, CausalBias)


def _engine_mask(operation: str, mask: Tensor, q: Tensor, weights_shape: Sequence[int]) -> Tensor:
    """`mask` in four dimensions, of which those that only repeat have size 1."""
    check_tensor(operation, "attn_mask", mask, q)
    sizes = zip(mask.shape[::-1], weights_shape[::-1], strict=False)
    if mask.ndim > len(weights_shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{operation}: attn_mask has shape {list(mask.shape)}, "
            f"but must broadcast to {list(weights_shape)}"
        )
    if 0 in mask.stride():  # an expanded padding mask can then take the engine's fast path
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if mask.dtype not in (torch.float32, q.dtype):
        mask = _autocast(mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(
            f"{operation}: attn_mask has dtype {mask.dtype}, "
            f"but must be bool, float32 or the query's {q.dtype}"
        )
    if mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    if len(weights_shape) <= 4:
        return mask
    shared = math.prod(mask.shape[:-3]) == 1
    return _four_dimensions(mask, (mask.shape if shared else weights_shape)[:-3], _heads(mask))


def _result_like(q: Tensor, channels: int) -> Tensor:
    """Callers view the result, so it has heads and tokens in q's order, as PyTorch's has."""
    batch, heads, queries, _ = q.shape
    if 0 < q.stride(1) < q.stride(2):
        return q.new_empty((batch, queries, heads, channels)).transpose(1, 2)
    return q.new_empty((batch, heads, queries, channels))


def attend_heads_first(
    operation: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    leading: Sequence[int],
    *,
    scale: float | None,
    is_causal: bool = False,
    precision: Precision = None,
    return_lse: bool = False,
    new_result: Callable[[Tensor, int], Tensor] = _result_like,
) -> tuple[Tensor, Tensor | None]:
    """PyTorch's masks, on checked tensors that broadcast to [*leading, tokens, head_dim].

    Returns (out, lse), with the dimensions before the heads merged into one.
    """
    queries, keys = q.shape[-2], k.shape[-2]
    mask, lower_right = None, False
    if _is_causal_bias(attn_mask):
        lower_right = _is_lower_right(operation, attn_mask, queries, keys)
        is_causal = is_causal or not lower_right
    elif attn_mask is not None:
        mask = _engine_mask(operation, attn_mask, q, (*leading, queries, keys))

    # The engine aligns the last query with the last key.
    window = (-1, queries - keys) if is_causal and queries > keys else None
    if is_causal and queries < keys:
        k, v = k[..., :queries, :], v[..., :queries, :]
        mask = None if mask is None else mask[..., :queries]
    causal = lower_right or (bool(is_causal) and window is None)

    *batch_shape, heads = leading or (1,)
    kv_heads = _heads(k) if _heads(k) == _heads(v) else heads
    q = _four_dimensions(q, batch_shape, heads)
    k, v = (_four_dimensions(tensor, batch_shape, kv_heads) for tensor in (k, v))
    out, lse = attend(
        attention.dense,
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        causal=causal,
        mask=mask,
        window=window,
        scale=scale,
        precision=precision,
        return_lse=return_lse,
        out=new_result(q, padded_size(v.shape[-1])).transpose(1, 2),
    )
    return out.transpose(1, 2), lse


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`attention.dense` with heads before tokens. `is_causal` lets query i see keys 0 to i."""
    refuse_dropout(_OPERATION, dropout_p)
    if scale is not None:
        scale = finite(_OPERATION, "scale", scale)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(_OPERATION, name, tensor, query)
        if tensor.ndim < 2:
            raise ValueError(
                f"{_OPERATION}: {name} has shape {list(tensor.shape)}, "
                "but must be [..., tokens, head_dim]"
            )
    q, k, v = _autocast(query), _autocast(key), _autocast(value)
    check_heads(_OPERATION, query=q, key=k, value=v)
    keys = k.shape[-2]
    if v.shape[-2] != keys:
        raise ValueError(f"{_OPERATION}: value has {v.shape[-2]} tokens, but key has {keys}")
    leading = _leading_shape(q, k, v, enable_gqa)
    out, _ = attend_heads_first(
        _OPERATION, q, k, v, attn_mask, leading, is_causal=is_causal, scale=scale
    )
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])
