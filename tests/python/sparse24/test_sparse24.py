"""sparse24.prune, compress, decompress, mask_ and add_product_."""

import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
from helpers import (
    FLOATS,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_rounded_once,
    assert_same_bits,
    assert_same_values,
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

from skiptile import reference, sparse24

# Random bits include signalling NaNs, which NumPy warns of when it widens them.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")

WEIGHT_DTYPES = [*FLOATS, "int8", "float8_e4m3fn"]
each_dtype = pytest.mark.parametrize("dtype", WEIGHT_DTYPES)

# Every legal set of non-zero columns, and its nibble.
NIBBLES = {
    **{(0, 1): 0x4, (0, 2): 0x8, (0, 3): 0xC, (1, 2): 0x9, (1, 3): 0xD, (2, 3): 0xE},
    **{(0,): 0xC, (1,): 0xD, (2,): 0xE, (3,): 0xE, (): 0xE},
}
PATTERNS = np.array([[column in kept for column in range(4)] for kept in NIBBLES])


def awkward_values(shape, dtype):
    """Random bits, mixed with enough repeats and special values that groups have ties."""
    specials = [0, 1, -1, 127, -128] if dtype == "int8" else [0, -0.0, 1, -1, nan, -nan, inf, -inf]
    repeats = np.random.choice(specials, shape).astype(numpy_dtype(dtype))
    return np.where(np.random.rand(*shape) < 0.5, repeats, random_bits(shape, dtype))


def sparsified(dense):
    """`dense` with a random legal pattern in each group, and zeros of both signs."""
    kept = PATTERNS[np.random.randint(0, len(PATTERNS), dense.size // 4)].reshape(dense.shape)
    return np.where(kept, dense, np.random.choice([0.0, -0.0], dense.shape).astype(dense.dtype))


def random_meta(shape):
    return reference.sparse24.compress(sparsified(np.ones(shape, np.float32)))[1]


def halved(shape):
    return (*shape[:-1], shape[-1] // 2)


def check_prune(arena, shape, dtype, scores_dtype=None):
    weight = arena.input("dense", awkward_values(shape, dtype))
    scores = arena.input("other", awkward_values(shape, scores_dtype)) if scores_dtype else None
    out = arena.output("out", shape, dtype)
    sparse24.prune(weight, scores, out=out)
    stored_scores = None if scores is None else to_numpy(scores)
    assert_same_bits(out, reference.sparse24.prune(to_numpy(weight), stored_scores))
    arena.assert_only_outputs_changed()


def check_compress(arena, shape, dtype):
    weight = arena.input("dense", sparsified(awkward_values(shape, dtype)))
    expected_values, expected_meta = reference.sparse24.compress(to_numpy(weight))
    values = arena.output("out", expected_values.shape, dtype)
    meta = arena.output("meta", expected_meta.shape, "int32")
    sparse24.compress(weight, out=(values, meta))
    assert_same_bits(values, expected_values)
    assert_same_bits(meta, expected_meta)
    arena.assert_only_outputs_changed()


def check_decompress(arena, shape, dtype):
    values = arena.input("dense", awkward_values(halved(shape), dtype))
    meta = arena.input("other", random_meta(shape))
    out = arena.output("out", shape, dtype)
    sparse24.decompress(values, meta, out=out)
    assert_same_bits(out, reference.sparse24.decompress(to_numpy(values), to_numpy(meta)))
    arena.assert_only_outputs_changed()


def check_mask(arena, shape, dtype):
    before = awkward_values(shape, dtype)
    weight, meta = arena.in_place("out", before), arena.input("other", random_meta(shape))
    assert sparse24.mask_(weight, meta) is weight
    assert_same_bits(weight, reference.sparse24.mask(before, to_numpy(meta)))
    arena.assert_only_outputs_changed()


def check_product(arena, shape, dtype, b_rows=5, d_dtype="float32"):
    draw = random_bits if dtype == "int8" else normal
    values = arena.input("dense", draw(halved(shape), dtype))
    meta = arena.input("other", random_meta(shape))
    b = arena.input("b", draw((*shape[:-2], b_rows, shape[-1]), dtype))
    before = (10 * np.random.standard_normal((*shape[:-1], b_rows))).astype(numpy_dtype(d_dtype))
    d = arena.in_place("out", before)
    assert sparse24.add_product_(d, values, meta, b) is d

    values, meta, b = to_numpy(values).astype(float), to_numpy(meta), to_numpy(b).astype(float)
    exact = before.astype(float) + reference.sparse24.product(values, meta, b)
    if d_dtype == "int32":
        assert_same_values(d, exact)
    else:
        terms = reference.sparse24.product(np.abs(values), meta, np.abs(b))
        assert_rounded_once(d, exact, magnitude=np.abs(before.astype(float)) + terms)
    arena.assert_only_outputs_changed()


each_check = pytest.mark.parametrize(
    "check",
    [check_prune, check_compress, check_decompress, check_mask, check_product],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
SHAPES = st.builds(
    lambda batch, rows, columns: (*batch, rows, columns),
    st.lists(st.integers(1, 3), max_size=1),
    st.integers(1, 40),
    st.sampled_from([128, 32, 64, 512]) | st.integers(0, 70).map(lambda groups: 4 * groups),
)
ARRANGEMENTS = arrangements(dense=READABLE, other=READABLE, out=WRITABLE, meta=WRITABLE, b=READABLE)


@pytest.mark.parametrize(
    "check", [check_compress, check_decompress, check_mask], ids=["compress", "decompress", "mask"]
)
@given(shape=SHAPES, dtype=st.sampled_from(WEIGHT_DTYPES), arranged=ARRANGEMENTS)
def test_any_shape_stride_and_dtype(device, check, shape, dtype, arranged):
    check(Arena(device, **arranged), shape, dtype)


@given(shape=SHAPES, dtype=st.sampled_from(WEIGHT_DTYPES), arranged=ARRANGEMENTS, data=st.data())
def test_any_pruning(device, shape, dtype, arranged, data):
    scores_dtype = data.draw(st.sampled_from([None, dtype, *FLOATS]))
    check_prune(Arena(device, **arranged), shape, dtype, scores_dtype)


@given(
    shape=SHAPES,
    dtypes=st.sampled_from([*itertools.product(WEIGHT_DTYPES, FLOATS), ("int8", "int32")]).filter(
        lambda dtypes: dtypes != ("int8", "float16")  # the sums overflow
    ),
    b_rows=st.integers(0, 70),
    arranged=ARRANGEMENTS,
)
def test_any_product(device, shape, dtypes, b_rows, arranged):
    check_product(Arena(device, **arranged), shape, dtypes[0], b_rows, dtypes[1])


@memchecked
@each_dtype
@pytest.mark.parametrize("arrangement", ["contiguous", "misaligned", "stepped"])
def test_each_kernel_variant(device, dtype, arrangement):
    def arena():
        return tight_arena(device, arrangement, "dense", "other", "out", "meta", "b")

    for shape in ((2, 3, 128), (3, 44)):
        for check in (check_prune, check_compress, check_decompress, check_mask):
            check(arena(), shape, dtype)
        for scores_dtype in dict.fromkeys([dtype, *FLOATS]):
            check_prune(arena(), shape, dtype, scores_dtype)
        for d_dtype in ("float32", "bfloat16", "int32" if dtype == "int8" else "float16"):
            check_product(arena(), shape, dtype, d_dtype=d_dtype)


@each_check
@pytest.mark.parametrize("shape", [(129, 32), (3, 131, 36), (260, 1024), (2, 40_004)], ids=str)
def test_rows_past_128_ragged_columns_and_batches(device, check, shape):
    check(Arena(device), shape, "bfloat16")


@memchecked
@pytest.mark.parametrize(("dtype", "d_dtype"), [("float16", "float32"), ("int8", "int32")])
def test_a_product_of_several_tiles_each_way(device, dtype, d_dtype):
    check_product(Arena(device, guard_bytes=0), (2, 133, 300), dtype, 261, d_dtype)


@each_dtype
@pytest.mark.parametrize("groups", [1, 32])
def test_every_legal_pattern(device, dtype, groups):
    weight = np.tile(PATTERNS * [1, 2, 3, 4], groups).astype(numpy_dtype(dtype))
    values, meta = sparse24.compress(to_torch(weight, device))
    for row, nibble in enumerate(NIBBLES.values()):
        word = 0xEEEEEEE0 + nibble if groups == 1 else 0x11111111 * nibble
        assert set(to_numpy(meta)[row].view(np.uint32)) == {word}
        assert_same_bits(values[row], np.tile(weight[row, [nibble % 4, nibble // 4]], groups))
    assert_same_bits(sparse24.decompress(values, meta), weight)


def test_group_zero_is_the_lowest_nibble(device):
    weight = torch.tensor([[1.0, 2, 0, 0, 0, 3, 4, 0, 5, 0, 6, 0]], device=device)
    values, meta = sparse24.compress(weight)
    assert values.tolist() == [[1, 2, 3, 4, 5, 6]]
    assert_same_bits(meta, np.array([[0xEEEEE894]], np.uint32).view(np.int32))


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e4m3fn"])
def test_negative_zero_is_a_zero_and_nan_is_not(device, dtype):
    weight = np.array([[-0.0, -0.0, 1, 2], [nan, 1, -0.0, 0]], numpy_dtype(dtype))
    values, meta = sparse24.compress(to_torch(weight, device))
    assert_same_bits(values, np.stack([weight[0, 2:], weight[1, :2]]))
    assert (meta & 0xF).flatten().tolist() == [0xE, 0x4]


@pytest.mark.parametrize(
    ("weight", "scores", "expected"),
    [
        ([1, -4, 3, -2], None, [0, -4, 3, 0]),
        ([-2, 2, -2, 2], None, [-2, 2, 0, 0]),
        ([inf, 1, -inf, nan], None, [inf, 0, 0, nan]),
        ([nan, -inf, 1, 2], [0, 1, 2, 3], [0, 0, 1, 2]),
        ([1, 2, 3, 4], [-9, -1, -2, -8], [0, 2, 3, 0]),
        ([1, 2, 3, 4], [-0.0, -0.0, 0, 0], [1, 2, 0, 0]),
        ([1, 2, 3, 4], [inf, -nan, nan, nan], [0, 2, 3, 0]),
    ],
    ids=["magnitude", "tie", "nan", "no_product", "signed_scores", "signed_zeros", "nan_scores"],
)
def test_known_pruning(device, weight, scores, expected):
    def row(group):
        return to_torch(np.array([group * 16], np.float32), device)

    assert_same_bits(sparse24.prune(row(weight), scores and row(scores)), row(expected))


@each_dtype
@pytest.mark.parametrize("columns", [256, 252])
@pytest.mark.parametrize("group", [[1, 1, 1, 0], [0, 1, 1, 1], [1, 1, 1, 1]], ids=str)
def test_compress_names_the_first_crowded_group(device, dtype, columns, group):
    weight = np.zeros((600, columns), numpy_dtype(dtype))
    for row, column in ((137, 72), (137, 76), (137, 200), (138, 0), (599, 4)):
        weight[row, column : column + 4] = group
    with raises(ValueError, "sparse24.compress", "row 137", "column 72"):
        sparse24.compress(to_torch(weight, device))


@memchecked
def test_compress_recovers_from_a_crowded_group(device):
    weight = torch.zeros(2, 5, 36, device=device)
    weight[1, 3, 32:35] = torch.tensor([nan, inf, 1e-45])
    with raises(ValueError, "sparse24.compress", "row 3", "column 32"):
        sparse24.compress(weight)
    weight[1, 3, 32] = 0
    assert_same_bits(sparse24.decompress(*sparse24.compress(weight)), weight)


@pytest.mark.parametrize("meta_dtype", ["int32", "uint32"])
def test_nibbles_past_the_last_column_are_ignored(device, meta_dtype):
    meta = to_torch(np.array([[0xFF000049]], np.uint32).view(meta_dtype), device)
    values = torch.tensor([[1.0, 2, 3, 4]], device=device)
    assert sparse24.decompress(values, meta).tolist() == [[0, 1, 2, 0, 3, 4, 0, 0]]
    ones = torch.ones(1, 8, device=device)
    assert sparse24.add_product_(torch.zeros(1, 1, device=device), values, meta, ones).item() == 10
    assert sparse24.mask_(ones, meta).tolist() == [[0, 1, 1, 0, 1, 1, 0, 0]]


def test_the_product_never_reads_the_columns_that_it_skips(device):
    values, meta = sparse24.compress(torch.tensor([[1.0, 0, 2, 0] * 16], device=device))
    b = torch.tensor([[1.0, nan, 1, inf] * 16], device=device)
    assert sparse24.add_product_(torch.zeros(1, 1, device=device), values, meta, b).item() == 48


def test_int8_sums_are_exact_past_24_bits(device):
    weight = torch.tensor([[127, 0, 127, 0] * 1025], dtype=torch.int8, device=device)
    d = torch.ones(1, 1, dtype=torch.int32, device=device)
    sparse24.add_product_(d, *sparse24.compress(weight), weight)
    assert d.item() == 1 + 2050 * 127**2


@on_each_device
def test_shapes_and_dtypes_that_do_not_fit_are_refused(device):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    values, meta = sparse24.compress(zeros(3, 8))
    with raises(ValueError, "sparse24.prune", "weight", 6):
        sparse24.prune(zeros(3, 6))
    with raises(ValueError, "sparse24.compress", "weight", 6):
        sparse24.compress(zeros(3, 6))
    with raises(ValueError, "sparse24.decompress", "values", 3):
        sparse24.decompress(zeros(3, 3), meta)
    with raises(ValueError, "sparse24.mask_", "weight", 6):
        sparse24.mask_(zeros(3, 6), meta)
    with raises(TypeError, "sparse24.compress", "weight", "float64"):
        sparse24.compress(zeros(3, 8, dtype=torch.float64))
    with raises(TypeError, "sparse24.compress", "out"):
        sparse24.compress(zeros(3, 8), out=values)
    with raises(TypeError, "sparse24.prune", "scores", "int8"):
        sparse24.prune(zeros(3, 8), zeros(3, 8, dtype=torch.int8))
    with raises(TypeError, "sparse24.decompress", "meta", "int64"):
        sparse24.decompress(values, meta.long())
    with raises(TypeError, "sparse24.add_product_", "b", "float16"):
        sparse24.add_product_(zeros(3, 2), values, meta, zeros(2, 8, dtype=torch.float16))
    with raises(TypeError, "sparse24.add_product_", "d", "int32"):
        sparse24.add_product_(zeros(3, 2, dtype=torch.int32), values, meta, zeros(2, 8))
