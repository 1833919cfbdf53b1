"""What stands in for the attention mask: who sees whom, in the terms of `attention.dense`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def sequence_numbers(offsets: torch.Tensor, batch: int, tokens: int) -> torch.Tensor:
    """[batch, tokens], from offsets into the rows laid end to end."""
    columns = torch.arange(batch * tokens, device=offsets.device).view(batch, tokens)
    return torch.bucketize(columns, offsets, right=True)


def _on_additive(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda pattern, *others: function(pattern.additive(), *others)


@dataclass(eq=False)
class Pattern:
    """It is worked out once in a forward pass, and serves every layer.

    To a model that computes with its mask, it acts as the tensor that eager attention would get.
    """

    shape: torch.Size  # [batch, 1, queries, keys]
    dtype: torch.dtype
    device: torch.device
    mask: torch.Tensor | None = None  # boolean; [batch, 1, 1, keys] unless nothing less will do
    left: int | None = None
    right: int | None = None
    end: int | torch.Tensor | None = None  # the keys that a static cache holds so far
    offsets: torch.Tensor | None = None  # of the sequences in the rows laid end to end
    longest: int = 0  # of those sequences
    tensor: torch.Tensor | None = None  # once the model has asked for it, and may have written it
    is_local: bool = False  # it has a window or chunks, even if only `mask` says so
    is_plain: bool = False  # causal with any padding, and no more: see `_call.is_plain`

    ndim = 4

    def window(self) -> tuple[int | None, int | None] | None:
        """What `causal` leaves to be said."""
        right = None if self.right == 0 else self.right
        return None if self.left is None and right is None else (self.left, right)

    def visible(self) -> torch.Tensor:
        """The square mask, as booleans."""
        batch, _, queries, keys = self.shape
        end = keys if self.end is None else self.end
        columns = torch.arange(keys, device=self.device)
        own = torch.arange(-queries, 0, device=self.device)[:, None] + end
        seen = columns < end
        if self.left is not None:
            seen = seen & (columns >= own - self.left)
        if self.right is not None:
            seen = seen & (columns <= own + self.right)
        if self.mask is not None:
            seen = seen & self.mask
        if self.offsets is not None:
            numbers = sequence_numbers(self.offsets, batch, queries)[:, None]
            of_keys = torch.nn.functional.pad(numbers, (0, keys - queries))
            seen = seen & (numbers[..., None] == of_keys[:, :, None])
        return seen.expand(self.shape)

    def additive(self) -> torch.Tensor:
        if self.tensor is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.tensor = zeros.masked_fill_(~self.visible(), torch.finfo(self.dtype).min)
        return self.tensor

    def on(self, device: torch.device) -> "Pattern":
        """For a model that is spread over several devices."""
        if self.device == device:
            return self
        fields = vars(self).items()
        moved: Any = {name: x.to(device) for name, x in fields if isinstance(x, torch.Tensor)}
        return replace(self, **moved, device=device)

    def to(self, *arguments: Any, **keywords: Any) -> "Pattern | torch.Tensor":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        return self.on(like.device) if like.dtype == self.dtype else self.additive().to(like)

    def contiguous(self) -> "Pattern":
        return self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Pattern, Pattern.additive, (args, kwargs or {}))
        return function(*args, **kwargs)

    # Python looks operators up on the class, past __getattr__.
    __getitem__, __setitem__ = _on_additive(operator.getitem), _on_additive(operator.setitem)
    __add__ = __radd__ = _on_additive(operator.add)
    __mul__ = __rmul__ = _on_additive(operator.mul)
    __sub__, __rsub__ = _on_additive(operator.sub), _on_additive(torch.rsub)
    __truediv__, __neg__ = _on_additive(operator.truediv), _on_additive(operator.neg)
    __eq__, __ne__ = _on_additive(operator.eq), _on_additive(operator.ne)
    __lt__, __le__ = _on_additive(operator.lt), _on_additive(operator.le)
    __gt__, __ge__ = _on_additive(operator.gt), _on_additive(operator.ge)
    __hash__ = object.__hash__
