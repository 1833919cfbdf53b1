"""Which of a framework's attention calls are for `adaptive.attention`, and how to make them.

Tensors are those of PyTorch's scaled_dot_product_attention: [batch, heads, tokens, head_dim].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks, adaptive
from .._checks import Precision
from ..compat._sdpa import _autocast, _result_like, attend_heads_first
from ._precision import precision_for

FEWEST_TOKENS = 2048
_HEAD_STEP, _LARGEST_HEAD = 8, 256
_HIDING_BIAS = -9000.0  # models hide keys with -10,000 or less, which bf16 rounds to -9,984


@dataclass(frozen=True)  # PyTorch 2.10 cannot compile a named tuple's properties
class Budget:
    """The arguments of `adaptive.attention` that say how much it computes, and how finely."""

    tolerance: float | None = None
    density: float | None = None
    precision: Precision = None

    @property
    def dense_precision(self) -> Precision:
        """For calls that bypass `adaptive.attention`: nothing would hold them to a tolerance."""
        return None if self.density is None else self.precision

    @property
    def is_rounding_alone(self) -> bool:
        """8 bits are then the whole gain, and a report on every call would take much of it back."""
        return self.density == 1 and self.precision is not None


class Padding(NamedTuple):
    """True for real tokens. None means that all are real."""

    keys: Tensor | None = None  # [batch or 1, 1, 1, keys]
    queries: Tensor | None = None  # [batch or 1, 1, queries, 1]


def checked_budget(
    operation: str,
    tolerance: float | None = None,
    density: float | None = None,
    precision: Precision = None,
) -> Budget:
    _checks.precision(operation, precision)
    budget = Budget(
        _checks.optional_real(operation, "tolerance", tolerance),
        _checks.optional_real(operation, "density", density),
        precision,
    )
    if tolerance is not None and density is not None:
        raise ValueError(f"{operation}: both tolerance and density are given, but only one may be")
    for name, value in ("tolerance", budget.tolerance), ("density", budget.density):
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
        precision=precision_for(budget.precision, q.shape[2], k.shape[2]),
        mask=padding.keys,
        scale=scale,
        return_report=True,
        out=out.transpose(1, 2),
    )
    return _without_padded_queries(out, padding), report


def attend_densely(
    operation: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Padding,
    precision: Precision,
    scale: float | None,
) -> Tensor:
    """`attend` on every key, and without the cost of a report."""
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    out, _ = attend_heads_first(
        operation, q, k, v, padding.keys, q.shape[:2], scale=scale, precision=precision
    )
    return _without_padded_queries(out, padding)


def _without_padded_queries(out: Tensor, padding: Padding) -> Tensor:
    return out if padding.queries is None else out.masked_fill_(~padding.queries, 0)
