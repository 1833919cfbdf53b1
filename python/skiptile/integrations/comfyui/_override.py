"""ComfyUI's attention calls as calls of `adaptive.attention`, or of 8-bit dense attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._adaptive import Budget, Padding, attend, attend_densely, padding_of, reason_to_stay_exact
from .._precision import precision_for

NODE_TITLE = "Adaptive Attention (skiptile)"


class Override:
    """The `optimized_attention_override` of one pass through a model."""

    def __init__(
        self,
        budget: Budget,
        is_dense: bool,
        dense_layers: int,
        earlier: Callable[..., Tensor] | None,
        device: torch.device,
    ) -> None:
        self._budget = budget
        self._is_dense = is_dense
        self._dense_layers_left = dense_layers
        self._earlier = earlier
        self._last_mask: Tensor | None = None
        self._last_padding: Padding | None = None
        # Over the batch entries of the sparse calls: their number, densities and errors.
        self.totals = torch.zeros(3, device=device)
        self.ran_densely_in_8_bits = False

    def __call__(self, stock: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
        out = self._attend(*arguments, **keywords)
        if out is not None:
            return out
        if self._earlier is not None:
            return self._earlier(stock, *arguments, **keywords)
        return stock(*arguments, **keywords)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,  # asks for fp32 logits, which ours always are
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **others: Any,
    ) -> Tensor | None:
        """Takes what ComfyUI's attention functions take. None means that the call stays its own."""
        if not skip_reshape:
            batch, head_dim = q.shape[0], q.shape[-1] // heads
            kv_heads = k.shape[-1] // head_dim if enable_gqa else heads
            q = q.reshape(batch, -1, heads, head_dim).transpose(1, 2)
            k, v = (x.reshape(batch, -1, kv_heads, head_dim).transpose(1, 2) for x in (k, v))
        if reason_to_stay_exact(q, k, v):
            return None
        is_dense = self._is_dense
        if not is_dense and self._dense_layers_left:
            self._dense_layers_left -= 1
            is_dense = True
        precision = precision_for(self._budget.dense_precision, q.shape[2], k.shape[2])
        if is_dense and precision is None:
            return None
        padding = self._padding(mask, k.shape[2])
        if padding is None:
            return None
        if is_dense:
            out = attend_densely(NODE_TITLE, q, k, v, padding, precision, scale)
            self.ran_densely_in_8_bits = True
        else:
            out = self._sparse(q, k, v, padding, scale)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    def _sparse(
        self, q: Tensor, k: Tensor, v: Tensor, padding: Padding, scale: float | None
    ) -> Tensor:
        out, report = attend(q, k, v, padding, self._budget, scale)
        density, error = torch.as_tensor(report.density), torch.as_tensor(report.error)
        entries = torch.stack([torch.ones_like(density), density, error])
        self.totals = self.totals + entries.sum(1).to(self.totals.device)
        return out

    def _padding(self, mask: Tensor | None, keys: int) -> Padding | None:
        if mask is None:
            return Padding()
        # Reading a mask synchronises, and a model gives all its layers the same one.
        if mask is not self._last_mask:
            self._last_mask = mask
            # Where PyTorch would read [heads, queries, keys], ComfyUI means [batch, queries, keys].
            self._last_padding = padding_of(mask.unsqueeze(1) if mask.ndim == 3 else mask, keys)
        return self._last_padding
