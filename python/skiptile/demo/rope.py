"""Demo checks for skiptile.rope."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference, rope
from .._tools.models import ROPE_MODELS, RopeModel
from .arrays import Arrays, to_float64
from .check import Check, Verdict, bit_exact, first_failure, within_rounding
from .inputs import Inputs


def _cos_sin(rows: int, frequencies: int) -> NDArray[np.float64]:
    angles = np.outer(np.arange(rows), 10000.0 ** -(np.arange(frequencies) / frequencies))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _sections(model: RopeModel, head_dim: int) -> list[int]:
    """The model's sections, scaled to heads of `head_dim` channels."""
    sections = [count * head_dim // model.head_dim for count in model.sections]
    time_section = 2 if model.layout == "ernie" else 0
    sections[time_section] += model.frequencies * head_dim // model.head_dim - sum(sections)
    return sections


def _rotation_verdict(result: Any, before: NDArray[np.float64], expected: Any) -> Verdict:
    largest = np.abs(before).max(axis=-1, keepdims=True)
    return within_rounding(result, expected, terms=2, magnitude=2 * largest)


def _axis_maps() -> Verdict:
    layouts = [(model.layout, model.sections) for model in ROPE_MODELS]
    layouts.append(("round_robin", (8, 12, 12)))
    return bit_exact(
        np.concatenate([rope.axis_map(*layout) for layout in layouts]),
        np.concatenate([reference.rope.axis_map(*layout) for layout in layouts]),
    )


def _packed_qkv(inputs: Inputs, arrays: Arrays, model: RopeModel) -> Verdict:
    tokens, heads, head_dim = inputs.q.shape
    rotated_heads = heads + inputs.k.shape[1]
    sections = _sections(model, head_dim)
    qkv = arrays.put(np.concatenate([inputs.q, inputs.k, inputs.v], axis=1))
    cos_sin = arrays.put(_cos_sin(tokens, sum(sections)))
    # Three axes that differ, or a frequency on the wrong axis would go unnoticed.
    positions = np.random.default_rng(0).integers(tokens, size=(3, tokens))

    before = to_float64(qkv)
    expected = before.copy()
    cos, sin = np.split(to_float64(cos_sin), 2, axis=1)
    expected[:, :rotated_heads] = reference.rope.apply(
        before[:, :rotated_heads],
        cos,
        sin,
        positions,
        axes=reference.rope.axis_map(model.layout, sections),
        pairing=model.pairing,
    )
    rope.apply_(
        qkv[:, :heads],
        qkv[:, heads:rotated_heads],
        cos_sin,
        arrays.put(positions),
        axes=rope.axis_map(model.layout, sections),
        pairing=model.pairing,
    )
    return _rotation_verdict(qkv, before, expected)


def _per_token_tables(inputs: Inputs, arrays: Arrays) -> Verdict:
    tokens, _, head_dim = inputs.q.shape
    q = arrays.put(inputs.q[None])
    cos, sin = (
        arrays.put(half, "float32") for half in np.split(_cos_sin(tokens, head_dim // 2), 2, axis=1)
    )
    before = to_float64(q)
    expected = reference.rope.apply(
        before, to_float64(cos), to_float64(sin), None, pairing="adjacent"
    )
    rope.apply_(q, None, (cos, sin), None, pairing="adjacent")
    return _rotation_verdict(q, before, expected)


def _norm_and_cache(inputs: Inputs, arrays: Arrays) -> Verdict:
    tokens, kv_heads, head_dim = inputs.k.shape
    q, k, v = (arrays.put(x) for x in (inputs.q, inputs.k, inputs.v))
    weight = arrays.put(np.linspace(0.5, 1.5, head_dim))
    cos_sin = arrays.put(_cos_sin(tokens, head_dim // 2))
    empty = np.zeros((tokens, 2, kv_heads, head_dim))
    cache = arrays.put(empty), arrays.put(empty)
    slots = np.arange(tokens, dtype=np.int32)[::-1] * 2 - 1  # the last token pads

    cos, sin = np.split(to_float64(cos_sin), 2, axis=1)
    normed = [reference.rope.rms_norm(to_float64(x), to_float64(weight)) for x in (q, k)]
    new_q, new_k = (reference.rope.apply(x, cos, sin, None) for x in normed)
    stored = [reference.rope.write_slots(empty, x, slots) for x in (new_k, to_float64(v))]
    rope.norm_apply_(q, k, weight, weight, cos_sin, None, v=v, cache=cache, slots=arrays.put(slots))
    pairs = zip((q, k, *cache), (new_q, new_k, *stored), strict=True)
    return first_failure(*(_rotation_verdict(result, wanted, wanted) for result, wanted in pairs))


def _gather(inputs: Inputs, arrays: Arrays, name: str) -> Verdict:
    cache = arrays.put(inputs.k[:, 0])
    rows = len(cache)
    lengths = np.array([rows // 3, 1, 0, rows, 7], np.int32)
    return bit_exact(
        getattr(rope, name)(cache, arrays.put(lengths)),
        getattr(reference.rope, name)(to_float64(cache), lengths),
    )


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    inputs = inputs.shortened()
    yield Check("rope.axis_map", "all four layouts", _axis_maps)
    for model in ROPE_MODELS:
        yield Check("rope.apply_", f"as {model.name}", partial(_packed_qkv, inputs, arrays, model))
    yield Check("rope.apply_", "video, fp32 tables", partial(_per_token_tables, inputs, arrays))
    yield Check("rope.norm_apply_", "into a paged cache", partial(_norm_and_cache, inputs, arrays))
    for name in ("gather_prefill", "gather_decode"):
        yield Check(f"rope.{name}", "5 lengths, one 0", partial(_gather, inputs, arrays, name))
