"""video.Layout, video.place and video.restore."""

import numpy as np
import pytest
import torch
from helpers import (
    COPYABLE,
    ONE_OF_EACH_SIZE,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    memchecked,
    on_each_device,
    raises,
    random_bits,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, video
from skiptile.video import Layout

KIND_DTYPES = ["bool", "uint8", "int8", "int32", "int64"]
each_direction = pytest.mark.parametrize("name", ["place", "restore"])


def check_move(arena, name, layout, batch, heads, head_dim, dtype="bfloat16", kind_dtype="int32"):
    shape = (batch, layout.tokens, heads, head_dim)
    x = arena.input("x", random_bits(shape, dtype))
    mixed = np.random.permutation(np.arange(1, batch * heads + 1) % 2).reshape(batch, heads)
    kinds = arena.input("head_kinds", mixed.astype(kind_dtype))
    out = arena.output("out", shape, dtype)
    getattr(video, name)(x, layout, kinds, out=out)
    assert_same_bits(out, getattr(reference.video, name)(to_numpy(x), layout, to_numpy(kinds)))
    arena.assert_only_outputs_changed()


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        (Layout(2, 3), [0, 3, 1, 4, 2, 5]),
        (Layout(2, 3, 2), [0, 3, 1, 4, 2, 5, 6, 7]),
        (Layout(2, 3, 2, text_first=True), [0, 1, 2, 5, 3, 6, 4, 7]),
    ],
    ids=["no_text", "text_last", "text_first"],
)
def test_known_order(device, layout, order):
    x = torch.arange(layout.tokens, device=device).view(1, -1, 1, 1).expand(1, -1, 2, 1)
    kinds = torch.tensor([[0, 1]], device=device)
    placed = video.place(x, layout, kinds)
    assert placed[0, :, :, 0].T.tolist() == [sorted(order), order]
    assert_same_bits(video.restore(placed, layout, kinds), x)


@each_direction
@given(
    layout=st.builds(
        Layout, st.integers(0, 6), st.integers(0, 23), st.integers(0, 9), st.booleans()
    ),
    batch=st.integers(1, 3),
    heads=st.integers(1, 6),
    head_dim=st.sampled_from([64, 128, 80, 96]) | st.integers(1, 40),
    dtype=st.sampled_from(COPYABLE),
    kind_dtype=st.sampled_from(KIND_DTYPES),
    arranged=arrangements(x=READABLE, head_kinds=READABLE, out=WRITABLE),
)
def test_any_shape_stride_and_dtype(
    device, name, layout, batch, heads, head_dim, dtype, kind_dtype, arranged
):
    check_move(Arena(device, **arranged), name, layout, batch, heads, head_dim, dtype, kind_dtype)


@memchecked
@each_direction
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_each_kernel_variant(device, name, dtype):
    for arrangement in ("contiguous", "permuted", "misaligned", "stepped"):
        for head_dim, kind_dtype in ((64, "int64"), (6, "bool")):
            arena = tight_arena(device, arrangement, "x", "out")
            check_move(arena, name, Layout(3, 11, 2), 2, 3, head_dim, dtype, kind_dtype)


@each_direction
@pytest.mark.parametrize(
    ("layout", "heads", "head_dim"),
    [
        (Layout(3, 35), 12, 80),
        (Layout(3, 35, 22), 12, 96),
        (Layout(3, 35, 24, text_first=True), 12, 128),
        (Layout(11, 203, 26, text_first=True), 3, 64),
        (Layout(1, 50, 3), 2, 64),
        (Layout(50, 1, 3), 2, 64),
        (Layout(2, 3, 1), 300, 16),
        (Layout(2, 3, 1), 2, 9000),
    ],
    ids=["no_text", "127", "129", "long", "one_frame", "one_patch", "many_heads", "wide"],
)
def test_awkward_shapes(device, name, layout, heads, head_dim):
    check_move(Arena(device), name, layout, 2, heads, head_dim)


@each_direction
@pytest.mark.parametrize("head_dim", [128, 40], ids=["whole_lines", "parts_of_lines"])
@pytest.mark.parametrize("permuted", ["x", "out"])
def test_outputs_that_the_cpu_streams_past_its_cache(name, head_dim, permuted):
    layout = Layout(7, 9, 2, text_first=True)
    heads = (17 << 20) // (2 * layout.tokens * head_dim * 2)
    check_move(Arena("cpu", **{permuted: "permuted"}), name, layout, 2, heads, head_dim)


@each_direction
@pytest.mark.parametrize("out_heads_first", [False, True])
def test_heads_first_views(device, name, out_heads_first):
    layout = Layout(5, 131, 7)
    array = random_bits((2, 3, layout.tokens, 64), "bfloat16")
    kinds = np.array([[1, 0, 1], [0, 1, 1]])
    x = to_torch(array, device).transpose(1, 2)
    out = None if out_heads_first else x.new_empty(x.shape)
    moved = getattr(video, name)(x, layout, to_torch(kinds, device), out=out)
    assert moved.transpose(1, 2).is_contiguous() == out_heads_first
    assert_same_bits(moved, getattr(reference.video, name)(array.swapaxes(1, 2), layout, kinds))


@pytest.mark.parametrize(
    ("dtype", "kind"), [("uint8", 128), ("int8", -1), ("int32", 256), ("int64", 2**32)]
)
def test_any_kind_but_zero_is_temporal(device, dtype, kind):
    x = torch.arange(6, device=device).view(1, 6, 1, 1)
    placed = video.place(x, Layout(2, 3), to_torch(np.array([[kind]], dtype), device))
    assert placed.flatten().tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("arguments", "kind", "mentions"),
    [
        ((-1, 3), ValueError, ["frames", -1]),
        ((2, -3), ValueError, ["frame_tokens", -3]),
        ((2, 3, -4), ValueError, ["text_tokens", -4]),
        ((2.5, 3), TypeError, ["frames"]),
        ((2, 3, 1, "first"), TypeError, ["text_first"]),
    ],
)
def test_layout_refuses(arguments, kind, mentions):
    with raises(kind, "video.Layout", *mentions):
        Layout(*arguments)


@on_each_device
@each_direction
def test_a_layout_or_kinds_that_do_not_fit_are_refused(device, name):
    move, operation = getattr(video, name), f"video.{name}"
    x = torch.ones(1, 8, 2, 4, device=device)
    kinds = torch.ones(1, 2, dtype=torch.int32, device=device)
    with raises(ValueError, operation, 8):
        move(x, Layout(2, 3, 1), kinds)
    with raises(ValueError, operation):
        move(x, Layout(2**32, 2**32, 8), kinds)  # 8 tokens, if the product wraps
    with raises(TypeError, operation, "layout"):
        move(x, (2, 4), kinds)
    with raises(ValueError, operation, "head_kinds"):
        move(x, Layout(2, 4), kinds.T)
