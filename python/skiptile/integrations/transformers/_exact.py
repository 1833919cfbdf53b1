"""The function for transformers' attention interface that is named "skiptile"."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ... import attention
from ._arguments import EXACT, FOR_OTHERS, FOR_OTHERS_IN_ANY_MODEL, refuse_unknown
from ._declarations import is_eager_only
from ._pattern import Pattern, sequence_numbers

_HEAD_MULTIPLE = 8


class _Packing(NamedTuple):
    """The arguments of `attention.varlen`, for the rows laid end to end."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def attend(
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
) -> tuple[torch.Tensor, None]:
    """query, key and value are [batch, heads, tokens, head_dim]. The result has tokens first.

    As in eager attention, a mask says all that `is_causal` and `sliding_window` would.
    """
    refuse_unknown(EXACT, others, FOR_OTHERS, FOR_OTHERS_IN_ANY_MODEL)
    _refuse_unsupported(module, dropout, output_attentions)
    q, k, v = _operands(query, key, value)
    if attention_mask is None:
        causal = _is_causal(module) if is_causal is None else is_causal
        pattern = _implied_pattern(q, k, causal, sliding_window, cu_seq_lens_q is not None)
    else:
        pattern = _given_pattern(q, k, attention_mask)
    masks = [mask for mask in (pattern.tensor, position_bias) if mask is not None]
    if indices is not None:
        masks.append(_selection(indices, k.shape[1]))
    packing = _packing(q, k, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)

    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    logits = {"scale": scale, "softcap": softcap, "sinks": s_aux}
    if packing is None and pattern.offsets is None:
        out = _dense(q, k, v, pattern, masks, logits)
    elif masks or pattern.mask is not None or isinstance(pattern.end, torch.Tensor):
        # varlen takes neither a mask nor lengths.
        if pattern.offsets is not None:
            pattern = replace(pattern, mask=pattern.visible())
        if packing is not None:
            masks.append(_same_sequence(q, k, packing))
        out = _dense(q, k, v, pattern, masks, logits)
    else:
        out = _varlen(q, k, v, pattern, packing, logits)
    return out[..., : value.shape[3]].contiguous(), None


def _refuse_unsupported(module: Any, dropout: float, output_attentions: bool | None) -> None:
    if dropout:
        raise ValueError(f"{EXACT}: dropout is {dropout}, but must be 0; call model.eval()")
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions:
        raise ValueError(f"{EXACT}: output_attentions is set, but the weights are never stored")


def _operands(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """With tokens before heads, in autocast's dtype, and padded to whole groups of channels."""
    kind, operands = query.device.type, []
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4:
            raise ValueError(
                f"{EXACT}: {name} has shape {list(x.shape)}, "
                "but must be [batch, heads, tokens, head_dim]"
            )
        if torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        if x.is_cuda and x.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(
                f"{EXACT}: {name} is {x.dtype}, but a GPU needs bf16 or fp16; "
                "load the model with dtype=torch.bfloat16, or call it under torch.autocast"
            )
        if missing := -x.shape[3] % _HEAD_MULTIPLE:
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
    q: torch.Tensor, k: torch.Tensor, causal: bool, window: int | None, is_packed: bool
) -> Pattern:
    """With no mask, the other arguments mean what they do to flash attention."""
    if causal and q.shape[1] not in (1, k.shape[1]) and not is_packed:
        # PyTorch's attention would align the first query and key, and flash attention the last.
        raise ValueError(
            f"{EXACT}: is_causal with {q.shape[1]} queries and {k.shape[1]} keys is ambiguous, "
            "and needs an attention_mask"
        )
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ValueError(f"{EXACT}: sliding_window is {window}, but must be a positive integer")
    reach = None if window is None else window - 1
    return replace(_everything(q, k), left=reach, right=0 if causal else reach)


def _given_pattern(q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | Pattern) -> Pattern:
    everything = _everything(q, k)
    if isinstance(mask, Pattern):
        mask = mask.on(q.device)
        if mask.tensor is not None:
            return replace(everything, tensor=mask.tensor)
        is_of_keys = mask.left is None and mask.right is None and mask.offsets is None
        if is_of_keys or mask.shape == everything.shape:
            return mask
        return replace(everything, mask=mask.visible())  # it has to broadcast
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"{EXACT}: attention_mask is a {type(mask).__name__}, but must be a tensor")
    if not (mask.is_floating_point() or (mask.dtype == torch.bool and mask.ndim == 4)):
        raise TypeError(
            f"{EXACT}: attention_mask is {mask.dtype} of shape {list(mask.shape)}, "
            "but must be floating, or boolean with 4 dimensions"
        )
    return replace(everything, tensor=mask)


def _selection(indices: torch.Tensor, keys: int) -> torch.Tensor:
    """The mask for the keys that each query chose: [batch, (heads,) queries, choices]."""
    chosen = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    mask = chosen.new_zeros((*chosen.shape[:-1], keys + 1), dtype=torch.bool)
    mask = mask.scatter_(-1, chosen, True)[..., :keys]
    return mask if mask.ndim == 4 else mask[:, None]


def _packing(
    q: torch.Tensor,
    k: torch.Tensor,
    q_offsets: torch.Tensor | None,
    k_offsets: torch.Tensor | None,
    q_longest: object,
    k_longest: object,
) -> _Packing | None:
    if q_offsets is None and k_offsets is None:
        return None
    if q_offsets is None or k_offsets is None:
        raise ValueError(f"{EXACT}: cu_seq_lens_q and cu_seq_lens_k must be given together")
    # A model hands its arguments to all of its parts, so these may be meant for other tokens.
    total = len(q) * q.shape[1]
    if q_offsets.is_cuda or torch.compiler.is_compiling():
        q_offsets = torch.where(q_offsets[-1] == total, q_offsets, -1)  # a fault for the kernel
    elif q_offsets[-1] != total:
        raise ValueError(
            f"{EXACT}: cu_seq_lens_q ends at {int(q_offsets[-1])}, but there are {total} queries"
        )
    # Any bound will do, and reading a tensor would wait for the device.
    return _Packing(
        q_offsets.to(q.device),
        k_offsets.to(q.device),
        q_longest if isinstance(q_longest, int) else total,
        k_longest if isinstance(k_longest, int) else len(k) * k.shape[1],
    )


def _same_sequence(q: torch.Tensor, k: torch.Tensor, packing: _Packing) -> torch.Tensor:
    of_queries = sequence_numbers(packing.cu_seqlens_q, *q.shape[:2])
    of_keys = sequence_numbers(packing.cu_seqlens_k, *k.shape[:2])
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]


def _combined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else _combined(second, first)
    return torch.where(second, first, -torch.inf) if second.dtype == torch.bool else first + second


def _reach(pattern: Pattern) -> dict[str, Any]:
    causal = pattern.right == 0
    window = pattern.left, None if causal else pattern.right
    return {"causal": causal, "window": None if window == (None, None) else window}


def _dense(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    pattern: Pattern,
    masks: list[torch.Tensor],
    logits: dict[str, Any],
) -> torch.Tensor:
    mask, lengths = pattern.mask, None
    for other in masks:
        mask = other if mask is None else _combined(mask, other)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        mask = mask.float()
    if isinstance(pattern.end, torch.Tensor):
        lengths = pattern.end.expand(len(q))
    elif pattern.end is not None:
        k, v = k[:, : pattern.end], v[:, : pattern.end]
        mask = None if mask is None else mask[..., : pattern.end]
    options = _reach(pattern) | logits
    out: torch.Tensor = attention.dense(q, k, v, key_lengths=lengths, mask=mask, **options)
    return out


def _varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    pattern: Pattern,
    packing: _Packing | None,
    logits: dict[str, Any],
) -> torch.Tensor:
    if pattern.offsets is not None:
        offsets = pattern.offsets
        if packing is not None:  # a boundary that both have makes an empty sequence
            offsets = torch.cat([offsets, packing.cu_seqlens_q]).sort().values
        packing = _Packing(offsets, offsets, pattern.longest, pattern.longest)
    assert packing is not None
    k, v = k[:, : pattern.end].flatten(0, 1), v[:, : pattern.end].flatten(0, 1)
    options = packing._asdict() | _reach(pattern) | logits
    out: torch.Tensor = attention.varlen(q.flatten(0, 1), k, v, **options)
    return out.view(*q.shape[:3], v.shape[2])
