"""The limits that top-k block attention states, beyond the rules that every operation follows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import on, on_each_device, raises
from topk_helpers import SMALL

from skiptile import topk

SELECTING, ATTENDING = ["select", "attention"], ["attend", "attention"]
PREFILL, PAGED = ["select", "attend", "attention"], ["update_compressed_", "decode"]
MULTIPLYING = [*PREFILL, "decode"]
PARAMETERS = {
    "compress_keys": ["k"],
    "select": ["q", "k"],
    "attend": ["q", "k", "v", "blocks"],
    "attention": ["q", "k", "v"],
    "update_compressed_": ["page_table", "starts", "lengths"],
    "decode": ["new_q", "page_table", "lengths"],
}
CACHE = ["paged_k", "paged_v", "paged_compressed"]


def halves(*shape, dtype=torch.float16):
    return torch.ones((), dtype=dtype).expand(shape)


def indices(*shape):
    return torch.zeros((), dtype=torch.int32).expand(shape)


def floats(heads=4, kv_heads=2, head_dim=16, dtype=torch.float16):
    shapes = {"q": (70, heads), "new_q": (3, 2, heads), "k": (70, kv_heads), "v": (70, kv_heads)}
    shapes |= {name: (5, slots, kv_heads) for name, slots in zip(CACHE, (16, 16, 2), strict=True)}
    return {name: halves(*shape, head_dim, dtype=dtype) for name, shape in shapes.items()}


def moved(value, device):
    """A tensor of one repeated value stays that small."""
    if isinstance(value, tuple):
        return tuple(moved(part, device) for part in value)
    if not isinstance(value, torch.Tensor):
        return value
    if any(value.stride()):
        return value.to(device)
    return (
        value[(0,) * value.ndim].to(device).expand(value.shape)
        if value.numel()
        else value.to(device)
    )


def assert_refused(name, device, changed, kind, *mentions):
    tables = {"page_table": indices(3, 4), "starts": indices(3), "lengths": indices(3) + 40}
    known = {**floats(), **tables, "blocks": indices(2, 70, 4)}
    given = {key: moved(value, device) for key, value in (known | changed).items()}
    arguments = {key.removeprefix("new_"): given[key] for key in PARAMETERS[name]}
    arguments |= {"config": SMALL} | {key: given[key] for key in changed.keys() - known.keys()}
    written = given["paged_compressed"] = torch.full_like(given["paged_compressed"], 7)
    if name in PAGED:
        arguments.setdefault("cache", topk.PagedCache(*(given[key] for key in CACHE)))
    if name == "select":
        shape = given["k"].shape[1], len(given["q"]), getattr(arguments["config"], "topk", 4)
        written = arguments["out"] = torch.full(shape, 7, dtype=torch.int32, device=device)
    elif name in MULTIPLYING:
        written = arguments["out"] = torch.full_like(arguments["q"], 7)
    with raises(kind, f"topk.{name}", *mentions):
        getattr(topk, name)(**arguments)
    assert (written == 7).all()


def config(**changes):
    return {"config": replace(SMALL, **changes)}


def keys(length):
    return {"k": halves(length, 2, 16), "v": halves(length, 2, 16)}


def own(means, starts=(0, 7)):
    return {"compressed": (means, torch.tensor(starts))}


def key_mask(*shape):
    return {"key_mask": torch.ones(shape, dtype=torch.bool)}


WHOLE = {"cu_seqlens_q": torch.tensor([0, 70]), "max_seqlen_q": 70}
PAGES_OF_12 = {
    name: halves(5, slots, 2, 16) for name, slots in zip(CACHE, (12, 12, 1), strict=True)
}
BF16 = torch.bfloat16
CASES = {
    "a_group_of_65": (MULTIPLYING, floats(heads=130), ValueError, 64),
    "uneven_groups": (MULTIPLYING, floats(heads=5), ValueError, 5, 2),
    "head_size_12": (MULTIPLYING, floats(head_dim=12), ValueError, 12, 8),
    "head_size_264": (MULTIPLYING, floats(head_dim=264), ValueError, 264),
    "blocks_of_1056": (MULTIPLYING, config(block=1056), ValueError, "block", 1056, 1024),
    "a_topk_of_513": ([*SELECTING, "decode"], config(topk=513), ValueError, "topk", 513, 512),
    "lists_of_514": (["attend"], {"blocks": indices(2, 70, 514)}, ValueError, "blocks", 514),
    "an_indexer": ([*SELECTING, "decode"], config(kernel=8, indexer="relu"), ValueError, "indexer"),
    "a_short_key_mask": (["attend"], key_mask(69), ValueError, "key_mask"),
    "a_key_mask_without_blocks": (["decode"], key_mask(3, 64), ValueError, "key_mask", "blocks"),
    "lists_by_query_head": (["attend"], {"blocks": indices(4, 70, 4)}, ValueError, "blocks"),
    "too_many_keys": (PREFILL, keys(2_000_001), ValueError, 2_000_001, 2_000_000),
    "too_high_a_bound": (PREFILL, WHOLE | {"max_seqlen_q": 2_000_001}, ValueError, 2_000_000),
    "too_wide_a_table": (PAGED, {"page_table": indices(3, 125_001)}, ValueError, 2_000_000),
    "65_new_tokens": (["decode"], {"new_q": halves(3, 65, 4, 16)}, ValueError, 65, 64),
    "more_queries_than_keys": (PREFILL, keys(69), ValueError, 69, 70),
    "k_of_another_head_size": (PREFILL, {"k": halves(70, 2, 24)}, ValueError, "k", 24),
    "v_of_another_length": (ATTENDING, {"v": halves(71, 2, 16)}, ValueError, "v", 71),
    "mixed_halves": (PREFILL, {"k": halves(70, 2, 16, dtype=BF16)}, TypeError, "k", "bfloat16"),
    "nan_scale": (MULTIPLYING, {"scale": np.nan}, ValueError, "scale"),
    "text_scale": (MULTIPLYING, {"scale": "auto"}, TypeError, "scale"),
    "config_as_a_dict": (list(PARAMETERS), {"config": {}}, TypeError, "config"),
    "offsets_without_a_bound": (
        [*PREFILL, "compress_keys"],
        {"cu_seqlens_q": torch.tensor([0, 70])},
        ValueError,
        "max_seqlen_q",
    ),
    "longer_k_without_its_offsets": (PREFILL, WHOLE | keys(80), ValueError, 80, 70),
    "offsets_of_different_batches": (
        PREFILL,
        WHOLE | {"cu_seqlens_k": torch.tensor([0, 30, 70]), "max_seqlen_k": 70},
        ValueError,
        "cu_seqlens_k",
    ),
    "compressed_without_offsets": (
        SELECTING,
        {"compressed": halves(7, 2, 16)},
        TypeError,
        "compressed",
    ),
    "compressed_by_query_head": (SELECTING, own(halves(7, 4, 16)), ValueError, "compressed"),
    "compressed_in_bf16": (SELECTING, own(halves(7, 2, 16, dtype=BF16)), TypeError, "compressed"),
    "compressed_for_two_sequences": (SELECTING, own(halves(7, 2, 16), (0, 7, 7)), ValueError),
    "cache_as_a_tensor": (PAGED, {"cache": halves(5, 16, 2, 16)}, TypeError, "cache"),
    "pages_that_the_stride_does_not_divide": (PAGED, PAGES_OF_12, ValueError, 12, 8),
    "too_many_compressed_slots": (
        PAGED,
        {"paged_compressed": halves(5, 4, 2, 16)},
        ValueError,
        "compressed",
    ),
    "a_bf16_cache": (["decode"], {"new_q": halves(3, 2, 4, 16, dtype=BF16)}, TypeError, "bfloat16"),
}


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_refused_before_any_write(device, case):
    names, *details = CASES[case]
    for name in names:
        assert_refused(name, device, *details)


@on("cuda")
@pytest.mark.parametrize("name", MULTIPLYING)
def test_a_gpu_refuses_fp32(device, name):
    assert_refused(name, device, floats(dtype=torch.float32), TypeError, "float32")
