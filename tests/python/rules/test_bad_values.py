"""Positions, lengths, offsets and nibbles out of range: the CPU refuses, the GPU skips."""

import numpy as np
import pytest
import torch
from bad_value_case import Case
from example_calls import (
    CACHE_ROWS,
    CONFIG,
    EXAMPLES,
    LONG_LAYOUT,
    cache,
    integers,
    planted,
    rotated,
)
from helpers import (
    CPU_BACK_ENDS,
    Arena,
    assert_same_bits,
    assert_same_values,
    numpy_dtype,
    on,
    raises,
    random_bits,
)
from topk_bad_values import TOPK_CASES

import skiptile
from skiptile import compat, reference, rope, sparse24, topk


def example_named(name):
    return next(example for example in EXAMPLES if example.name == name)


def bad_position(position, dtype):
    example = example_named("apply")
    arrays = example.arrays()
    q, k = example.expected(arrays)
    q[2, 3], k[2, 3] = arrays["q"][2, 3], arrays["k"][2, 3]
    arrays["positions"] = arrays["positions"].astype(dtype)
    arrays["positions"][2, 2, 3] = position  # on the last axis, which the first channels never use
    return Case(example.operation, example.call, arrays, {"q": q, "k": k}, ("positions", position))


def bad_plain_position():
    arrays = {"q": integers((3, 2, 6), np.float32), "cos_sin": cache(np.float32, 6)}
    q = rotated(arrays["q"], arrays["cos_sin"], [1, 2, 3], axes=None)
    q[2] = arrays["q"][2]
    arrays["positions"] = np.array([1, 2, 77])

    def call(**arguments):
        rope.apply_(k=None, **arguments)

    return Case("rope.apply_", call, arrays, {"q": q}, ("positions", 77))


def bad_norm_index(name, value):
    """The token stays as it is, and reaches no slot. In bf16, the results are exact."""
    example = example_named("norm_apply")
    arrays = example.arrays(dtype=numpy_dtype("bfloat16"))
    arrays["q_weight"][:] = arrays["k_weight"][:] = 1
    arrays["cos_sin"][:] = [0] * 32 + [1] * 32
    slots = arrays["slots"].copy()
    slots[2, 3] = -1
    skipped = dict(zip(example.in_place, example.expected(arrays | {"slots": slots}), strict=True))
    skipped["q"][2, 3], skipped["k"][2, 3] = arrays["q"][2, 3], arrays["k"][2, 3]
    arrays[name] = arrays[name].astype(np.int64)
    arrays[name][..., 2, 3] = value
    return Case(example.operation, example.call, arrays, skipped, (name, value))


def bad_axis(axis):
    example = example_named("apply_axes_tensor")
    arrays = example.arrays()
    arrays["axes"][-1] = axis
    return Case(example.operation, example.call, arrays, {"q": arrays["q"]}, ("axes", axis))


def bad_gather(name, lengths, source_rows, *mentions):
    """`source_rows` gives the cache row that each output row gets, and -1 for zeros."""
    table = cache(np.float32)
    out = np.vstack([table, np.zeros_like(table[:1])])[source_rows]
    arrays = {
        "cache": table,
        "lengths": np.array(lengths),
        "out": random_bits(out.shape, "float32"),
    }
    return Case(f"rope.{name}", getattr(rope, name), arrays, {"out": out}, mentions)


def bad_sequences(starts_q, starts_k, *mentions, first_is_intact=True):
    """Of 20 rows, the first 8 are a good sequence of 16 keys, unless the offsets fall."""
    arrays = {
        "scores": integers((2, 20, 11), np.float32),
        "cu_seqlens_q": np.array(starts_q),
        "cu_seqlens_k": np.array(starts_k),
        "out": random_bits((2, 20, 6), "float32"),
    }
    first = {"cu_seqlens_q": [0, 8], "cu_seqlens_k": [0, 16], "max_seqlen_k": 24}
    out = reference.topk.block_scores(arrays["scores"], CONFIG, **first)

    def call(**arguments):
        topk.block_scores(config=CONFIG, max_seqlen_q=13, max_seqlen_k=24, **arguments)

    skipped = {"out": out if first_is_intact else None}
    return Case("topk.block_scores", call, arrays, skipped, mentions)


def too_many_queries():
    case = bad_sequences([0, 8, 20], [0, 16, 40], "max_seqlen_q")

    def call(**arguments):
        topk.block_scores(config=CONFIG, max_seqlen_q=11, max_seqlen_k=24, **arguments)

    case.call = call
    return case


def bad_transform_offsets(starts):
    def call(score, cu_seqlens_q):
        compat.transform_score(score, 4, 2, 4, cu_seqlens_q, cu_seqlens_q, 20, 9)

    arrays = {"score": integers((2, 20, 9), np.float32), "cu_seqlens_q": np.array(starts)}
    return Case("transform_score", call, arrays, {}, ("cu_seqlens_q",))


def bad_nibble(name, nibble, columns=96):
    """Group 9 of the last row has the nibble; it covers columns 36 to 39."""
    weight = integers((2, 5, columns), np.float32, low=1)
    values, good_meta = reference.sparse24.compress(reference.sparse24.prune(weight))
    meta = good_meta.copy()
    meta[1, 4, 1] = (int(meta[1, 4, 1]) & ~0xF0) | (nibble << 4)
    dense = reference.sparse24.decompress(values, good_meta)
    dense[1, 4, 36:40] = 0
    if name == "decompress":
        arrays = {"values": values, "meta": meta, "out": random_bits(dense.shape, "float32")}
        skipped = {"out": dense}
    elif name == "mask_":
        dense[1, 4, 36:40] = weight[1, 4, 36:40]
        arrays, skipped = {"weight": weight, "meta": meta}, {"weight": dense}
    else:
        d, b = integers((2, 5, 3), np.float32), integers((2, 3, columns), np.float32, low=1)
        arrays = {"d": d, "values": values, "meta": meta, "b": b}
        skipped = {"d": d + dense @ b.swapaxes(1, 2)}
    return Case(f"sparse24.{name}", getattr(sparse24, name), arrays, skipped, ("meta",))


def bad_length(name, argument, length):
    """Batch entry 1 has the length. A constant v makes the others' results exact."""
    example = example_named(name)
    q, k, v = planted(LONG_LAYOUT, np.ones((3, 4)), 2, 64, np.float16)
    if name == "profile":
        out = np.ones((3, 4), np.int32)
    else:
        q, v, out = np.zeros_like(q), np.full_like(v, 3), np.full_like(q, 3)
    out[1] = 0
    good = LONG_LAYOUT.tokens if argument == "key_lengths" else 2
    arrays = {"q": q, "k": k, "v": v, argument: np.array([good, length, good])}
    arrays["out"] = random_bits(out.shape, out.dtype.name)
    if name == "video_attention_kinds":
        arrays["head_kinds"] = np.array([[0, 1, 1, 0]] * 3)
    return Case(example.operation, example.call, arrays, {"out": out}, (argument, length))


TOO_LONG = CACHE_ROWS + 1
CASES = {
    "position_past_the_table": lambda: bad_position(CACHE_ROWS, np.int32),
    "position_negative": lambda: bad_position(-1, np.int32),
    "position_past_32_bits": lambda: bad_position(2**32 + 1, np.int64),
    "position_without_axes": bad_plain_position,
    "norm_position": lambda: bad_norm_index("positions", CACHE_ROWS),
    "slot_past_the_cache": lambda: bad_norm_index("slots", 20),
    "slot_negative": lambda: bad_norm_index("slots", -2),
    "slot_past_32_bits": lambda: bad_norm_index("slots", 2**32 + 1),
    "axis_absent": lambda: bad_axis(3),
    "axis_negative": lambda: bad_axis(-1),
    "axis_past_8_bits": lambda: bad_axis(256),
    "decode_too_long": lambda: bad_gather("gather_decode", [2, TOO_LONG, 3], [1, -1, 2], TOO_LONG),
    "decode_negative": lambda: bad_gather("gather_decode", [2, -4, 3], [1, -1, 2], -4),
    "decode_past_32_bits": lambda: bad_gather("gather_decode", [2, 2**32 + 1], [1, -1], 2**32 + 1),
    "prefill_too_long": lambda: bad_gather(
        "gather_prefill", [2, TOO_LONG, 1], [0, 1, *[-1] * TOO_LONG, 0], TOO_LONG
    ),
    "prefill_negative": lambda: bad_gather("gather_prefill", [2, -4, 3], [0, 1, 0, 1, 2], -4),
    "prefill_huge": lambda: bad_gather("gather_prefill", [2, 2**62, 2**62], [0, 1, -1, -1]),
    "prefill_sum_too_small": lambda: bad_gather("gather_prefill", [2, 1], [0, 1, 0, -1, -1], 3, 5),
    "prefill_sum_too_large": lambda: bad_gather("gather_prefill", [2, 4], [0, 1, 0], 6, 3),
    "keys_too_long": lambda: bad_length("dense", "key_lengths", 71),
    "keys_negative": lambda: bad_length("dense", "key_lengths", -1),
    "keys_past_32_bits": lambda: bad_length("dense", "key_lengths", 2**32 + 1),
    "profile_text_too_long": lambda: bad_length("profile", "text_lengths", 5),
    "profile_text_negative": lambda: bad_length("profile", "text_lengths", -1),
    "text_too_long": lambda: bad_length("video_attention", "text_lengths", 5),
    "text_negative": lambda: bad_length("video_attention_kinds", "text_lengths", -1),
    "text_past_32_bits": lambda: bad_length("video_attention_kinds", "text_lengths", 2**32 + 1),
    "more_queries_than_keys": lambda: bad_sequences([0, 8, 20], [0, 16, 27]),
    "queries_above_their_bound": too_many_queries,
    "keys_above_their_bound": lambda: bad_sequences([0, 8, 20], [0, 16, 41]),
    "query_offsets_overrun": lambda: bad_sequences([0, 8, 21], [0, 16, 40]),
    "key_offsets_fall": lambda: bad_sequences([0, 8, 20], [0, 16, 3]),
    "query_offsets_fall": lambda: bad_sequences(
        [0, 12, 8, 20], [0, 16, 32, 48], first_is_intact=False
    ),
    "query_offsets_negative": lambda: bad_sequences(
        [-2, 8, 20], [0, 16, 32], first_is_intact=False
    ),
    "transform_offsets_fall": lambda: bad_transform_offsets([0, 12, 8, 20]),
    "transform_offsets_overrun": lambda: bad_transform_offsets([0, 8, 2**32 + 20]),
    "decompress_nibble": lambda: bad_nibble("decompress", 0x0),
    "decompress_nibble_ragged": lambda: bad_nibble("decompress", 0x1, columns=44),
    "mask_nibble": lambda: bad_nibble("mask_", 0xF),
    "mask_nibble_ragged": lambda: bad_nibble("mask_", 0xB, columns=44),
    "product_nibble": lambda: bad_nibble("add_product_", 0x5),
    "product_nibble_ragged": lambda: bad_nibble("add_product_", 0x6, columns=44),
    **TOPK_CASES,
}
each_case = pytest.mark.parametrize("make_case", CASES.values(), ids=CASES)


@on(*CPU_BACK_ENDS)
@each_case
def test_refused_before_any_write(device, make_case):
    case, arena = make_case(), Arena(device)
    arguments = case.arguments(arena)
    with raises(ValueError, case.operation, *case.mentions):
        case.call(**arguments)
    for name in case.skipped:
        assert_same_bits(arguments[name], case.arrays[name])
    arena.assert_only_outputs_changed()
    skiptile.check()  # nothing is left for later


@on(pytest.param("cuda", marks=pytest.mark.memcheck))
@each_case
def test_skipped_and_reported_once(device, make_case):
    case = make_case()
    for arena in (Arena(device), Arena(device, guard_bytes=0)):
        arguments = case.arguments(arena)
        case.call(**arguments)
        with raises(ValueError, case.operation, *case.mentions):
            skiptile.check()
        skiptile.check()
        for name, expected in case.skipped.items():
            if expected is not None:
                assert_same_values(arguments[name], expected)
        arena.assert_only_outputs_changed()


@each_case
@on("cuda")
def test_the_check_variable_raises_at_the_call(device, make_case, monkeypatch):
    case = make_case()
    arguments = case.arguments(Arena(device))
    monkeypatch.setenv("SKIPTILE_CHECK", "1")
    with raises(ValueError, case.operation, *case.mentions):
        case.call(**arguments)


@pytest.mark.parametrize("nibble", [0x0, 0x1, 0x2, 0x3, 0x5, 0x6, 0x7, 0xA, 0xB, 0xF])
def test_every_illegal_nibble_is_a_bad_value(device, nibble, monkeypatch):
    monkeypatch.setenv("SKIPTILE_CHECK", "1")
    for name in ("decompress", "mask_", "add_product_"):
        case = bad_nibble(name, nibble)
        with raises(ValueError, case.operation, "meta"):
            case.call(**case.arguments(Arena(device)))


def gather_one(length, device):
    return rope.gather_decode(
        torch.ones(4, 8, device=device), torch.tensor([length], device=device)
    )


@on("cuda")
def test_the_first_fault_outlives_later_calls(device):
    gather_one(77, device)
    gather_one(88, device)
    gather_one(2, device)
    sparse24.compress(torch.zeros(2, 8, device=device))  # reports faults of its own only
    with raises(ValueError, "rope.gather_decode", 77):
        skiptile.check()


@on("cuda")
def test_check_waits_for_other_streams(device):
    table, lengths = torch.ones(4, 8, device=device), torch.tensor([77], device=device)
    out = gather_one(2, device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        rope.gather_decode(table, lengths, out=out)
    with raises(ValueError, "rope.gather_decode", 77):
        skiptile.check()


@on("cuda")
def test_a_replayed_graph_records_faults(device, monkeypatch):
    table, lengths = torch.ones(4, 8, device=device), torch.tensor([2], device=device)
    rope.gather_decode(table, lengths)
    monkeypatch.setenv("SKIPTILE_CHECK", "1")  # must not synchronise during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rope.gather_decode(table, lengths)
    graph.replay()
    skiptile.check()
    assert out.all()
    lengths.fill_(77)
    graph.replay()
    with raises(ValueError, "rope.gather_decode", 77):
        skiptile.check()
    assert not out.any()
