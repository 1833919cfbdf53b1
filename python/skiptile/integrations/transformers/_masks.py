"""The function for transformers' mask interface that goes with exact and adaptive attention."""

import functools
from dataclasses import replace
from typing import Any

import torch
from transformers import masking_utils

from . import _rules
from ._arguments import FOR_SQUARE_MASKS, refuse_unknown
from ._declarations import has_own_attention
from ._layout import can_wait_for
from ._pattern import Pattern


def make_pattern(
    operation: str,
    /,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: _rules.MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Pattern | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Pattern | None:
    """A static cache's `q_offset` is a tensor. Only a prompt may wait for the device."""
    if isinstance(attention_mask, Pattern):
        return attention_mask  # with a static cache, generate() makes it and the model asks again
    refuse_unknown(operation, options, FOR_SQUARE_MASKS, ["local_size"])
    if has_own_attention(config_class := type(options.get("config"))):
        raise ValueError(
            f"{operation}: {config_class.__name__.removesuffix('Config')} does not use "
            "transformers' AttentionInterface, so skiptile cannot serve it; "
            'load it with "eager"'
        )
    may_wait = False
    if q_length > 1 or not isinstance(device, torch.device):
        like = torch.empty(0, device=device)
        device, may_wait = like.device, q_length > 1 and can_wait_for(like)
    rule = _rules.read(mask_function) if may_wait else _rules.read_unopened(mask_function, options)
    real = _real_keys(operation, attention_mask, kv_offset, kv_length)
    pattern = Pattern(torch.Size((batch_size, 1, q_length, kv_length)), dtype, device, real)
    is_local = pattern.is_local = options.get("local_size") is not None

    if rule is not None:
        end = q_offset + q_length - kv_offset  # a new tensor: the cache adds to its own in place
        described = _described(pattern, rule, end, may_wait)
        if described is not None:
            described.is_local = is_local
            if rule.right == 0 and rule.left is None and described.offsets is None:
                wants_weights = getattr(options.get("config"), "output_attentions", False)
                described.is_plain = not (is_local or wants_weights)
            sees_all = rule.right is None and rule.left is None and described.offsets is None
            may_skip = options.get("allow_is_bidirectional_skip") and described.mask is None
            return None if sees_all and may_skip else described
    # For one query, this is no more than a mask of keys.
    pattern.mask = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=options.get("use_vmap", False),
        device=device,
    )
    return pattern


def _real_keys(
    operation: str, padding: torch.Tensor | None, offset: int, keys: int
) -> torch.Tensor | None:
    """[batch, 1, 1, keys], with strides that do not change as the padding mask grows."""
    if padding is None:
        return None
    if padding.ndim != 2:
        raise ValueError(
            f"{operation}: attention_mask has shape {list(padding.shape)}, "
            "but must be [batch, keys] or [batch, heads or 1, queries, keys]"
        )
    # A dynamic cache's mask needs no copy. In a graph, asking would tie it to the mask's length.
    may_view = not torch.compiler.is_compiling() and padding.dtype == torch.bool
    if may_view and not offset and padding.stride() == (keys, 1) and padding.shape[1] == keys:
        return padding.view(len(padding), 1, 1, keys)
    real = padding.new_zeros((len(padding), 1, 1, keys), dtype=torch.bool)
    known = padding[:, offset : offset + keys]
    real[:, 0, 0, : known.shape[1]] = known
    return real


def _described(
    pattern: Pattern, rule: _rules.Rule, end: int | torch.Tensor, may_wait: bool
) -> Pattern | None:
    """The pattern with that rule, or None if it needs a mask. `end` follows the last query."""
    _, _, queries, keys = pattern.shape
    has_sequences = rule.sequences is not None or rule.chunk_size is not None
    if queries == 1 and rule.left is not None:
        return None  # a static sliding cache counts on the host, and a graph would be tied to that
    depends_on_position = has_sequences or rule.left is not None or rule.right is not None
    has_room = depends_on_position and (isinstance(end, torch.Tensor) or end != keys)
    # The engine aligns the last query with the last key, so the keys after it must be unseen.
    if has_room and (rule.right != 0 or (not isinstance(end, torch.Tensor) and not 0 < end < keys)):
        return None
    mask, held = pattern.mask, end if has_room and isinstance(end, int) else keys
    if may_wait and mask is not None and mask[..., :held].all():
        mask = None
    rules = rule.left, rule.right, end if has_room else None
    described = Pattern(pattern.shape, pattern.dtype, pattern.device, mask, *rules)
    if not has_sequences:
        return described
    is_first_pass = isinstance(end, int) and end == queries
    return _cut_into_sequences(described, rule) if is_first_pass else None


def _cut_into_sequences(pattern: Pattern, rule: _rules.Rule) -> Pattern | None:
    """Packed sequences and chunks as offsets. Padding at a row's edge is one more sequence."""
    batch, _, tokens, _ = pattern.shape
    labels = []
    if rule.sequences is not None:
        labels.append(rule.sequences[:, :tokens].cpu())
        if (labels[-1].diff() < 0).any():
            return None  # a sequence may continue after another
    if rule.chunk_size is not None and rule.chunk_origins is not None:
        positions = torch.arange(tokens, device="cpu") if rule.positions is None else rule.positions
        labels.append((positions.cpu() - rule.chunk_origins.cpu()[:, None]) // rule.chunk_size)
    if pattern.mask is not None:
        labels.append(pattern.mask[:, 0, 0, :tokens].cpu().int())
        runs = labels[-1][:, 0] + (labels[-1].diff() > 0).sum(1)
        if (runs > 1).any():
            return None
    begins = torch.ones(batch, tokens, dtype=torch.bool, device="cpu")
    begins[:, 1:] = functools.reduce(torch.logical_or, [label.diff() != 0 for label in labels])
    offsets = torch.nn.functional.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]
    longest = int(offsets.diff().max())
    return replace(pattern, mask=None, offsets=offsets.to(pattern.device), longest=longest)
