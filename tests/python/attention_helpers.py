"""Inputs for the attention operations, and how close to the reference their results must be."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import CPU_BACK_ENDS, FLOATS, GPU_BACK_ENDS, normal, on, to_numpy
from hypothesis import strategies as st

HALVES = ["bfloat16", "float16"]
HEAD_DIMS = st.sampled_from([64, 128]) | st.integers(1, 32).map(lambda eighths: 8 * eighths)

on_every_kernel = on(*CPU_BACK_ENDS, *GPU_BACK_ENDS)
on_one_cpu_and_both_gpu_kernels = on("cpu", *GPU_BACK_ENDS)
on_both_gpu_kernels = on(*GPU_BACK_ENDS)
memchecked_on_every_kernel = on(
    *CPU_BACK_ENDS, *(pytest.param(name, marks=pytest.mark.memcheck) for name in GPU_BACK_ENDS)
)


def dtypes_on(device):
    return FLOATS if device == "cpu" else HALVES


def random_qkv(batch, queries, keys, heads, kv_heads, head_dim, dtype="float16"):
    """fp16 by default: its bound is tight enough to show one wrong key among hundreds."""
    k, v = normal((2, batch, keys, kv_heads, head_dim), dtype)
    return normal((batch, queries, heads, head_dim), dtype), k, v


def counting_qkv(batch, queries, keys, heads, head_dim):
    """Channel c of the result is the share of the visible keys whose index is c modulo head_dim."""
    q, k, v = random_qkv(batch, queries, keys, heads, heads, head_dim)
    v[:] = (np.arange(keys)[:, None] % head_dim == np.arange(head_dim))[:, None]
    return np.zeros_like(q), k, v


def poison(k, v, starts, end=None):
    """NaN in each batch entry's padding."""
    for entry, start in enumerate(starts):
        k[entry, start:end] = v[entry, start:end] = np.nan


def poison_text(k, v, layout, text_lengths):
    first = 0 if layout.text_first else layout.frames * layout.frame_tokens
    poison(k, v, first + np.asarray(text_lengths), first + layout.text_tokens)


def inputs_in(arena, **arrays):
    """The arrays as tensors in the arena, and what those tensors hold. None is left out."""
    tensors = {name: arena.input(name, x) for name, x in arrays.items() if x is not None}
    return tensors, {name: to_numpy(tensor) for name, tensor in tensors.items()}


def with_magnitudes(v):
    """Values for which the reference gives each sum, and then the sum of its terms' magnitudes."""
    v = v.astype(np.float64)
    return np.concatenate([v, np.abs(v)], axis=-1)


def logit_bound(q, k, scale):
    q_norm, k_norm = (
        np.linalg.norm(np.nan_to_num(x.astype(np.float64)), axis=-1).max(initial=0) for x in (q, k)
    )
    return q_norm * k_norm * (q.shape[-1] ** -0.5 if scale is None else abs(scale))


def assert_attends(actual, exact_and_magnitude, largest_logit):
    """The error is what fp32 logits, narrowed probabilities and a rounded result explain."""
    actual = to_numpy(actual)
    exact, magnitude = np.split(exact_and_magnitude, 2, axis=-1)
    assert actual.shape == exact.shape
    info = ml_dtypes.finfo(actual.dtype)
    allowed = float(info.eps) * (np.abs(exact) + magnitude / 2)
    allowed += 2.0**-21 * (4 + largest_logit) * magnitude
    # fp16 probabilities underflow. A row with no keys gets no allowance at all.
    allowed += 64 * float(info.smallest_subnormal) * magnitude.any(axis=-1, keepdims=True)
    wrong = np.argwhere(~(np.abs(actual.astype(np.float64) - exact) <= allowed))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        pytest.fail(
            f"{len(wrong)} of {exact.size} elements are wrong, from {wrong.min(axis=0)} to "
            f"{wrong.max(axis=0)}; at {first} {actual[first]} should be {exact[first]}"
        )


def assert_lse(actual, exact, largest_logit):
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=5e-5 + 2.0**-20 * largest_logit)


def assert_rows_within_an_ulp(actual, exact):
    """For long rows, whose rounding errors average out and leave the worst-case bound too loose."""
    errors = np.linalg.norm(to_numpy(actual).astype(np.float64) - exact, axis=-1)
    limits = torch.finfo(actual.dtype).eps * np.linalg.norm(exact, axis=-1)
    np.testing.assert_array_less(errors, limits)


def peak_bytes(call):
    """What `call` asks of PyTorch's allocator, before that rounds it up."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
