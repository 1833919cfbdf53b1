"""attention.merge."""

import numpy as np
import pytest
import torch
from attention_helpers import assert_lse, on_one_cpu_and_both_gpu_kernels
from attention_problems import Problem, on_device
from helpers import (
    FLOATS,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_rounded_once,
    assert_same_bits,
    memchecked,
    normal,
    on,
    on_each_device,
    raises,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import attention, reference


def random_parts(count, shape, dtype, spread=3):
    """A quarter of the rows of each part saw no key."""
    outs = normal((count, *shape), dtype)
    lses = spread * normal((count, *shape[:-1]), "float32")
    empty = np.random.random(lses.shape) < 0.25
    outs[empty], lses[empty] = 0, -np.inf
    return list(outs), list(lses.swapaxes(-1, -2))


def assert_merged(out, lse, outs, lses):
    outs, lses = ([to_numpy(x).astype(np.float64) for x in parts] for parts in (outs, lses))
    exact = reference.attention.merge(outs, lses)
    magnitude = reference.attention.merge([np.abs(x) for x in outs], lses).out
    largest = np.abs(lses).max(initial=0, where=np.isfinite(lses))
    assert_rounded_once(out, exact.out, (4 + largest) * magnitude)
    assert_lse(lse, exact.lse, largest)


def check(arena, outs, lses):
    out = arena.output("out", outs[0].shape, outs[0].dtype.name)
    # The first part has a layout of its own, and the others share one.
    outs, lses = (
        [arena.input(f"{'other' if index else 'first'}_{name}", x) for index, x in enumerate(parts)]
        for name, parts in (("out", outs), ("lse", lses))
    )
    returned, lse = attention.merge(outs, lses, out=out)
    assert returned is out
    assert_merged(out, lse, outs, lses)
    arena.assert_only_outputs_changed()


@on_each_device
def test_known_result(device):
    outs = [torch.full((2, 1, 8), value, dtype=torch.float16, device=device) for value in (8, 16)]
    lses = [torch.tensor([[weight, 0.0]], device=device).log() for weight in (3, 1)]
    out, lse = attention.merge(outs, lses)
    assert out[:, 0].tolist() == [[10] * 8, [0] * 8]
    assert lse[0].tolist() == pytest.approx([np.log(4), -np.inf], abs=1e-6)


@given(
    count=st.sampled_from([1, 2, 2, 3, 5]),
    batch=st.sampled_from([(), (1,), (3,)]),
    rows=st.tuples(st.integers(0, 40), st.integers(1, 5)),
    channels=st.integers(1, 32).map(lambda eighths: 8 * eighths),
    dtype=st.sampled_from(FLOATS),
    arranged=arrangements(
        first_out=READABLE, other_out=READABLE, first_lse=READABLE, other_lse=READABLE, out=WRITABLE
    ),
)
def test_any_shape_stride_and_dtype(device, count, batch, rows, channels, dtype, arranged):
    check(Arena(device, **arranged), *random_parts(count, (*batch, *rows, channels), dtype))


@memchecked
@pytest.mark.parametrize("count", [1, 2, 8, 9, 17, 70])
def test_any_number_of_parts(device, count):
    for arrangement in ("contiguous", "misaligned"):
        arena = tight_arena(device, arrangement, "first_out", "other_out", "out")
        check(arena, *random_parts(count, (2, 7, 3, 72), "bfloat16"))


@on_each_device
def test_lses_far_from_zero_and_from_one_another(device):
    check(Arena(device), *random_parts(3, (50, 2, 64), "float16", spread=300))


@on_each_device
def test_one_part_is_copied(device):
    outs, lses = random_parts(1, (2, 9, 3, 64), "bfloat16")
    out, lse = attention.merge((to_torch(outs[0], device),), (to_torch(lses[0], device),))
    assert_same_bits(out, outs[0])
    assert_lse(lse, lses[0], 0)


def test_arrays_give_arrays():
    outs, lses = random_parts(2, (9, 3, 16), "float32")
    out, lse = attention.merge(outs, lses)
    assert type(out) is type(lse) is np.ndarray
    assert_merged(out, lse, outs, lses)


@on_one_cpu_and_both_gpu_kernels
def test_a_shared_prefix_and_a_causal_rest_give_the_whole(device):
    """The sink counts once, so one part has it."""
    problem = Problem("dense", 70, (300, 300), causal=True, sinks="float32", v_dim=32)
    arrays = problem.arrays()
    q, k, v, sinks = (on_device(arrays, device)[name] for name in ("q", "k", "v", "sinks"))
    parts = [
        attention.dense(q, k[:, :200], v[:, :200], return_lse=True),
        attention.dense(q, k[:, 200:270], v[:, 200:270], window=(None, 30), return_lse=True),
        attention.dense(q, k[:, 270:], v[:, 270:], causal=True, sinks=sinks, return_lse=True),
    ]
    out, lse = attention.merge(*zip(*parts, strict=True))
    problem.assert_solved(arrays, out, lse, problem.exact(arrays))


@on("cuda")
def test_a_graph_follows_its_parts(device):
    def fresh():
        outs, lses = random_parts(3, (2, 9, 4, 64), "float16")
        return [to_torch(x, device) for x in (*outs, *lses)]

    parts = fresh()
    attention.merge(parts[:3], parts[3:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = attention.merge(parts[:3], parts[3:])
    for old, new in zip(parts, fresh(), strict=True):
        old.copy_(new)
    graph.replay()
    assert_merged(out, lse, parts[:3], parts[3:])


OUT, LSE = torch.ones(2, 5, 3, 8, dtype=torch.float16), torch.ones(2, 3, 5)
REFUSED = {
    "no_parts": ([], [], ValueError, "outs"),
    "fewer_lses": ([OUT, OUT], [LSE], ValueError, "outs", "lses"),
    "outs_of_two_shapes": ([OUT, OUT[:, :4]], [LSE, LSE[..., :4]], ValueError, "outs"),
    "outs_of_two_dtypes": ([OUT, OUT.bfloat16()], [LSE, LSE], TypeError, "outs", "bfloat16"),
    "batched_and_packed": ([OUT, OUT[0]], [LSE, LSE[0]], ValueError, "dimensions"),
    "tokens_before_heads": ([OUT, OUT], [LSE, LSE.mT], ValueError, "lses"),
    "half_lse": ([OUT, OUT], [LSE, LSE.half()], TypeError, "lses", "float16"),
}


@on_each_device
@pytest.mark.parametrize("case", REFUSED)
def test_refused_before_any_write(device, case):
    outs, lses, kind, *mentions = REFUSED[case]
    out = torch.full_like(OUT, 7, device=device)
    with raises(kind, "attention.merge", *mentions):
        attention.merge([x.to(device) for x in outs], [x.to(device) for x in lses], out=out)
    assert (out == 7).all()
