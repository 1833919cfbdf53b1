"""The limits that the attention operations state, beyond the rules that every operation follows."""

import numpy as np
import pytest
import torch
from helpers import on, on_each_device, raises

from skiptile import attention, video

LAYOUT = video.Layout(2, 33, 4)
ENGINE = ["attention.dense", "attention.block_sparse"]
VIDEO = ["video.profile", "video.attention"]
ALL = ENGINE + VIDEO


def assert_refused(operation, device, changed, kind, *mentions):
    """A shape in `changed` stands for an fp16 tensor."""
    arguments = {"q": (3, 70, 4, 16), "k": (3, 70, 2, 16), "v": (3, 70, 2, 16)}
    if operation == "attention.block_sparse":
        arguments["block_mask"] = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    if operation in VIDEO:
        arguments |= {"layout": LAYOUT, "half_width": 9}
    arguments |= changed
    for name, value in arguments.items():
        if isinstance(value, tuple):
            arguments[name] = torch.ones(value, dtype=torch.float16, device=device)
        elif isinstance(value, torch.Tensor):
            arguments[name] = value.to(device)
    q = arguments["q"]
    out = torch.full_like(q, 7)
    if operation == "video.profile":
        out = q.new_full(q.shape[::2], 7, dtype=torch.int32)
    family, name = operation.split(".")
    with raises(kind, operation, *mentions):
        getattr({"attention": attention, "video": video}[family], name)(**arguments, out=out)
    assert (out == 7).all()


def head_size(size):
    return {"q": (3, 70, 4, size), "k": (3, 70, 2, size), "v": (3, 70, 2, size)}


def blocks(*shape, dtype=torch.bool):
    return {"block_mask": torch.ones(shape, dtype=dtype)}


SPARSE = ["attention.block_sparse"]
CASES = {
    "head_size_12": (ALL, head_size(12), ValueError, 12, 8),
    "head_size_264": (ALL, head_size(264), ValueError, 264, 256),
    "k_of_another_head_size": (ALL, {"k": (3, 70, 2, 24)}, ValueError, "k", 24),
    "v_of_another_head_size": (VIDEO, {"v": (3, 70, 2, 24)}, ValueError, "v", 24),
    "v_of_another_length": (ALL, {"v": (3, 71, 2, 16)}, ValueError, "v", 71),
    "v_with_other_heads": (ALL, {"v": (3, 70, 4, 16)}, ValueError, "v"),
    "uneven_groups": (ALL, {"k": (3, 70, 3, 16), "v": (3, 70, 3, 16)}, ValueError, 3, 4),
    "no_kv_heads": (ALL, {"k": (3, 70, 0, 16), "v": (3, 70, 0, 16)}, ValueError, "k"),
    "mixed_halves": (ALL, {"k": torch.ones(3, 70, 2, 16).bfloat16()}, TypeError, "k", "bfloat16"),
    "nan_scale": (ALL, {"scale": np.nan}, ValueError, "scale"),
    "infinite_scale": (ALL, {"scale": -np.inf}, ValueError, "scale"),
    "text_scale": (ALL, {"scale": "auto"}, TypeError, "scale"),
    "text_causal": (ENGINE, {"causal": "yes"}, TypeError, "causal"),
    "block_size_32": (SPARSE, {"block_size": 32, **blocks(1, 1, 3, 3)}, ValueError, 32, 64, 128),
    "block_size_0": (SPARSE, {"block_size": 0}, ValueError, "block_size"),
    "mask_of_integers": (SPARSE, blocks(1, 1, 1, 1, dtype=torch.int32), TypeError, "block_mask"),
    "mask_of_small_blocks": (SPARSE, blocks(1, 1, 2, 2), ValueError, "block_mask"),
    "mask_of_large_blocks": (SPARSE, {"block_size": 64}, ValueError, "block_mask"),
    "mask_by_kv_head": (SPARSE, blocks(3, 2, 1, 1), ValueError, "block_mask"),
    "layout_too_long": (VIDEO, {"layout": video.Layout(2, 33, 5)}, ValueError, 70, 71),
    "layout_too_short": (VIDEO, {"layout": video.Layout(2, 33)}, ValueError, 70, 66),
    "layout_that_wraps": (VIDEO, {"layout": video.Layout(2**32, 2**32, 70)}, ValueError),
    "layout_as_a_list": (VIDEO, {"layout": [2, 35]}, TypeError, "layout"),
    "more_keys": (VIDEO, {"k": (3, 71, 2, 16), "v": (3, 71, 2, 16)}, ValueError, 70, 71),
    "no_width": (VIDEO, {"half_width": 0}, ValueError, "half_width", 0),
    "fractional_width": (VIDEO, {"half_width": 0.25}, TypeError, "half_width"),
    "negative_sink": (VIDEO, {"sink": -1}, ValueError, "sink", -1),
    "no_samples": (VIDEO, {"samples": 0}, ValueError, "samples", 0),
    "too_many_samples": (VIDEO, {"samples": 4097}, ValueError, "samples", 4097, 4096),
    "negative_seed": (VIDEO, {"seed": -1}, ValueError, "seed", -1),
    "kinds_by_kv_head": (
        ["video.attention"],
        {"head_kinds": torch.ones(3, 2, dtype=torch.int32)},
        ValueError,
        "head_kinds",
    ),
}


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_refused_before_any_write(device, case):
    operations, *details = CASES[case]
    for operation in operations:
        assert_refused(operation, device, *details)


@on("cuda")
@pytest.mark.parametrize("operation", ALL)
def test_a_gpu_refuses_fp32(device, operation):
    changed = {name: torch.ones(shape) for name, shape in head_size(16).items()}
    assert_refused(operation, device, changed, TypeError, "float32")


@on("cuda")
def test_an_unknown_gpu_isa_is_refused(device, monkeypatch):
    q = torch.ones(1, 4, 1, 64, dtype=torch.float16, device=device)
    monkeypatch.setenv("SKIPTILE_GPU_ISA", "sm10")
    with pytest.raises(ValueError, match=r"SKIPTILE_GPU_ISA.*sm10"):
        attention.dense(q, q, q)
