"""SageAttention's `sageattn`, on the engine's 8-bit tiles."""

from typing import Any

from torch import Tensor

from ._attention import (
    check_groups,
    check_heads,
    check_shape,
    check_tensor,
    finite,
    refuse_dropout,
    unsupported,
)
from ._sdpa import attend_heads_first

_OPERATION = "sageattn"
# They choose among the original's kernels, and so change nothing but its rounding.
_TUNING = ("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_v")


def _check_layout(tensor_layout: object) -> None:
    if not isinstance(tensor_layout, str):  # a call written for PyTorch's function has a mask here
        raise TypeError(
            f"{_OPERATION}: tensor_layout is a {type(tensor_layout).__name__}, but must be 'HND' "
            "or 'NHD'; pass attn_mask by name"
        )
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(
            f"{_OPERATION}: tensor_layout is {tensor_layout!r}, but must be 'HND' or 'NHD'"
        )


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(_OPERATION, name, tensor, q)
    middle = ("heads", "tokens") if heads_first else ("tokens", "heads")
    check_shape(_OPERATION, "q", q, "batch", *middle, "head_dim")
    check_shape(_OPERATION, "k", k, q.shape[0], *middle, "head_dim")
    check_shape(_OPERATION, "v", v, *k.shape[:3], "head_dim")
    check_heads(_OPERATION, q=q, k=k, v=v)
    axis = 1 if heads_first else 2
    check_groups(_OPERATION, "k", k.shape[axis], q.shape[axis])


def _one_scale(sm_scale: float | None, scale: float | None) -> float | None:
    if scale is not None:
        scale = finite(_OPERATION, "scale", scale)
    if sm_scale is None:
        return scale
    sm_scale = finite(_OPERATION, "sm_scale", sm_scale)
    if scale is not None and scale != sm_scale:
        raise ValueError(
            f"{_OPERATION}: sm_scale is {sm_scale} and scale is {scale}, but they must agree"
        )
    return sm_scale


def _heads_outermost(q: Tensor, channels: int) -> Tensor:
    return q.new_empty((*q.shape[:3], channels))


def _tokens_outermost(q: Tensor, channels: int) -> Tensor:
    return _heads_outermost(q.transpose(1, 2), channels).transpose(1, 2)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    **tuning: Any,
) -> Any:
    """`attention.dense` with `precision="int8"`. `is_causal` lets query i see keys 0 to i.

    "HND" is [batch, heads, tokens, head_dim], and "NHD" has tokens before heads. `attn_mask` and
    `scale` are PyTorch's. k and v may have fewer heads than q, whatever `enable_gqa` says.

    Returns out, contiguous, or with `return_lse` (out, fp32 log-sum-exp [batch, heads, queries]).
    """
    _check_layout(tensor_layout)
    refuse_dropout(_OPERATION, dropout_p)
    for name, value in tuning.items():
        if name not in _TUNING and value is not None:
            raise unsupported(_OPERATION, f"the argument {name}")
    scale = _one_scale(sm_scale, scale)
    heads_first = tensor_layout == "HND"
    _check_qkv(q, k, v, heads_first)
    if not heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = attend_heads_first(
        _OPERATION,
        q,
        k,
        v,
        attn_mask,
        q.shape[:2],
        is_causal=is_causal,
        scale=scale,
        precision="int8",
        return_lse=bool(return_lse),
        new_result=_heads_outermost if heads_first else _tokens_outermost,
    )
    if not heads_first:
        out = out.transpose(1, 2)
    return out if lse is None else (out, lse)
