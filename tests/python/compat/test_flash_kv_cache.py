"""flash_attn_with_kvcache."""

import numpy as np
import pytest
import torch
from drop_in_helpers import assert_flash_result, captured, int32, randn, slopes_for
from helpers import assert_same_bits, assert_same_values, on, on_each_device, raises

import skiptile
from skiptile.compat import flash_attn_with_kvcache

OPERATION = "flash_attn_with_kvcache"
BATCH, HEADS, KV_HEADS, PAGE, CAPACITY = 3, 4, 2, 16, 160
LENGTHS = [131, 0, 45]


def call_for(device, features="", *, queries=3, new=3, head_dim=64, **others):
    """The arguments of a call. `features` names the optional tensors that it has."""
    shape = (2 * BATCH * CAPACITY // PAGE, PAGE) if "table" in features else (BATCH + 2, CAPACITY)
    k_cache, v_cache = randn(device, 2, *shape, KV_HEADS, head_dim)
    call = {"q": randn(device, BATCH, queries, HEADS, head_dim)}
    call |= {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": int32(device, LENGTHS)}
    if new:
        call["k"], call["v"] = randn(device, 2, BATCH, new, KV_HEADS, head_dim)
    if "table" in features:
        pages = np.random.permutation(shape[0])[: shape[0] // 2]
        call["block_table"] = int32(device, pages.reshape(BATCH, -1))
    if "index" in features:
        call["cache_batch_idx"] = int32(device, [4, 0, 2])
    if "leftpad" in features:
        call["cache_leftpad"] = int32(device, [129, 0, 7])
        for entry, pad in enumerate(call["cache_leftpad"].tolist()):
            for cache in (k_cache, v_cache):
                cache[places(call, entry, 0, pad)] = torch.nan
    if "alibi" in features:
        call["alibi_slopes"] = slopes_for(device, BATCH, HEADS)
    if "rotary" in features:
        angles = 3 * randn(device, CAPACITY, 16)
        call["rotary_cos"], call["rotary_sin"] = angles.cos(), angles.sin()
    return call | others


def places(call, entry, start, end):
    """The index into a cache of some tokens of a sequence."""
    tokens = torch.arange(start, max(start, end))
    if "block_table" in call:
        return call["block_table"][entry].cpu()[tokens // PAGE].long(), tokens % PAGE
    return int(call["cache_batch_idx"][entry]) if "cache_batch_idx" in call else entry, tokens


def on_cpu(call):
    return {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in call.items()}


def rotated(call, x, start, advance=True):
    """Products of fp16 values are exact in fp32, so this has the kernel's bits."""
    if "rotary_cos" not in call:
        return x
    rows = start + torch.arange(len(x)) * advance
    cos, sin = (call[name][rows, None].float() for name in ("rotary_cos", "rotary_sin"))
    pairs = torch.arange(2 * cos.shape[-1])
    first, second = pairs.view(-1, 2).T if call.get("rotary_interleaved", True) else pairs.chunk(2)
    a, b, result = x[..., first].float(), x[..., second].float(), x.clone()
    result[..., first], result[..., second] = (a * cos - b * sin).half(), (b * cos + a * sin).half()
    return result


def assert_served(before, call, out, lse, entries=range(BATCH)):
    """`before` is a CPU copy of `call` from before it ran. Only `entries` may have been stored."""
    names = "softmax_scale", "causal", "window_size", "softcap"
    options = {name: before[name] for name in names if name in before}
    lengths = torch.as_tensor(before.get("cache_seqlens", CAPACITY)).expand(BATCH).tolist()
    for entry in entries:
        start = end = lengths[entry]
        if "k" in before:
            end += before["k"].shape[1]
            written = places(before, entry, start, end)
            before["k_cache"][written] = rotated(before, before["k"][entry], start)
            before["v_cache"][written] = before["v"][entry]
        advance = options.get("causal", False) or "window_size" in options
        q = rotated(before, before["q"][entry], start, advance)
        pad = int(before["cache_leftpad"][entry]) if "cache_leftpad" in before else 0
        k, v = (before[name][places(before, entry, pad, end)] for name in ("k_cache", "v_cache"))
        if "alibi_slopes" in before:
            options["alibi_slopes"] = before["alibi_slopes"][entry]
        assert_flash_result(out[entry], lse[entry], q, k, v, **options)
    assert_tensors_equal(call, before)


def assert_tensors_equal(call, expected):
    for name, tensor in call.items():
        if torch.is_tensor(tensor):
            assert_same_values(tensor, expected[name])


def run(call):
    return flash_attn_with_kvcache(**call, return_softmax_lse=True)


def run_and_check(call):
    before = on_cpu(call)
    assert_served(before, call, *run(call))


LAYOUTS = ["plain", "table", "index", "leftpad", "index leftpad"]
WITH_ALIBI = ["alibi", "alibi index", "alibi leftpad"]


@on_each_device
@pytest.mark.parametrize("features", LAYOUTS + WITH_ALIBI)
@pytest.mark.parametrize(
    "options",
    [
        {"queries": 1, "new": 1, "num_splits": 3},
        {"queries": 5, "new": 0, "causal": True, "softcap": 2.0},
        {"queries": 20, "new": 29, "window_size": (25, 0), "head_dim": 59, "softmax_scale": 0.1},
    ],
    ids=["decode", "read only", "to the last slot"],
)
def test_each_kind_of_cache(device, features, options):
    run_and_check(call_for(device, features, **options))


@on_each_device
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("table", {"queries": 1, "new": 1}),
        ("plain", {"causal": True}),
        ("table", {"causal": False}),
        ("index", {"window_size": (-1, 2), "queries": 7}),
        ("leftpad", {"causal": True, "new": 5, "head_dim": 35}),
    ],
)
def test_rotary(device, features, options, interleaved):
    run_and_check(call_for(device, f"{features} rotary", rotary_interleaved=interleaved, **options))


@on_each_device
@pytest.mark.parametrize("features", ["plain", "table"])
def test_lengths_as_one_integer_or_left_out(device, features):
    run_and_check(call_for(device, features, cache_seqlens=77))
    call = call_for(device, features, new=0)
    del call["cache_seqlens"]
    run_and_check(call)
    assert_same_bits(flash_attn_with_kvcache(**call), run(call)[0])


@on_each_device
def test_pages_that_no_query_needs_may_be_garbage(device):
    call = call_for(device, "table", causal=True, window_size=(19, 0))
    call["block_table"][0, : (LENGTHS[0] - 19) // PAGE] = -7
    call["block_table"][1, 1:] = 2**31 - 1
    out, _ = run(call)
    call["block_table"].clamp_(0, len(call["k_cache"]) - 1)
    assert_same_bits(out, run(call)[0])


@on_each_device
@pytest.mark.parametrize("features", ["index", "index leftpad"])
def test_an_empty_sequence_needs_no_place_in_the_cache(device, features):
    call = call_for(device, features, new=0)
    call["cache_batch_idx"][1] = -1
    run_and_check(call)


BAD_VALUES = [
    *((features, "cache_seqlens", CAPACITY - 2) for features in (*LAYOUTS, "alibi")),
    *((features, "cache_seqlens", -1) for features in ("plain", "table rotary", "index leftpad")),
    ("table", "cache_seqlens", 2**63 - 1),
    ("index", "cache_batch_idx", BATCH + 2),
    ("index", "cache_batch_idx", 2**59),  # times the capacity, this wraps around to 0
    ("index leftpad", "cache_batch_idx", -1),
    ("table", "block_table", -1),
    ("table", "block_table", 10**6),
]


@on_each_device
@pytest.mark.parametrize(("features", "name", "value"), BAD_VALUES)
def test_a_bad_value_spoils_nothing_else(device, features, name, value):
    call = call_for(device, features, causal=True)
    call[name] = call[name].long()
    call[name][2] = value
    before = on_cpu(call)
    if device == "cpu":
        with raises(ValueError, OPERATION, name, value):
            run(call)
        assert_tensors_equal(call, before)
        return
    out, lse = run(call)
    with pytest.raises(ValueError):
        skiptile.check()
    assert not out[2].any()
    assert_served(before, call, out, lse, entries=[0, 1])


@on("cuda")
@pytest.mark.parametrize("features", ["table rotary", "leftpad", "alibi index leftpad"])
def test_a_graph_decodes_several_steps(device, features):
    call = call_for(device, features, queries=1, new=1, causal=True)
    graph, result = captured(lambda: run(call))
    for _ in range(2):
        call["cache_seqlens"] += 1
        for name in "qkv":
            call[name].copy_(randn(device, *call[name].shape))
        before = on_cpu(call)
        graph.replay()
        assert_served(before, call, *result)


@pytest.mark.compile
@pytest.mark.parametrize("features", ["plain", "table rotary", "alibi index leftpad"])
def test_compiles_to_one_graph(features):
    call = call_for("cpu", features, causal=True)
    before = on_cpu(call)
    assert_served(before, call, *torch.compile(run, fullgraph=True, backend="aot_eager")(call))


THREE = torch.zeros(BATCH, dtype=torch.int32)


@pytest.mark.parametrize(
    ("features", "change", "kind", "mentions"),
    [
        ("table index", {}, ValueError, ["cache_batch_idx", "block_table", "not supported"]),
        ("table", {"cache_leftpad": THREE}, ValueError, ["cache_leftpad", "not supported"]),
        ("table alibi", {"causal": True}, ValueError, ["alibi_slopes", "block_table"]),
        ("alibi", {}, ValueError, ["alibi_slopes", "causal"]),
        ("", {"alibi_slopes": torch.ones(3)}, ValueError, ["alibi_slopes", 3, HEADS]),
        ("", {"v": None}, ValueError, ["k", "v"]),
        ("", {"cache_seqlens": None}, ValueError, ["cache_seqlens"]),
        ("", {"cache_seqlens": CAPACITY - 2}, ValueError, ["cache_seqlens", CAPACITY - 3]),
        ("", {"cache_seqlens": THREE[:2]}, ValueError, ["cache_seqlens", 2, BATCH]),
        ("", {"cache_seqlens": THREE.float()}, TypeError, ["cache_seqlens", "int32"]),
        ("", {"q": torch.ones(BATCH, 1, 3, 64).half()}, ValueError, ["k_cache", KV_HEADS, 3]),
        ("", {"q": torch.ones(9, 1, 4, 64).half()}, ValueError, ["k_cache", BATCH + 2, 9]),
        ("", {"q": torch.ones(BATCH, 1, 4, 64).half().requires_grad_()}, ValueError, ["gradient"]),
        ("", {"k": torch.ones(BATCH, 3, 1, 64).half()}, ValueError, ["k", "shape"]),
        ("", {"softcap": float("inf")}, ValueError, ["softcap"]),
        ("", {"num_splits": 1.5}, TypeError, ["num_splits"]),
        ("table", {"block_table": THREE[:, None][:, :0]}, ValueError, ["block_table", "short"]),
        ("rotary", {"k": None, "v": None}, ValueError, ["rotary_cos", "k"]),
        ("rotary", {"rotary_sin": None}, ValueError, ["rotary_sin"]),
        ("", dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(160, 33)), ValueError, [66]),
        ("", dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(133, 8)), ValueError, [130]),
    ],
)
def test_a_refusal_leaves_the_cache_alone(features, change, kind, mentions):
    call = call_for("cpu", features, **change)
    before = on_cpu(call)
    with raises(kind, OPERATION, *mentions):
        run(call)
    assert_tensors_equal(call, before)
