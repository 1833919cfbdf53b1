"""Which of a framework's attention calls are for `adaptive.attention`, and how to make them.

Tensors are those of PyTorch's scaled_dot_product_attention: [batch, heads, tokens, head_dim].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks, adaptive
from ..compat._sdpa import _autocast, _result_like

FEWEST_TOKENS = 2048
_HEAD_STEP, _LARGEST_HEAD = 8, 256
_HIDING_BIAS = -9000.0  # models hide keys with -10,000 or less, which bf16 rounds to -9,984


class Budget(NamedTuple):
    """The arguments of `adaptive.attention` that say how much it computes."""

    tolerance: float | None = None
    density: float | None = None


class Padding(NamedTuple):
    """True for real tokens. None means that all are real."""

    keys: Tensor | None = None  # [batch or 1, 1, 1, keys]
    queries: Tensor | None = None  # [batch or 1, 1, queries, 1]


def checked_budget(operation: str, tolerance: float | None, density: float | None) -> Budget:
    budget = Budget(
        _checks.optional_real(operation, "tolerance", tolerance),
        _checks.optional_real(operation, "density", density),
    )
    if tolerance is not None and density is not None:
        raise ValueError(f"{operation}: both tolerance and density are given, but only one may be")
    for name, value in zip(budget._fields, budget, strict=True):
        if value is not None and not 0 < value <= 1:
            raise ValueError(f"{operation}: {name} is {value}, but must be above 0 and at most 1")
    return budget


def takes_head_sizes(*tensors: Tensor) -> bool:
    return all(x.shape[3] % _HEAD_STEP == 0 and 0 < x.shape[3] <= _LARGEST_HEAD for x in tensors)


def reason_to_stay_exact(
    q: Tensor, k: Tensor, v: Tensor, *, dropout_p: float = 0.0, is_causal: bool = False
) -> str | None:
    """Why the framework should make this call itself, or None. It reads no tensor's values."""
    if not q.ndim == k.ndim == v.ndim == 4 or q.is_nested:
        return "not four dimensions"
    # More keys than queries are the queries' own, and a prompt or cached frames.
    if k.shape[2] < q.shape[2]:
        return "cross-attention"
    if q.shape[2] < FEWEST_TOKENS:
        return "short sequence"
    if k.shape[:2] != v.shape[:2] or k.shape[0] != q.shape[0] or k.shape[1] > q.shape[1]:
        return "broadcast tensors"
    if is_causal:
        return "causal"
    if dropout_p:
        return "dropout"
    if not takes_head_sizes(q, v):
        return "head size"
    return "float64" if q.dtype == torch.float64 else None


def padding_of(mask: Tensor | None, keys: int) -> Padding | None:
    """The tokens that `mask` hides from all others, or None if it does more than hide padding.

    `mask` is boolean or added to the logits, and broadcasts to [batch, heads, queries, keys].
    Unless it is boolean and has one row, only its values can tell, and reading them synchronises.
    """
    if mask is None:
        return Padding()
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    is_boolean = mask.dtype == torch.bool
    visible = mask if is_boolean else mask == 0
    real_keys = visible.any(dim=(1, 2), keepdim=True)
    padding = Padding(real_keys.expand(-1, 1, 1, keys))
    if not is_boolean:
        # A bias on a whole row hides nothing, so only keys can be padding.
        is_padding = torch.where(real_keys, visible, mask < _HIDING_BIAS).all()
        return padding if is_padding & real_keys.any(dim=3).all() else None
    if mask.shape[1] == mask.shape[2] == 1:
        return padding
    real_queries = visible.any(dim=(1, 3), keepdim=True)
    if not torch.equal(visible, (real_queries & real_keys).expand_as(visible)):
        return None
    return padding._replace(queries=real_queries)


def attend(
    q: Tensor, k: Tensor, v: Tensor, padding: Padding, budget: Budget, scale: float | None = None
) -> tuple[Tensor, adaptive.Report]:
    """As PyTorch does, it follows autocast and q's layout, and gives zeros for padded queries."""
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    out = _result_like(q, v.shape[3])
    _, report = adaptive.attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        tolerance=budget.tolerance,
        density=budget.density,
        mask=padding.keys,
        scale=scale,
        return_report=True,
        out=out.transpose(1, 2),
    )
    if padding.queries is not None:
        out.masked_fill_(~padding.queries, 0)
    return out, report
