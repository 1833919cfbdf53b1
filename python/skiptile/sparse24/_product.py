"""The product that a layer runs, from its input as the model gives it."""

import torch
from torch import Tensor

from ._linear import Packed, linear, linear_into

FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(FP8).max


def _quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in fp8, and the scale of each token."""
    scale = (x.abs().amax(dim=-1).float() / _FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scale.unsqueeze(-1)).to(FP8), scale


def product(
    x: Tensor, data: Tensor, bias: Tensor | None, scale: Tensor | None, rows: int, columns: int
) -> Tensor:
    """`data` is a packed weight [rows, columns], which has a `scale` if it is fp8."""
    if scale is not None:
        narrow, x_scale = _quantize_tokens(x)
        weight = Packed(data, (rows, columns), scale)
        return linear(narrow, weight, bias, x_scale=x_scale, out_dtype=x.dtype)
    if x.dtype != data.dtype:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(data.dtype)
    elif x.ndim:
        # A decode step makes hundreds of these calls, and `linear` would add a fifth to each.
        *tokens, _ = x.shape
        try:
            out = x.new_empty(*tokens, rows)
        except RuntimeError:
            pass  # `linear` finds out whether a limit is to blame
        else:
            linear_into(x, data, bias, None, None, out, rows, columns)
            return out
    return linear(x, Packed(data, (rows, columns)), bias)
