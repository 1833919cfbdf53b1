"""Reads a call to transformers' attention interface into the terms of `attention.dense`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ._arguments import FOR_OTHERS, FOR_OTHERS_IN_ANY_MODEL, refuse_unknown
from ._declarations import is_eager_only
from ._pattern import Pattern

HEAD_MULTIPLE = 8
HALVES = torch.bfloat16, torch.float16
_IGNORED = FOR_OTHERS | FOR_OTHERS_IN_ANY_MODEL


class Packing(NamedTuple):
    """The arguments of `attention.varlen`, for the rows laid end to end."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Call(NamedTuple):
    """q, k and v have tokens before heads, autocast's dtype and whole groups of channels."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    pattern: Pattern
    masks: list[torch.Tensor]  # besides the pattern's
    packing: Packing | None
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None
    channels: int  # of the values, before they were padded

    def result(self, out: torch.Tensor) -> tuple[torch.Tensor, None]:
        """What the interface returns: there are no weights."""
        is_padded = self.channels % HEAD_MULTIPLE
        return out[..., : self.channels].contiguous() if is_padded else out, None


def is_plain(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    dropout: float,
    options: dict[str, Any],
) -> bool:
    """Whether an eager call is causal with any padding, and has nothing to refuse or convert.

    The host bounds a decode step, and `read_call` takes longer than PyTorch's whole attention.
    """
    if is_dynamo_compiling() or type(mask) is not Pattern or not mask.is_plain or dropout:
        return False
    for name in options:
        if name not in _IGNORED and options[name] is not None:
            return False
    if mask.tensor is not None or torch._C._is_any_autocast_enabled():
        return False
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    batch, _, queries, channels = query.shape
    _, _, keys, value_channels = value.shape
    return (
        mask.shape == (batch, 1, queries, keys)
        and not (channels % HEAD_MULTIPLE or value_channels % HEAD_MULTIPLE)
        and (query.dtype in HALVES or not query.is_cuda)
        and query.device == mask.device
    )


def read_call(
    operation: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | Pattern | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> Call:
    """query, key and value are [batch, heads, tokens, head_dim].

    As in eager attention, a mask says all that `is_causal` and `sliding_window` would.
    """
    refuse_unknown(operation, others, _IGNORED)
    _refuse_unsupported(operation, module, dropout, output_attentions)
    q, k, v = _operands(operation, query, key, value)
    is_packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if attention_mask is None:
        causal = _is_causal(module) if is_causal is None else is_causal
        pattern = _implied_pattern(operation, q, k, causal, sliding_window, is_packed)
    else:
        pattern = _given_pattern(operation, q, k, attention_mask)
    masks = [] if pattern.tensor is None else [pattern.tensor]
    if position_bias is not None:
        masks.append(position_bias)
    if indices is not None:
        masks.append(_selection(indices, k.shape[1]))
    packing = None
    if is_packed:
        offsets = cu_seq_lens_q, cu_seq_lens_k
        packing = _packing(operation, q, k, *offsets, max_length_q, max_length_k)
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    return Call(q, k, v, pattern, masks, packing, scale, softcap, s_aux, value.shape[3])


def _refuse_unsupported(
    operation: str, module: Any, dropout: float, output_attentions: bool | None
) -> None:
    if dropout:
        raise ValueError(f"{operation}: dropout is {dropout}, but must be 0; call model.eval()")
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions:
        raise ValueError(f"{operation}: output_attentions is set, but the weights are never stored")


def _operands(
    operation: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> list[torch.Tensor]:
    kind, operands = "cuda" if query.is_cuda else "cpu", []
    is_autocast = torch.is_autocast_enabled(kind)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4:
            raise ValueError(
                f"{operation}: {name} has shape {list(x.shape)}, "
                "but must be [batch, heads, tokens, head_dim]"
            )
        if is_autocast:
            x = x.to(torch.get_autocast_dtype(kind))
        if x.dtype not in HALVES and x.is_cuda:
            raise TypeError(
                f"{operation}: {name} is {x.dtype}, but a GPU needs bf16 or fp16; "
                "load the model with dtype=torch.bfloat16, or call it under torch.autocast"
            )
        if missing := -x.shape[3] % HEAD_MULTIPLE:
            x = torch.nn.functional.pad(x, (0, missing))
        operands.append(x.transpose(1, 2))
    return operands


def _is_causal(module: Any) -> bool:
    if not getattr(module, "is_causal", False):
        return False
    return not is_eager_only(type(getattr(module, "config", None)))


def _everything(q: torch.Tensor, k: torch.Tensor) -> Pattern:
    return Pattern(torch.Size((len(q), 1, q.shape[1], k.shape[1])), q.dtype, q.device)


def _implied_pattern(
    operation: str,
    q: torch.Tensor,
    k: torch.Tensor,
    causal: bool,
    window: int | None,
    is_packed: bool,
) -> Pattern:
    """With no mask, the other arguments mean what they do to flash attention."""
    if causal and q.shape[1] not in (1, k.shape[1]) and not is_packed:
        # PyTorch's attention would align the first query and key, and flash attention the last.
        raise ValueError(
            f"{operation}: is_causal with {q.shape[1]} queries and {k.shape[1]} keys is ambiguous, "
            "and needs an attention_mask"
        )
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ValueError(f"{operation}: sliding_window is {window}, but must be a positive integer")
    reach = None if window is None else window - 1
    return replace(_everything(q, k), left=reach, right=0 if causal else reach)


def _given_pattern(
    operation: str, q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | Pattern
) -> Pattern:
    if isinstance(mask, Pattern):
        mask = mask.on(q.device)
        if mask.tensor is not None:
            return replace(_everything(q, k), tensor=mask.tensor)
        is_of_keys = mask.left is None and mask.right is None and mask.offsets is None
        if is_of_keys or mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1]):
            return mask
        return replace(_everything(q, k), mask=mask.visible())  # it has to broadcast
    if not isinstance(mask, torch.Tensor):
        raise TypeError(
            f"{operation}: attention_mask is a {type(mask).__name__}, but must be a tensor"
        )
    if not (mask.is_floating_point() or (mask.dtype == torch.bool and mask.ndim == 4)):
        raise TypeError(
            f"{operation}: attention_mask is {mask.dtype} of shape {list(mask.shape)}, "
            "but must be floating, or boolean with 4 dimensions"
        )
    return replace(_everything(q, k), tensor=mask)


def _selection(indices: torch.Tensor, keys: int) -> torch.Tensor:
    """The mask for the keys that each query chose: [batch, (heads,) queries, choices]."""
    chosen = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    mask = chosen.new_zeros((*chosen.shape[:-1], keys + 1), dtype=torch.bool)
    mask = mask.scatter_(-1, chosen, True)[..., :keys]
    return mask if mask.ndim == 4 else mask[:, None]


def _packing(
    operation: str,
    q: torch.Tensor,
    k: torch.Tensor,
    q_offsets: torch.Tensor | None,
    k_offsets: torch.Tensor | None,
    q_longest: object,
    k_longest: object,
) -> Packing:
    if q_offsets is None or k_offsets is None:
        raise ValueError(f"{operation}: cu_seq_lens_q and cu_seq_lens_k must be given together")
    # A model hands its arguments to all of its parts, so these may be meant for other tokens.
    total = len(q) * q.shape[1]
    if q_offsets.is_cuda or torch.compiler.is_compiling():
        q_offsets = torch.where(q_offsets[-1] == total, q_offsets, -1)  # a fault for the kernel
    elif q_offsets[-1] != total:
        raise ValueError(
            f"{operation}: cu_seq_lens_q ends at {int(q_offsets[-1])}, "
            f"but there are {total} queries"
        )
    # Any bound will do, and reading a tensor would wait for the device.
    return Packing(
        q_offsets.to(q.device),
        k_offsets.to(q.device),
        q_longest if isinstance(q_longest, int) else total,
        k_longest if isinstance(k_longest, int) else len(k) * k.shape[1],
    )
