"""What the attention drop-ins share: checks under the caller's names, and padded heads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks

_HEAD_STEP = 8
_MAX_HEAD_SIZE = 256
_GPU_DTYPES = (torch.bfloat16, torch.float16)
_CPU_DTYPES = (*_GPU_DTYPES, torch.float32)


def unsupported(operation: str, what: str) -> ValueError:
    return ValueError(f"{operation}: {what} is not supported")


def refuse_dropout(operation: str, dropout_p: float) -> None:
    if _checks.real(operation, "dropout_p", dropout_p) != 0:
        raise unsupported(operation, f"dropout_p is {dropout_p}, but dropout")


def finite(operation: str, name: str, value: float) -> float:
    value = _checks.real(operation, name, value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{operation}: {name} is {value}, but must be finite")
    return value


def check_tensor(operation: str, name: str, tensor: Tensor, q: Tensor) -> None:
    _checks.instance(operation, name, tensor, Tensor)
    if tensor.is_nested:
        raise unsupported(operation, f"{name} is a nested tensor, which")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{operation}: {name} requires a gradient, but skiptile has no backward pass; "
            "call it under torch.no_grad()"
        )
    if tensor.device != q.device:
        raise ValueError(f"{operation}: {name} is on {tensor.device}, but must be on {q.device}")


def check_shape(operation: str, name: str, tensor: Tensor, *sizes: int | str) -> None:
    """A size that is a word may be anything."""
    fits = tensor.ndim == len(sizes) and all(
        isinstance(size, str) or size == actual
        for size, actual in zip(sizes, tensor.shape, strict=True)
    )
    if not fits:
        raise ValueError(
            f"{operation}: {name} has shape {list(tensor.shape)}, "
            f"but must be [{', '.join(str(size) for size in sizes)}]"
        )


def check_heads(operation: str, **tensors: Tensor) -> None:
    """Queries, keys and values, in that order, have a dtype and head sizes that can be served."""
    (q_name, q), (k_name, k), *_ = tensors.items()
    if q.dtype not in (_CPU_DTYPES if q.is_cpu else _GPU_DTYPES):
        raise TypeError(
            f"{operation}: {q_name} has dtype {q.dtype}, but must be bfloat16 or float16, "
            "or float32 on the CPU"
        )
    for name, tensor in tensors.items():
        if tensor.dtype != q.dtype:
            raise TypeError(
                f"{operation}: {name} has dtype {tensor.dtype}, but {q_name} has {q.dtype}"
            )
        if tensor.shape[-1] > _MAX_HEAD_SIZE:
            size = f"{name} has head size {tensor.shape[-1]}"
            raise unsupported(operation, f"{size}, but more than {_MAX_HEAD_SIZE}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{operation}: {k_name} has head size {k.shape[-1]}, but {q_name} has {q.shape[-1]}"
        )


def check_groups(operation: str, name: str, kv_heads: int, heads: int) -> None:
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"{operation}: {name} has {kv_heads} heads, which must divide the query's {heads}"
        )


def padded_size(head_size: int) -> int:
    return max(head_size + -head_size % _HEAD_STEP, _HEAD_STEP)


def _padded(heads: Tensor) -> Tensor:
    """Channels of zeros change no logit, and give channels of zeros in the result."""
    missing = padded_size(heads.shape[-1]) - heads.shape[-1]
    return torch.nn.functional.pad(heads, (0, missing)) if missing else heads


def attend(
    engine: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *arguments: Any,
    scale: float | None,
    return_lse: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Call a function of `skiptile.attention` with heads of any size. Returns (out, lse)."""
    if scale is None and q.shape[-1] % _HEAD_STEP:
        scale = q.shape[-1] ** -0.5
    qkv = _padded(q), _padded(k), _padded(v)
    result = engine(*qkv, *arguments, scale=scale, return_lse=return_lse, **options)
    out, lse = result if return_lse else (result, None)
    if out.shape[-1] != v.shape[-1]:
        out = out[..., : v.shape[-1]].clone()  # so that the caller can view it in another shape
    return out, lse
