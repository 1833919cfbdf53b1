"""The product that a layer runs, from its input as the model gives it."""

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from .. import _native
from ._linear import Packed, linear

FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(FP8).max
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_multiply = _native.function("sparse24_linear")


def _quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in fp8, and the scale of each token."""
    scale = (x.abs().amax(dim=-1).float() / _FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scale.unsqueeze(-1)).to(FP8), scale


def product(
    x: Tensor, data: Tensor, bias: Tensor | None, scale: Tensor | None, rows: int, columns: int
) -> Tensor:
    """`data` is a packed weight [rows, columns], which has a `scale` if it is fp8."""
    # A decode step makes hundreds of these calls, so the usual one goes straight to the library.
    if (
        not is_dynamo_compiling()
        and scale is None
        and type(x) is Tensor
        and type(data) is Tensor
        and x.dtype is data.dtype
        and (bias is None or (type(bias) in _PLAIN_TYPES and not bias.is_neg()))
        and not (
            is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        )
        and not (x.is_neg() or _len_torch_dispatch_stack() or _is_tracing())
    ):
        try:
            *tokens, _ = x.shape
            out = x.new_empty(*tokens, rows)
        except (ValueError, RuntimeError):
            pass  # `linear` names the cause: x has no dimension, or is past a limit
        else:
            get_num_threads()  # which gives a new thread PyTorch's count
            _multiply(x, data, bias, None, None, out, rows, columns)
            return out
    weight = Packed(data, (rows, columns), scale)
    if scale is not None:
        narrow, x_scale = _quantize_tokens(x)
        return linear(narrow, weight, bias, x_scale=x_scale, out_dtype=x.dtype)
    if x.dtype != data.dtype and torch.is_autocast_enabled(x.device.type):
        x = x.to(data.dtype)
    return linear(x, weight, bias)
