"""e4m3 pages: rope.norm_apply_ writes them, and attention.paged and adaptive.decode read them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from attention_helpers import dtypes_on, inputs_in, memchecked_on_every_kernel, on_every_kernel
from attention_problems import PAGED_FORMS, Problem, on_device, out_shape, random_problem
from helpers import (
    GPU_BACK_ENDS,
    WRITABLE,
    Arena,
    assert_same_bits,
    assert_same_values,
    memchecked,
    normal,
    on,
    raises,
    to_numpy,
    to_torch,
)

from skiptile import adaptive, attention, rope

E4M3 = ml_dtypes.float8_e4m3fn


def check(problem, arena):
    """Scales have few bits, so that their products with the pages fit any dtype."""
    plain = problem.arrays()
    narrow = dict(plain)
    for name in "kv":
        scale = np.float32(np.random.randint(8, 16, np.random.choice([1, problem.kv_heads])) / 256)
        pages = (plain[f"{name}_pages"].astype(np.float32) / scale.reshape(-1, 1)).astype(E4M3)
        widened = pages.astype(np.float32) * scale.reshape(-1, 1)
        plain[f"{name}_pages"] = widened.astype(plain["q"].dtype)
        narrow |= {f"{name}_pages": pages, f"{name}_scale": scale}
    tensors, _ = inputs_in(arena, **narrow)
    out = arena.output("out", out_shape(plain), problem.dtype)
    _, lse = problem.call(tensors, return_lse=True, out=out)
    problem.assert_solved(plain, out, lse, problem.exact(plain))
    arena.assert_only_outputs_changed()


@on_every_kernel
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", PAGED_FORMS)
def test_any_combination_of_options_shapes_and_strides(device, form, seed, request):
    np.random.seed([seed, *request.node.name.encode()])
    for _ in range(4 if device == "cpu" else 20):
        names = ["k_pages", "v_pages"] if np.random.random() < 0.3 else []
        arena = Arena(device, **{name: str(np.random.choice(WRITABLE)) for name in names})
        check(random_problem(form, dtypes_on(device)), arena)


@memchecked_on_every_kernel
@pytest.mark.parametrize("head_dim", [64, 128, 192])
@pytest.mark.parametrize("queries", [1, 150])
def test_stays_inside_its_buffers(device, queries, head_dim):
    problem = Problem("paged", queries, (1100, 0, 193), kv_heads=2, head_dim=head_dim)
    check(replace(problem, window=(900, 0)), Arena(device, guard_bytes=0))


@on(*GPU_BACK_ENDS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("batch", "queries"), [(90, 1), (3, 1500)])
def test_many_jobs_for_each_block(device, batch, queries, head_dim):
    q = torch.randn(batch, queries, 16, head_dim, device=device).bfloat16()
    pages = torch.randn(2, batch * 100, 16, 4, head_dim, device=device).to(torch.float8_e4m3fn)
    table = torch.randperm(batch * 100, device=device).view(batch, 100)
    lengths = torch.randint(queries, 1601, (batch,), device=device)
    out = attention.paged(q, *pages, table, lengths)
    exact = attention.paged(q, *pages.bfloat16(), table, lengths).float()
    assert ((out - exact).norm(dim=-1) <= 0.01 * exact.norm(dim=-1)).all()


@on_every_kernel
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_code_has_its_value(device, dtype):
    v_pages = np.arange(256, dtype=np.uint8).view(E4M3).reshape(1, 1, 1, 256).repeat(8, axis=1)
    arrays = {"q": normal((1, 1, 1, 256), dtype), "k_pages": np.zeros_like(v_pages)}
    arrays |= {"v_pages": v_pages, "page_table": np.int32([[0]]), "lengths": np.int32([1])}
    out = attention.paged(**on_device(arrays, device), v_scale=-2.0)
    assert_same_values(out, v_pages[:, :1].astype(np.float32) * -2)


@on("cpu", *(pytest.param(name, marks=pytest.mark.memcheck) for name in GPU_BACK_ENDS))
@pytest.mark.parametrize("keys", [256, 1024])
def test_decode_picks_and_attends_as_on_the_widened_pages(device, keys):
    q = to_torch(normal((2, 2, 4, 128), "bfloat16"), device) * 2
    narrow = to_torch((16 * normal((2, 16, 128, 2, 128), "float32")).astype(E4M3), device)
    scales = torch.tensor([[2**-4, 2**-5], [0.5, 0.25]], device=device)
    table = to_torch(np.random.permutation(16).reshape(2, 8), device)
    lengths = torch.tensor([1024, 777], device=device)

    def decode(pages, **options):
        cache = adaptive.PagedCache(*pages, adaptive.new_sketch(pages[0]))
        adaptive.update_sketch_(cache, table, lengths * 0, lengths)
        return adaptive.decode(q, cache, table, lengths, keys=keys, **options).float()

    out = decode(narrow, k_scale=scales[0], v_scale=scales[1])
    exact = decode((narrow.float() * scales[:, None, None, :, None]).bfloat16())
    assert (out - exact).norm() < 0.01 * exact.norm()


@memchecked
@pytest.mark.parametrize("arrangement", ["contiguous", "stepped"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_norm_apply_writes_the_nearest_code_and_saturates(device, dtype, arrangement):
    arena = Arena(device, k_pages=arrangement)
    q, k = (to_torch(x, device) for x in normal((2, 9, 5, 64), dtype))
    v = normal((9, 5, 64), "float32") * 2.0 ** np.random.randint(-12, 12, (9, 5, 64))
    v[0, 0, :3] = np.nan, np.inf, -0.0
    v = to_torch(v.astype(to_numpy(q).dtype), device)
    expected = np.full((2, 3, 4, 5, 64), 1.5, E4M3)
    pages = [arena.in_place(f"{name}_pages", x) for name, x in zip("kv", expected, strict=True)]
    slots = np.array([*np.random.permutation(12)[:8], -1])
    scales = np.float32([0.01, 0.3, 1, 0.07, 0.002]), np.float32(0.7)
    weight, cos_sin = (to_torch(normal(shape, dtype), device) for shape in (64, (9, 64)))
    options = {"v": v, "cache": pages, "slots": to_torch(slots, device), "v_scale": 0.7}
    rope.norm_apply_(
        q, k, weight, weight, cos_sin, None, k_scale=to_torch(scales[0], device), **options
    )
    for written, wanted, source, scale in zip(pages, expected, (k, v), scales, strict=True):
        scaled = to_numpy(source).astype(np.float32) / scale.reshape(-1, 1)
        wanted.reshape(12, 5, 64)[slots[:8]] = scaled.clip(-448, 448)[:8].astype(E4M3)
        assert_same_values(written, wanted)
    arena.assert_only_outputs_changed()


def small_call(**changes):
    arrays = on_device(Problem("paged", 1, (20,), kv_heads=2).arrays(), "cpu")
    arrays |= {name: arrays[name].to(torch.float8_e4m3fn) for name in ("k_pages", "v_pages")}
    return {**arrays, **{name: x(arrays) if callable(x) else x for name, x in changes.items()}}


def test_a_scale_is_one_unless_given():
    arguments = small_call()
    assert_same_bits(
        attention.paged(**arguments), attention.paged(**arguments, k_scale=1, v_scale=1)
    )


def widened(name):
    return lambda arrays: arrays[name].half()


@pytest.mark.parametrize(
    ("changes", "kind", "mentions"),
    [
        ({"v_pages": widened("v_pages")}, TypeError, ["v_pages", "k_pages"]),
        ({"k_pages": widened("k_pages")}, TypeError, ["v_pages", "q"]),
        ({"k_scale": torch.ones(3)}, ValueError, ["k_scale", 3, 2]),
        ({"v_scale": torch.ones(2, 1)}, ValueError, ["v_scale"]),
        ({"v_scale": torch.ones(2).half()}, TypeError, ["v_scale", "float32"]),
        ({"v_scale": "1"}, TypeError, ["v_scale"]),
        ({"precision": "int8"}, ValueError, ["precision", "float8_e4m3fn"]),
        (
            {"k_pages": widened("k_pages"), "v_pages": widened("v_pages"), "k_scale": 2.0},
            ValueError,
            ["k_scale", "float16"],
        ),
    ],
)
def test_bad_arguments(changes, kind, mentions):
    with raises(kind, "attention.paged", *mentions):
        attention.paged(**small_call(**changes))
