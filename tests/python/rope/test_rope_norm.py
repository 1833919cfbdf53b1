"""rope.norm_apply_."""

import numpy as np
import pytest
import torch
from helpers import (
    FLOATS,
    INDICES,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_rounded_once,
    assert_same_bits,
    assert_same_values,
    memchecked,
    normal,
    on_each_device,
    raises,
    random_bits,
    tight_arena,
    to_numpy,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, rope, topk

PAGE_SIZE = 3
TENSORS = {
    **dict.fromkeys(["q", "k", "k_pages", "v_pages"], WRITABLE),
    **dict.fromkeys(["v", "q_weight", "k_weight", "cos_sin"], READABLE),
    **dict.fromkeys(["positions", "slots"], WRITABLE),
}


def check_norm(
    arena,
    *,
    tokens=(5,),
    heads=(4, 2),
    head_dim=128,
    frequencies=64,
    dtype="bfloat16",
    weight_dtype="bfloat16",
    index_dtype="int64",
    normed="qk",
    cached=True,
    pairing="half",
    **norm,
):
    """`frequencies=None` leaves the rotation out."""
    before = {
        name: normal((*tokens, count, head_dim), dtype)
        for name, count in zip("qk", heads, strict=True)
    }
    exact = {name: x.astype(np.float64) for name, x in before.items()}
    given = {name: arena.in_place(name, x) for name, x in before.items()}
    arguments = dict.fromkeys(["q_weight", "k_weight", "cos_sin", "positions"])
    for name in normed:
        size = before[name].shape[-2] * head_dim if norm.get("across_heads") else head_dim
        weight = arena.input(f"{name}_weight", normal((size,), weight_dtype))
        arguments[f"{name}_weight"] = weight
        exact[name] = reference.rope.rms_norm(before[name], to_numpy(weight), **norm)
    if frequencies is not None:
        angles = np.random.uniform(0, 2 * np.pi, (11, frequencies))
        table = arena.input("cos_sin", np.hstack([np.cos(angles), np.sin(angles)]).astype("f4"))
        positions = np.random.randint(11, size=(3, *tokens)).astype(index_dtype)
        rotation = {"axes": np.random.randint(3, size=frequencies).tolist(), "pairing": pairing}
        arguments.update(rotation, cos_sin=table, positions=arena.input("positions", positions))
        cos, sin = np.split(to_numpy(table), 2, axis=1)
        exact = {
            name: reference.rope.apply(x, cos, sin, positions, **rotation)
            for name, x in exact.items()
        }
    if cached:
        count = int(np.prod(tokens))
        slots = np.random.permutation((count + 1) * PAGE_SIZE)[:count].astype(index_dtype)
        slots[1::3] = -1
        pages = [random_bits((count + 1, PAGE_SIZE, heads[1], head_dim), dtype) for _ in "kv"]
        arguments.update(
            v=arena.input("v", random_bits(before["k"].shape, dtype)),
            cache=(arena.in_place("k_pages", pages[0]), arena.in_place("v_pages", pages[1])),
            slots=arena.input("slots", slots.reshape(tokens)),
        )

    rope.norm_apply_(**given, **arguments, **norm)

    for name in "qk":
        magnitude = 2 * np.abs(exact[name]).max(axis=-1, keepdims=True, initial=0)
        assert_rounded_once(given[name], exact[name], magnitude)
    if cached:
        sources = given["k"], arguments["v"]
        for written, wanted, source in zip(arguments["cache"], pages, sources, strict=True):
            rows = to_numpy(source).reshape(count, heads[1], head_dim)
            wanted[np.divmod(slots[slots >= 0], PAGE_SIZE)] = rows[slots >= 0]
            assert_same_bits(written, wanted)
    arena.assert_only_outputs_changed()


@st.composite
def problems(draw):
    head_dim = draw(st.sampled_from([8, 64, 80, 96, 128, 256]) | st.integers(0, 300))
    whole = head_dim // 2
    return {
        "tokens": draw(st.lists(st.integers(0, 4), min_size=1, max_size=2).map(tuple)),
        "heads": (draw(st.integers(0, 41)), draw(st.integers(0, 9))),
        "head_dim": head_dim,
        "frequencies": draw(st.sampled_from([whole, whole // 2, None]) | st.integers(0, whole)),
        "dtype": draw(st.sampled_from(FLOATS)),
        "weight_dtype": draw(st.sampled_from(FLOATS)),
        "index_dtype": draw(st.sampled_from(INDICES)),
        "normed": draw(st.sampled_from(["qk", "qk", "q", "k", ""])),
        "cached": draw(st.booleans()),
        "pairing": draw(st.sampled_from(["half", "adjacent"])),
        "across_heads": draw(st.booleans()),
        "weight_offset": draw(st.sampled_from([0.0, 1.0])),
        "eps": draw(st.sampled_from([1e-6, 0.5])),
    }


@given(problem=problems(), arrangement=arrangements(**TENSORS))
def test_matches_the_reference(device, problem, arrangement):
    check_norm(Arena(device, **arrangement), **problem)


SHAPES = {
    "Qwen3-VL": {"heads": (32, 8)},
    "Qwen3.5": {"heads": (16, 4), "head_dim": 256, "frequencies": 32, "weight_offset": 1.0},
    "HunyuanVideo": {"heads": (24, 24), "pairing": "adjacent", "cached": False},
    "Wan": {"heads": (40, 40), "pairing": "adjacent", "across_heads": True},
    "text": {"frequencies": None, "dtype": "float16"},
    "idle lanes": {"head_dim": 80, "frequencies": 24, "heads": (7, 3), "dtype": "float32"},
    "several blocks": {"heads": (131, 9), "tokens": (2, 2)},
    "too wide for registers": {"heads": (260, 3), "across_heads": True},
    "longest head": {"heads": (2, 1), "head_dim": 2048, "frequencies": 1024},
}


@memchecked
@pytest.mark.parametrize("arrangement", ["contiguous", "stepped"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_models_and_corners(device, shape, arrangement):
    check_norm(tight_arena(device, arrangement, *TENSORS), **shape)


@on_each_device
def test_known_values(device):
    q = torch.tensor([[[3.0, 4, 0, 0], [0, 0, 0, 0]]], device=device)
    quarter_turn = torch.tensor([[0.0, 1]], device=device)
    weight = torch.tensor([4.0, 9, 1, 1], device=device)
    rope.norm_apply_(q, None, weight, None, quarter_turn, None, weight_offset=1.0)
    torch.testing.assert_close(q.cpu(), torch.tensor([[[-16.0, 6, 0, 0], [0, 0, 0, 0]]]))


@on_each_device
@pytest.mark.parametrize("across_heads", [False, True])
def test_a_nan_stays_within_its_mean(device, across_heads):
    qk = torch.ones(2, 3, 5, 64, device=device, dtype=torch.bfloat16)
    qk[0, 1, 2, 7] = torch.nan
    weight = qk.new_ones(320 if across_heads else 64)
    rope.norm_apply_(*qk, weight, weight, None, None, across_heads=across_heads)
    expected = torch.ones_like(qk)
    expected[0, 1, slice(None) if across_heads else 2] = torch.nan
    assert_same_values(qk, expected)


@on_each_device
def test_fills_the_cache_that_decode_reads(device):
    config = topk.Config(topk=2, init_blocks=1, local_blocks=1)
    qkv = torch.randn(200, 6, 64, device=device, dtype=torch.bfloat16)
    q, k, v = qkv.split([4, 1, 1], dim=1)
    cache = topk.PagedCache(*qkv.new_zeros(2, 4, 64, 1, 64), qkv.new_zeros(4, 4, 1, 64))
    table = torch.tensor([[2, 0, 3, 1]], device=device)
    index = torch.arange(200, device=device)
    slots, weight = table[0, index // 64] * 64 + index % 64, qkv.new_ones(64)
    cos_sin = torch.rand(200, 64, device=device)
    rope.norm_apply_(q, k, weight, weight, cos_sin, index, v=v, cache=cache, slots=slots)
    starts, lengths = torch.tensor([[0], [200]], device=device)
    topk.update_compressed_(cache, table, starts, lengths, config)
    decoded = topk.decode(q[None, -1:], cache, table, lengths, config)[0]
    torch.testing.assert_close(decoded, topk.attention(q, k, v, config)[-1:], atol=1e-2, rtol=0)


def good_arguments():
    return {
        "q": torch.randn(3, 4, 8),
        "k": torch.randn(3, 2, 8),
        "q_weight": torch.ones(8),
        "k_weight": torch.ones(8),
        "cos_sin": torch.rand(5, 8),
        "positions": torch.arange(3),
        "v": torch.randn(3, 2, 8),
        "cache": tuple(torch.zeros(2, 2, 4, 2, 8)),
        "slots": torch.arange(3),
    }


PAGES = torch.zeros(2, 4, 2, 8)
NO_CACHE = dict.fromkeys(["v", "cache", "slots"])


@pytest.mark.parametrize(
    ("changes", "kind", "mentions"),
    [
        ({"q_weight": torch.ones(32)}, ValueError, ["q_weight", 32, 8]),
        ({"across_heads": True}, ValueError, ["q_weight", 32, 8]),
        ({"k_weight": torch.ones(8).long()}, TypeError, ["k_weight", "int64"]),
        ({"k": None, **NO_CACHE}, ValueError, ["k_weight", "k"]),
        ({"k": None, "k_weight": None}, ValueError, ["cache", "k"]),
        ({"eps": -1.0}, ValueError, ["eps", -1]),
        ({"eps": None}, TypeError, ["eps"]),
        ({"weight_offset": float("inf")}, ValueError, ["weight_offset"]),
        ({"cos_sin": None}, ValueError, ["positions", "cos_sin"]),
        ({"cos_sin": (None, torch.rand(5, 4))}, TypeError, ["cos_sin"]),
        ({"pairing": "neox"}, ValueError, ["pairing", "neox"]),
        ({"slots": None}, ValueError, ["slots"]),
        ({"slots": torch.arange(4)}, ValueError, ["slots", 4, 3]),
        ({"v": torch.randn(3, 2, 8).half()}, TypeError, ["v", "float16"]),
        ({"cache": PAGES}, TypeError, ["cache", "PagedCache"]),
        ({"cache": (PAGES, PAGES)}, ValueError, ["k_pages", "v_pages"]),
        ({"cache": (PAGES, torch.zeros(2, 4, 1, 8))}, ValueError, ["v_pages"]),
        ({"q": torch.ones(3, 1, 2056), "k": None}, ValueError, ["head_dim", 2056, 2048]),
    ],
)
def test_bad_arguments_change_nothing(changes, kind, mentions):
    arguments = good_arguments() | changes
    q = arguments["q"].clone()
    with raises(kind, "rope.norm_apply_", *mentions):
        rope.norm_apply_(**arguments)
    assert_same_bits(arguments["q"], q)
