"""sparse24.pack and unpack."""

import numpy as np
import pytest
import torch
from helpers import (
    CPU_BACK_ENDS,
    READABLE,
    Arena,
    assert_same_bits,
    normal,
    on,
    on_each_device,
    raises,
    random_bits,
    to_numpy,
    to_torch,
)
from linear_helpers import FP8, assert_exact, integer_problem, name_of, with_dtypes

import skiptile
from skiptile import reference, sparse24

SHAPES = [(1, 4), (16, 32), (17, 36), (64, 128), (65, 132), (130, 1000), (0, 8), (5, 0)]


def portable(rows, columns, dtype="bfloat16"):
    """Values of any bit pattern, and meta with every legal nibble."""
    pattern = reference.sparse24.prune(normal((rows, columns), "float32"))
    return random_bits((rows, columns // 2), dtype), reference.sparse24.compress(pattern)[1]


def check_round_trips(device, dtype):
    for rows, columns in SHAPES:
        pair = portable(rows, columns, name_of(dtype))
        packed = sparse24.pack(tuple(to_torch(array, device) for array in pair))
        assert (packed.shape, packed.dtype, packed.scale) == ((rows, columns), dtype, None)
        assert packed.device.type == device
        for result, expected in zip(sparse24.unpack(packed), pair, strict=True):
            assert_same_bits(result, expected)


@with_dtypes(*CPU_BACK_ENDS)
def test_unpack_returns_every_bit(device, dtype):
    check_round_trips(device, dtype)


@pytest.mark.memcheck
@with_dtypes("cuda")
def test_unpack_returns_every_bit_on_a_gpu(device, dtype):
    check_round_trips(device, dtype)


def test_arrays_give_arrays():
    values, meta = portable(17, 36)
    packed = sparse24.pack((values, meta.view(np.uint32)))
    assert repr(packed) == "Packed(shape=(17, 36), dtype=bfloat16, device=cpu)"
    for result, expected in zip(sparse24.unpack(packed), (values, meta), strict=True):
        assert type(result) is np.ndarray
        assert_same_bits(result, expected)


@on_each_device
def test_a_dense_weight_packs_as_its_portable_form_does(device):
    weight = reference.sparse24.prune(normal((70, 100), "float16"))
    pair = [to_torch(array, device) for array in reference.sparse24.compress(weight)]
    assert_same_bits(sparse24.pack(to_torch(weight, device)).data, sparse24.pack(pair).data)


@on_each_device
def test_any_strides(device):
    values, meta = portable(19, 100)
    for layout in READABLE:
        arena = Arena(device, values=layout, meta=layout)
        pair = arena.input("values", values), arena.input("meta", meta)
        for result, expected in zip(sparse24.unpack(sparse24.pack(pair)), pair, strict=True):
            assert_same_bits(result, expected)
        arena.assert_only_outputs_changed()


@with_dtypes("cpu", "cuda", only=[torch.bfloat16, FP8])
def test_nibbles_past_the_end_of_a_row_are_ignored(device, dtype):
    problem = integer_problem(device, dtype, 3, 5, 36)
    clean = problem.pack()
    values, meta = sparse24.unpack(clean)
    meta[:, 1] &= 0xF
    packed = sparse24.pack((values, meta), scale=problem.scale)
    assert_same_bits(packed.data, clean.data)
    assert_exact(problem.run(packed), problem.exact())


@on_each_device
def test_a_packed_weight_is_no_larger_than_its_portable_form(device):
    pair = [to_torch(array, device) for array in portable(128, 256)]
    assert sparse24.pack(pair).data.nbytes == sum(tensor.nbytes for tensor in pair)


@on_each_device
def test_the_first_bad_nibble_is_named_at_the_call(device):
    values, good = (to_torch(array, device) for array in portable(130, 264))
    for nibble in sorted(set(range(16)) - {4, 8, 9, 12, 13, 14}):
        meta = good.clone()
        meta[70, 5] = 0x444 | nibble << 12
        meta[71:, 0] = 0
        with raises(
            ValueError, "sparse24.pack", "meta", f"nibble {nibble}", "row 70", "column 172"
        ):
            sparse24.pack((values, meta))
    assert_same_bits(sparse24.unpack(sparse24.pack((values, good)))[1], good)
    skiptile.check()


@on_each_device
def test_a_group_with_three_non_zeros_is_named(device):
    weight = torch.zeros(9, 40, dtype=torch.float16, device=device)
    weight[7, 33:36] = 1
    with raises(ValueError, "sparse24.pack", "row 7", 32):
        sparse24.pack(weight)


@on_each_device
def test_bad_weights(device):
    values, meta = (to_torch(array, device) for array in portable(6, 40))
    dense = sparse24.decompress(values, meta)
    for weight, kind, *mentions in [
        ("text", TypeError, "weight", "str"),
        ((values, meta, meta), TypeError, "weight", "pair"),
        ((values, None), TypeError, "meta"),
        (dense[None], ValueError, "weight", "2 dimensions"),
        (dense[:, :38], ValueError, "multiple of 4"),
        ((values[:, :19], meta), ValueError, "multiple of 4"),
        ((values[None], meta[None]), ValueError, "values"),
        ((values, meta[:5]), ValueError, "meta"),
        ((values, meta.long()), TypeError, "meta", "int64"),
        (torch.zeros(6, 40, dtype=torch.int8, device=device), TypeError, "int8"),
        ((torch.zeros(6, 20, dtype=torch.float64, device=device), meta), TypeError, "float64"),
        (dense.clone().requires_grad_(), ValueError, "weight", "gradient"),
    ]:
        with raises(kind, "sparse24.pack", *mentions):
            sparse24.pack(weight)


@on_each_device
def test_bad_scales(device):
    weight, scale = torch.zeros(6, 40, device=device), torch.ones(6, device=device)
    with raises(ValueError, "sparse24.pack", "scale", "fp8", "float16"):
        sparse24.pack(weight.half(), scale=scale)
    for bad, kind, mention in [
        (2.0, TypeError, "float"),
        (scale.half(), TypeError, "float16"),
        (scale[:5], ValueError, 5),
        (scale[:, None], ValueError, "dimensions"),
        (scale.to("meta"), ValueError, "meta"),
    ]:
        with raises(kind, "sparse24.pack", "scale", mention):
            sparse24.pack(weight.to(FP8), scale=bad)


def test_unpack_takes_only_a_packed_weight():
    packed = sparse24.pack(portable(20, 40))
    with raises(TypeError, "sparse24.unpack", "packed", "Packed"):
        sparse24.unpack(packed.data)
    with raises(ValueError, "sparse24.unpack", "packed"):
        sparse24.unpack(sparse24.Packed(packed.data, (20, 400)))


@on("cuda")
def test_a_gpu_refuses_fp32(device):
    with raises(TypeError, "sparse24.pack", "float32"):
        sparse24.pack(torch.zeros(6, 40, device=device))


@on("cuda")
def test_data_that_changed_device_is_refused(device):
    pair = [to_torch(array) for array in portable(64, 64)]
    on_cpu, on_gpu = sparse24.pack(pair), sparse24.pack([tensor.to(device) for tensor in pair])
    for data in (on_cpu.data.to(device), to_numpy(on_gpu.data)):
        with raises(ValueError, "sparse24.unpack", "packed"):
            sparse24.unpack(sparse24.Packed(data, (64, 64)))


@on("cuda")
def test_a_graph_cannot_capture_pack_but_can_unpack(device):
    pair = [to_torch(array, device) for array in portable(6, 40)]
    packed, graph = sparse24.pack(pair), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with raises(ValueError, "sparse24.pack", "graph"):
            sparse24.pack(pair)
        values, _ = sparse24.unpack(packed)
    graph.replay()
    assert_same_bits(values, pair[0])
