"""Reads who sees whom from a mask function of transformers, without evaluating it.

transformers composes those functions from a few closures, which are known here by their code.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import masking_utils

MaskFunction = Callable[..., Any]

# By the code of the closure that each returns. Older releases lack some.
_FACTORIES = {
    code: name
    for name, factory in inspect.getmembers(masking_utils, inspect.isfunction)
    for code in factory.__code__.co_consts
    if inspect.iscode(code)
}


@dataclass(frozen=True)
class Rule:
    """The query at t sees the keys from t - left to t + right in its sequence and chunk."""

    left: int | None = None
    right: int | None = None
    sequences: torch.Tensor | None = None  # [batch, tokens]: a number for each packed sequence
    chunk_size: int | None = None
    chunk_origins: torch.Tensor | None = None  # [batch]: the position of a row's first chunk
    positions: torch.Tensor | None = None  # [batch, tokens], where they are not the columns


_CAUSAL = Rule(right=0)


def read(function: MaskFunction) -> Rule | None:
    """None for a function that no rule describes. It may wait for the device."""
    rule = _read(function)
    # Positions rise by one within a packed sequence, so a window means the same in both.
    if rule is not None and rule.positions is not None and rule.sequences is None:
        return None
    return rule


def read_unopened(function: MaskFunction, options: dict[str, Any]) -> Rule | None:
    """It knows fewer rules, but never waits, and PyTorch 2.10 cannot trace into a closure.

    transformers allows a mask to be skipped only if it has no overlay.
    """
    if (plain := _plain(function)) is not None:
        return plain
    size, config = options.get("local_size"), options.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if options.get("allow_is_bidirectional_skip"):
        return Rule(size, size)
    is_chunk = size == getattr(config, "attention_chunk_size", None)
    return Rule(size - 1, 0) if options.get("allow_is_causal_skip") and not is_chunk else None


def _plain(function: MaskFunction) -> Rule | None:
    if function is masking_utils.causal_mask_function:
        return _CAUSAL
    return Rule() if function is masking_utils.bidirectional_mask_function else None


def _opened(function: MaskFunction) -> tuple[str | None, dict[str, Any]]:
    """The name of the factory that made the function, and that factory's arguments."""
    if not inspect.isfunction(function) or function.__code__ not in _FACTORIES:
        return None, {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    arguments = dict(zip(function.__code__.co_freevars, values, strict=True))
    return _FACTORIES[function.__code__], arguments


def _read(function: MaskFunction) -> Rule | None:
    match _opened(function):
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return Rule(left=size - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return Rule(size, size)
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": origins}:
            return Rule(chunk_size=size, chunk_origins=origins)
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequences}:
            return Rule(sequences=sequences)
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            rule = _read(inner)
            return replace(rule, positions=ids) if rule and rule.sequences is None else None
        case "and_masks", {"mask_functions": parts}:
            rule = Rule()
            for part in parts:
                rule = _both(rule, _read(part))
            return rule
        case "or_masks", {"mask_functions": parts}:
            parts = [part for part in parts if not _shows_nothing(part)]
            return _read(parts[0]) if len(parts) == 1 else None
    return _plain(function)


def _shows_nothing(function: MaskFunction) -> bool:
    """A prompt with no image still comes with the overlay for image tokens."""
    name, arguments = _opened(function)
    return name == "blockwise_overlay" and bool((arguments["block_sequence_ids"] < 0).all())


def _both(first: Rule | None, second: Rule | None) -> Rule | None:
    if first is None or second is None:
        return None
    fields = {}
    for name in vars(first):
        given = [vars(rule)[name] for rule in (first, second) if vars(rule)[name] is not None]
        if len(given) == 2 and name not in ("left", "right"):
            return None
        if given:
            fields[name] = min(given)
    return Rule(**fields)
