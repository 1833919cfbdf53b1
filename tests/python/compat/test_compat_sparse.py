"""The drop-ins for CUTLASS's 2:4 helpers."""

import numpy as np
import pytest
import torch
from example_calls import integers
from helpers import (
    Arena,
    assert_same_bits,
    assert_same_values,
    numpy_dtype,
    on_each_device,
    raises,
    to_numpy,
    to_torch,
)

from skiptile import reference
from skiptile.compat import Compressor, SparseEmulation, SparseUtils

KEPT_COLUMNS = {0x4: [0, 1], 0x8: [0, 2], 0xC: [0, 3], 0x9: [1, 2], 0xD: [1, 3], 0xE: [2, 3]}

# The originals fail from row 128 on, where 32 does not divide K, and for L above 1.
each_size = pytest.mark.parametrize(("M", "K", "L"), [(130, 64, 1), (5, 44, 1), (131, 36, 3)])


def batch_of(count):
    return () if count == 1 else (count,)


def masked_by(nibbles, dense):
    kept = np.zeros((16, 4), bool)
    for nibble, columns in KEPT_COLUMNS.items():
        kept[nibble, columns] = True
    return np.where(kept[to_numpy(nibbles)].reshape(dense.shape), dense, np.zeros_like(dense))


@each_size
@pytest.mark.parametrize("meta_dtype", ["int32", "uint32"])
def test_compressor(device, M, K, L, meta_dtype):
    a = reference.sparse24.prune(integers((*batch_of(L), M, K), np.float16, -1, 2))
    expected_values, expected_meta = reference.sparse24.compress(a)
    arena = Arena(device)
    values = arena.output("values", expected_values.shape, "float16")
    meta = arena.output("meta", expected_meta.shape, meta_dtype)
    assert Compressor(M, K, L).compress(arena.input("a", a), values, meta, device == "cpu") is None
    assert_same_bits(values, expected_values)
    assert_same_bits(meta, expected_meta.view(meta_dtype))
    arena.assert_only_outputs_changed()


def test_compressor_maps_nibbles_to_columns():
    assert Compressor(1, 4, 1).pos_map == KEPT_COLUMNS


@on_each_device
def test_compressor_refuses(device):
    a, values = torch.zeros(130, 8, device=device), torch.zeros(130, 4, device=device)
    meta, on_cpu = torch.zeros(130, 1, dtype=torch.int32, device=device), device == "cpu"
    with raises(ValueError, "Compressor.compress", "a"):
        Compressor(130, 8, 1).compress(a, values, meta, not on_cpu)
    with raises(ValueError, "Compressor.compress", "a", 129):
        Compressor(129, 8, 1).compress(a, values, meta, on_cpu)
    with raises(ValueError, "Compressor", "K", 6):
        Compressor(130, 6, 1)
    a[129, 5:] = 1
    with raises(ValueError, "sparse24.compress", "row 129", "column 4"):
        Compressor(130, 8, 1).compress(a, values, meta, on_cpu)


@each_size
@pytest.mark.parametrize(
    ("dtype", "d_dtype"), [("float16", "float32"), ("float16", "float16"), ("int8", "int32")]
)
def test_emulation_adds_to_d(device, M, K, L, dtype, d_dtype):
    a = reference.sparse24.prune(integers((*batch_of(L), M, K), dtype, -5, 5))
    b, before = integers((*batch_of(L), 7, K), dtype, -5, 5), integers((*a.shape[:-1], 7), d_dtype)
    values, meta = (to_torch(array, device) for array in reference.sparse24.compress(a))
    d = to_torch(before, device)
    assert SparseEmulation(M, 7, K, L)(values, to_torch(b, device), d, meta) is None
    assert_same_values(d, before + a.astype(float) @ b.astype(float).swapaxes(-1, -2))


def test_emulation_refuses_tensors_of_other_sizes():
    values, b, d = torch.zeros(3, 4), torch.zeros(2, 8), torch.zeros(3, 2)
    meta = torch.full((3, 1), 0x44, dtype=torch.int32)
    with raises(ValueError, "SparseEmulation", "a", 5):
        SparseEmulation(5, 2, 8, 1)(values, b, d, meta)
    with raises(ValueError, "SparseEmulation", "b", 5):
        SparseEmulation(3, 5, 8, 1)(values, b, d, meta)


@each_size
def test_utils_mask_in_place_by_their_meta_data(device, M, K, L):
    utils = SparseUtils(M, K, L, torch.float16)
    assert utils.meta_data.shape == (*batch_of(L), M, K // 4)
    assert set(utils.meta_data.unique().tolist()) == set(KEPT_COLUMNS)
    dense = integers((*batch_of(L), M, K), np.float16, -9, 0)
    specific = to_torch(np.random.choice(list(KEPT_COLUMNS), utils.meta_data.shape).astype("uint8"))
    for given, used in ((None, utils.meta_data), (specific, specific)):
        utils.use_specific_meta_data(given)
        a = to_torch(dense, device)
        assert utils.generate_sparse_4_2_tensor_with_tensor(a, device == "cpu") is a
        assert_same_bits(a, masked_by(used, dense))


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.bfloat16, "bfloat16"),
        (torch.float8_e4m3fn, "float8_e4m3fn"),
        (type("Float16", (), {}), "float16"),  # stands in for cutlass.Float16
        (type("Float32", (), {}), "float32"),
        ("Int8", "int8"),
    ],
)
def test_utils_generate_small_integers(device, dtype, expected):
    utils = SparseUtils(130, 36, 1, dtype)
    a = utils.generate_4_2_sparse_tensor(device == "cpu")
    assert a.device.type == device
    array = to_numpy(a)
    assert array.dtype == numpy_dtype(expected)
    assert set(array.astype(int).ravel()) == set(range(-5, 5))
    assert_same_bits(array, masked_by(utils.meta_data, array))


def test_utils_refuse():
    with raises(ValueError, "SparseUtils", "dtype"):
        SparseUtils(2, 8, 1, torch.float64)
    utils = SparseUtils(2, 8, 1, torch.float32)
    with raises(ValueError, "SparseUtils", "meta_data", 5):
        utils.use_specific_meta_data(torch.tensor([[4, 8], [5, 4]], dtype=torch.uint8))
    with raises(ValueError, "SparseUtils", "meta_data", 3):
        utils.use_specific_meta_data(torch.full((2, 3), 4, dtype=torch.uint8))
    with raises(ValueError, "SparseUtils", "a"):
        utils.generate_sparse_4_2_tensor_with_tensor(torch.ones(2, 8), run_on_cpu=False)
