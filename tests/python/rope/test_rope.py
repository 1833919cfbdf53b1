"""rope.axis_map and rope.apply_."""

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
    memchecked,
    normal,
    numpy_dtype,
    on_each_device,
    raises,
    random_bits,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, rope

PAIRINGS = ["half", "adjacent"]


@pytest.mark.parametrize("axis_map", [rope.axis_map, reference.rope.axis_map], ids=["own", "ref"])
@pytest.mark.parametrize(
    ("layout", "sections", "expected"),
    [
        ("chunked", [2, 3, 1], "TTHHHW"),
        ("chunked", [0, 2, 0], "HH"),
        ("chunked", [1, 1, 1, 2], "THWXX"),
        ("interleaved", [24, 20, 20], "THW" * 20 + "TTTT"),
        ("interleaved", [11, 11, 10], "THW" * 10 + "TH"),
        ("interleaved", [5, 1, 2], "THWTTWTT"),
        ("round_robin", [8, 12, 12], "THW" * 8 + "HHWHHWWW"),
        ("round_robin", [3, 0, 1], "TWTT"),
        ("ernie", [22, 22, 20], "HW" * 22 + "T" * 20),
    ],
)
def test_known_axis_maps(axis_map, layout, sections, expected):
    assert axis_map(layout, sections) == ["THWX".index(letter) for letter in expected]


@given(
    layout=st.sampled_from(["chunked", "interleaved", "round_robin", "ernie"]),
    sections=st.lists(st.integers(0, 30), min_size=3, max_size=3),
)
def test_axis_map_matches_the_reference(layout, sections):
    if layout == "ernie":
        sections[1] = sections[0]
    assert rope.axis_map(layout, sections) == reference.rope.axis_map(layout, sections)


@pytest.mark.parametrize(
    ("layout", "sections", "kind", "mentions"),
    [
        ("spiral", [1, 1, 1], ValueError, ["layout", "spiral"]),
        (3, [1, 1, 1], TypeError, ["layout"]),
        ("chunked", [1, -2, 1], ValueError, [-2]),
        ("chunked", [1, 1.5, 1], TypeError, [1.5]),
        ("chunked", [1] * 5, ValueError, ["sections", 5]),
        ("interleaved", [4, 4], ValueError, ["sections", 2]),
        ("ernie", [22, 21, 20], ValueError, [22, 21]),
    ],
)
def test_axis_map_refuses(layout, sections, kind, mentions):
    with raises(kind, "rope.axis_map", *mentions):
        rope.axis_map(layout, sections)


def tables(rows, frequencies, dtype):
    angles = np.random.uniform(0, 2 * np.pi, (rows, frequencies))
    return np.cos(angles).astype(numpy_dtype(dtype)), np.sin(angles).astype(numpy_dtype(dtype))


def assert_rotated(after, before, cos, sin, positions, **options):
    exact = reference.rope.apply(before, cos, sin, positions, **options)
    assert_rounded_once(after, exact, magnitude=2 * np.abs(exact).max(initial=0))
    rotary_dim = 2 * cos.shape[1]
    assert_same_bits(after[..., rotary_dim:], before[..., rotary_dim:])


def check_apply(
    arena,
    *,
    tokens,
    heads=(4, 2),
    head_dim=128,
    frequencies=64,
    dtype="bfloat16",
    table_dtype=None,
    index_dtype="int64",
    pairing="half",
    axis_count=3,
    positions_kind="axes_list",
    separate_tables=False,
):
    rows = tokens[-1] + 3
    cos, sin = tables(rows, frequencies, table_dtype or dtype)
    if separate_tables:
        cos_sin = cos, sin = arena.input("cos", cos), arena.input("sin", sin)
    else:
        cos_sin = arena.input("cos", np.hstack([cos, sin]))
        cos, sin = cos_sin[:, :frequencies], cos_sin[:, frequencies:]

    positions = axes = axes_argument = None
    if positions_kind.startswith("axes"):
        axes = np.random.randint(0, axis_count, frequencies).astype(index_dtype)
        as_list = positions_kind == "axes_list"
        axes_argument = axes.tolist() if as_list else arena.input("axes", axes)
    if positions_kind != "none":
        drawn = np.random.randint(0, rows, tokens if axes is None else (axis_count, *tokens))
        drawn.flat[-1] = rows - 1  # an overread of this row leaves the table
        positions = arena.input("positions", drawn.astype(index_dtype))

    before = [normal((*tokens, count, head_dim), dtype) for count in heads]
    q = arena.in_place("q", before[0])
    k = arena.in_place("k", before[1]) if len(heads) == 2 else None
    rope.apply_(q, k, cos_sin, positions, axes=axes_argument, pairing=pairing)

    used = to_numpy(cos), to_numpy(sin), None if positions is None else to_numpy(positions)
    for after, original in zip((q, k), before, strict=False):
        assert_rotated(after, original, *used, axes=axes, pairing=pairing)
    arena.assert_only_outputs_changed()


@st.composite
def apply_cases(draw, head_sizes):
    head_dim, frequencies = draw(head_sizes)
    return {
        "tokens": (*draw(st.lists(st.integers(1, 3), max_size=1)), draw(st.integers(1, 40))),
        "heads": draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)),
        "head_dim": head_dim,
        "frequencies": frequencies,
        "dtype": draw(st.sampled_from(FLOATS)),
        "table_dtype": draw(st.sampled_from([None, "float32"])),
        "index_dtype": draw(st.sampled_from(INDICES)),
        "pairing": draw(st.sampled_from(PAIRINGS)),
        "axis_count": draw(st.integers(1, 4)),
        "positions_kind": draw(st.sampled_from(["axes_list", "axes_tensor", "plain", "none"])),
        "separate_tables": draw(st.booleans()),
    }


ARRANGEMENTS = arrangements(
    q=WRITABLE, k=WRITABLE, cos=READABLE, sin=READABLE, positions=READABLE, axes=WRITABLE
)
REAL_HEADS = st.sampled_from(
    [(128, 64), (64, 32), (128, 32), (256, 32), (256, 128), (80, 40), (96, 48), (64, 8), (72, 36)]
)
ODD_HEADS = st.builds(lambda f, rest: (2 * f + rest, f), st.integers(1, 70), st.integers(0, 9))


@given(case=apply_cases(REAL_HEADS), arranged=ARRANGEMENTS)
def test_real_head_sizes(device, case, arranged):
    check_apply(Arena(device, **arranged), **case)


@given(case=apply_cases(ODD_HEADS), arranged=ARRANGEMENTS)
def test_odd_head_sizes(device, case, arranged):
    check_apply(Arena(device, **arranged), **case)


@memchecked
@pytest.mark.parametrize("arrangement", ["contiguous", "misaligned", "stepped"])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_kernel_variant(device, dtype, pairing, arrangement):
    for table_dtype, index_dtype, positions_kind in [
        (dtype, "int64", "axes_list"),
        ("float32", "int32", "axes_tensor"),
        (dtype, "int32", "none"),
        ("float32", "int64", "plain"),
    ]:
        check_apply(
            tight_arena(device, arrangement, "q", "k", "cos"),
            tokens=(2, 5),
            dtype=dtype,
            table_dtype=table_dtype,
            index_dtype=index_dtype,
            pairing=pairing,
            positions_kind=positions_kind,
        )


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("tokens", "heads", "head_dim", "frequencies"),
    [
        ((3, 701), (3, 1), 128, 64),
        ((1,), (96, 8), 128, 32),
        ((2,), (301, 67), 64, 32),
        ((1031,), (3, 2), 50, 23),
        ((3,), (2, 1), 2048, 1024),
    ],
    ids=["many_tokens", "one_token", "many_heads", "odd", "widest"],
)
def test_large_shapes(device, tokens, heads, head_dim, frequencies, pairing):
    sizes = {"tokens": tokens, "heads": heads, "head_dim": head_dim, "frequencies": frequencies}
    check_apply(Arena(device), **sizes, pairing=pairing)


@memchecked
@pytest.mark.parametrize("positions_kind", ["axes_list", "axes_tensor"])
def test_partial_rotary_reads_nothing_past_the_table_or_the_axes(device, positions_kind):
    for guard_bytes in (0, 1024):
        arena = Arena(device, guard_bytes)
        check_apply(arena, tokens=(4,), head_dim=256, frequencies=32, positions_kind=positions_kind)


def test_transposed_positions_and_a_column_slice_of_a_wider_cache(device):
    check_apply(Arena(device, positions="transposed", cos="padded"), tokens=(19,))


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_slices_of_a_packed_qkv_buffer(device, pairing):
    before = normal((33, 12, 128), "bfloat16")
    before[:, 10:] = random_bits((33, 2, 128), "bfloat16")
    cos, sin = tables(50, 64, "float32")
    positions = np.random.randint(0, 50, 33)
    qkv = to_torch(before, device)
    q, k, v = qkv.split([8, 2, 2], dim=1)
    cos_sin = to_torch(np.hstack([cos, sin]), device)
    rope.apply_(q, k, cos_sin, to_torch(positions, device), pairing=pairing)
    assert_rotated(qkv[:, :10], before[:, :10], cos, sin, positions, pairing=pairing)
    assert_same_bits(v, before[:, 10:])


@pytest.mark.parametrize("channels", [(16, 56, 56), (44, 42, 42), (16, 24, 24)], ids=str)
def test_full_width_video_tables_rotate_video_tokens_only(device, channels):
    grid, text = np.indices((2, 3, 5)).reshape(3, -1), 4
    angles = np.hstack(
        [
            np.outer(coordinate, 256.0 ** -(np.arange(0, count, 2) / count))
            for coordinate, count in zip(grid, channels, strict=True)
        ]
    )
    cos, sin = (
        to_torch(function(angles).repeat(2, axis=1).astype(np.float32), device)
        for function in (np.cos, np.sin)
    )
    before = normal((2, 30 + text, 3, sum(channels)), "float32")
    q = to_torch(before, device)
    rope.apply_(q[:, :30], None, (cos[:, ::2], sin[:, ::2]), None, pairing="adjacent")

    turned = before[:, :30].view(np.complex64) * np.exp(1j * angles)[:, None]
    assert_rounded_once(q[:, :30], turned.view(np.float64), magnitude=8)
    assert_same_bits(q[:, 30:], before[:, 30:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_stay_within_their_pair(device, dtype):
    before = normal((1, 2, 128), dtype)
    before[0, 0, 3], before[0, 1, 70] = np.nan, np.inf
    cos, sin = tables(1, 64, "float32")
    q = to_torch(before, device)
    rope.apply_(q, None, (to_torch(cos, device), to_torch(sin, device)), None)
    assert_rounded_once(q, reference.rope.apply(before, cos, sin, None), magnitude=8)


def test_fp16_overflows_to_inf_and_keeps_subnormals(device):
    before = np.repeat(np.array([[[60000.0], [3e-7]]], np.float16), 128, axis=2)
    table = np.full((1, 64), 0.75, np.float32)
    q = to_torch(before, device)
    rope.apply_(q, None, to_torch(np.hstack([table, table]), device), None)
    with np.errstate(over="ignore"):
        assert_same_bits(q, reference.rope.apply(before, table, table, None).astype(np.float16))


def test_an_axis_that_no_frequency_uses_may_hold_anything(device):
    before = normal((5, 2, 64), "float32")
    cos, sin = tables(5, 32, "float32")
    positions = np.array([range(5), [-1, 99, 5, 2**40, -(2**40)], range(4, -1, -1)])
    axes = [0, 2] * 16
    for axes_argument in (axes, torch.tensor(axes, device=device)):
        q = to_torch(before, device)
        cos_sin = to_torch(np.hstack([cos, sin]), device)
        rope.apply_(q, None, cos_sin, to_torch(positions, device), axes=axes_argument)
        assert_rotated(q, before, cos, sin, positions, axes=axes)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


BAD_ARGUMENTS = {
    "k_tokens": ({"k": ones(7, 1, 16)}, ValueError, ["k", 7]),
    "k_dtype": ({"k": ones(5, 1, 16, dtype=torch.float16)}, TypeError, ["k"]),
    "float64": ({"q": ones(5, 2, 16, dtype=torch.float64), "k": None}, TypeError, ["q", "float64"]),
    "odd_table": ({"cos_sin": ones(9, 15)}, ValueError, ["cos_sin", 15]),
    "wide_table": ({"cos_sin": ones(9, 18)}, ValueError, [16]),
    "unequal_tables": ({"cos_sin": (ones(9, 8), ones(9, 7))}, ValueError, ["sin", 7]),
    "three_tables": ({"cos_sin": (ones(9, 8),) * 3}, ValueError, ["cos_sin", 3]),
    "too_many_frequencies": (
        {"q": ones(5, 1, 2050), "k": None, "cos_sin": ones(9, 2050)},
        ValueError,
        [1025, 1024],
    ),
    "positions_tokens": ({"positions": indices(6)}, ValueError, ["positions", 6]),
    "positions_without_axes": ({"positions": indices(3, 5)}, ValueError, ["positions"]),
    "axes_without_their_dimension": ({"axes": [0] * 8}, ValueError, ["positions"]),
    "axes_without_positions": ({"axes": [0] * 8, "positions": None}, ValueError, ["positions"]),
    "five_axes": ({"axes": [0] * 8, "positions": indices(5, 5)}, ValueError, ["positions", 5]),
    "short_axes": ({"axes": [0] * 7, "positions": indices(3, 5)}, ValueError, ["axes", 7]),
    "long_axes": ({"axes": indices(9), "positions": indices(3, 5)}, ValueError, ["axes", 9]),
    "absent_axis": ({"axes": [0] * 7 + [3], "positions": indices(3, 5)}, ValueError, ["axes", 3]),
    "negative_axis": ({"axes": [-1] * 8, "positions": indices(3, 5)}, ValueError, ["axes", -1]),
    "float_axes": ({"axes": [0.5] * 8, "positions": indices(3, 5)}, TypeError, ["axes"]),
    "short_table": ({"cos_sin": ones(4, 16), "positions": None}, ValueError, [4, 5]),
    "pairing": ({"pairing": "neox"}, ValueError, ["pairing", "neox"]),
    "pairing_type": ({"pairing": 1}, TypeError, ["pairing"]),
}


@on_each_device
@pytest.mark.parametrize("case", BAD_ARGUMENTS)
def test_apply_refuses(device, case):
    def moved(value):
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

    changes, kind, mentions = BAD_ARGUMENTS[case]
    valid = {"q": ones(5, 2, 16), "k": ones(5, 1, 16), "cos_sin": ones(9, 16)}
    arguments = {**valid, "positions": indices(5), **changes}
    arguments = {name: moved(value) for name, value in arguments.items()}
    with raises(kind, "rope.apply_", *mentions):
        rope.apply_(**arguments)
    assert (arguments["q"] == 1).all()
