"""attention.dense and attention.block_sparse."""

import numpy as np
import pytest
import torch
from attention_helpers import (
    HALVES,
    HEAD_DIMS,
    assert_attends,
    assert_lse,
    counting_qkv,
    dtypes_on,
    inputs_in,
    logit_bound,
    memchecked_on_every_kernel,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    poison,
    random_qkv,
    with_magnitudes,
)
from helpers import (
    INDICES,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import attention, reference

each_tuned_size = pytest.mark.parametrize("head_dim", [64, 128])
each_block_size = pytest.mark.parametrize("block_size", [64, 128])
causal_and_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])

TOKENS = st.sampled_from([1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257]) | st.integers(0, 400)
SCALES = st.sampled_from([None, None, 0.03, 0.3, -0.1])


def check(arena, q, k, v, block_mask=None, key_lengths=None, **options):
    name = "dense" if block_mask is None else "block_sparse"
    tensors, arrays = inputs_in(
        arena, q=q, k=k, v=v, block_mask=block_mask, key_lengths=key_lengths
    )
    out = arena.output("out", q.shape, q.dtype.name)
    _, lse = getattr(attention, name)(**tensors, **options, return_lse=True, out=out)
    exact = getattr(reference.attention, name)(
        **{**arrays, "v": with_magnitudes(arrays["v"])}, **options
    )
    largest_logit = logit_bound(q, k, options.get("scale"))
    assert_attends(out, exact.out, largest_logit)
    assert_lse(lse, exact.lse, largest_logit)
    arena.assert_only_outputs_changed()


def random_blocks(batch, heads, queries, keys, block_size, density=0.5):
    shape = batch, heads, -(-queries // block_size), -(-keys // block_size)
    return np.random.random(shape) < density


@on_every_kernel
def test_known_result(device):
    q, k = torch.zeros(2, 1, 3, 1, 8, dtype=torch.float16, device=device)
    v = torch.tensor([2, 6, 100]).to(q).view(1, 3, 1, 1).expand(1, 3, 1, 8)
    lengths = torch.tensor([2], device=device)
    out, lse = attention.dense(q, k, v, causal=True, key_lengths=lengths, return_lse=True)
    assert out[0, :, 0].tolist() == [[0] * 8, [2] * 8, [4] * 8]
    assert lse.flatten().tolist() == pytest.approx([-np.inf, 0, np.log(2)], abs=1e-6)


@st.composite
def shapes(draw):
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    return batch, draw(TOKENS), draw(TOKENS), kv_heads * group, kv_heads, draw(HEAD_DIMS)


@on_every_kernel
@given(
    data=st.data(),
    shape=shapes(),
    causal=st.booleans(),
    scale=SCALES,
    length_dtype=st.sampled_from([None, *INDICES]),
    arranged=arrangements(q=READABLE, k=READABLE, v=READABLE, key_lengths=WRITABLE, out=WRITABLE),
)
def test_dense_of_any_shape_stride_and_dtype(
    device, data, shape, causal, scale, length_dtype, arranged
):
    q, k, v = random_qkv(*shape, data.draw(st.sampled_from(dtypes_on(device))))
    lengths = None
    if length_dtype:
        drawn = [data.draw(st.integers(0, k.shape[1])) for _ in k]
        # The longest comes first, because a broadcast k repeats that entry's padding.
        lengths = np.array(sorted(drawn, reverse=True), length_dtype)
        poison(k, v, lengths)
    check(Arena(device, **arranged), q, k, v, key_lengths=lengths, causal=causal, scale=scale)


@on_every_kernel
@given(
    data=st.data(),
    shape=shapes(),
    causal=st.booleans(),
    scale=SCALES,
    block_size=st.sampled_from([64, 128]),
    arranged=arrangements(q=READABLE, k=READABLE, v=READABLE, block_mask=READABLE, out=WRITABLE),
)
def test_block_sparse_of_any_shape_stride_and_dtype(
    device, data, shape, causal, scale, block_size, arranged
):
    batch, queries, keys, heads, _, _ = shape
    q, k, v = random_qkv(*shape, data.draw(st.sampled_from(dtypes_on(device))))
    leading = [data.draw(st.sampled_from([size, 1])) for size in (batch, heads)]
    blocks = random_blocks(*leading, queries, keys, block_size, density=0.6)
    options = {"block_size": block_size, "causal": causal, "scale": scale}
    check(Arena(device, **arranged), q, k, v, blocks, **options)


@memchecked_on_every_kernel
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128, 160, 256])
def test_each_kernel_variant(device, dtype, head_dim):
    for arrangement in ("contiguous", "misaligned"):
        q, k, v = random_qkv(1, 131, 197, 2, 1, head_dim, dtype)
        for options in (
            {},
            {"causal": True, "key_lengths": np.array([150], np.int32)},
            {"block_size": 64, "block_mask": random_blocks(1, 2, 131, 197, 64, 0.7)},
            {"block_size": 128, "block_mask": ~np.eye(2, dtype=bool)[None, None], "causal": True},
        ):
            check(tight_arena(device, arrangement, "q", "k", "v", "out"), q, k, v, **options)


@on_one_cpu_and_both_gpu_kernels
def test_every_head_size(device):
    for head_dim in range(8, 257, 8):
        check(Arena(device), *random_qkv(1, 70, 131, 2, 1, head_dim), causal=True)


@on_every_kernel
@each_tuned_size
@causal_and_not
def test_the_dense_mask_is_exact_to_the_token(device, head_dim, causal):
    for queries, keys in ((127, 127), (129, 129), (385, 385), (1, 577), (70, 450), (450, 70)):
        check(Arena(device), *counting_qkv(1, queries, keys, 1, head_dim), causal=causal)


@on_every_kernel
@each_tuned_size
@causal_and_not
def test_keys_past_each_length_are_never_used(device, head_dim, causal):
    lengths = np.array([0, 1, 63, 128, 390, 129, 176, 192, 193, 389], np.int32)
    q, k, v = random_qkv(len(lengths), 150, 390, 1, 1, head_dim)
    poison(k, v, lengths)
    check(Arena(device), q, k, v, key_lengths=lengths, causal=causal)


@on_every_kernel
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (12, 4), (12, 3), (7, 1)])
def test_query_heads_share_their_groups_keys(device, heads, kv_heads):
    q, k, v = random_qkv(1, 105, 129, heads, kv_heads, 64)
    check(Arena(device), q, k, v)
    check(Arena(device), q, k, v, random_blocks(1, heads, 105, 129, 64), block_size=64)


@on_every_kernel
@each_tuned_size
@each_block_size
@causal_and_not
def test_neighbouring_tiles_with_many_few_and_no_blocks(device, head_dim, block_size, causal):
    counts = np.array([0, 7, 1, 0, 0, 6, 2])
    blocks = np.stack([np.random.permutation(7) < count for count in counts])[None, None]
    q, k, v = random_qkv(1, 7 * block_size - 9, 7 * block_size - 1, 1, 1, head_dim)
    check(Arena(device), q, k, v, blocks, block_size=block_size, causal=causal)


@on_every_kernel
@each_block_size
@pytest.mark.parametrize("chosen", [False, True], ids=["none", "all"])
def test_a_mask_of_one_value(device, block_size, chosen):
    blocks = random_blocks(1, 1, 200, 300, block_size, density=chosen)
    check(Arena(device), *random_qkv(2, 200, 300, 2, 2, 128), blocks, block_size=block_size)


@on_one_cpu_and_both_gpu_kernels
@each_block_size
def test_a_row_of_more_than_a_thousand_blocks(device, block_size):
    keys = 1030 * block_size + 5
    blocks = random_blocks(1, 1, 3, keys, block_size, density=0.01)
    blocks[..., [0, 31, 32, 255, 256, 1023, 1024, 1030]] = True
    q, k, v = random_qkv(1, 3, keys, 1, 1, 64)
    out = attention.block_sparse(
        *(to_torch(x, device) for x in (q, k, v, blocks)), block_size=block_size
    )
    used = np.repeat(blocks[0, 0, 0], block_size)[:keys]
    exact = reference.attention.dense(q, k[:, used], with_magnitudes(v[:, used]))
    assert_attends(out, exact.out, logit_bound(q, k[:, used], None))


@on_one_cpu_and_both_gpu_kernels
@each_tuned_size
@pytest.mark.parametrize("mask", ["lengths", "causal", 64, 128])
def test_many_more_query_tiles_than_multiprocessors(device, head_dim, mask):
    """A persistent block then goes through long, short and empty tiles, one after another."""
    batch, queries, keys, heads = 9, 390, 650, 24
    q, k, v = random_qkv(batch, queries, keys, 1, 1, head_dim)
    # Each entry has two different heads, repeated, which keeps the reference short.
    q = np.concatenate([q, -q], axis=2)
    pattern = np.random.randint(0, 2, heads)
    if mask in ("lengths", "causal"):
        name, options = "dense", {"causal": mask == "causal"}
        arrays = {"key_lengths": np.array([650, 0, 1, 385, 0, 0, 129, 577, 64])}
        repeated = arrays
    else:
        name, options = "block_sparse", {"block_size": mask}
        densities = np.random.choice([0, 0.2, 1], (batch, 2, -(-queries // mask), 1))
        arrays = {"block_mask": random_blocks(batch, 2, queries, keys, mask, densities)}
        repeated = {"block_mask": arrays["block_mask"][:, pattern]}
    repeated = {**repeated, "q": q[:, :, pattern], "k": k, "v": v}
    out, lse = getattr(attention, name)(
        **{key: to_torch(x, device) for key, x in repeated.items()}, **options, return_lse=True
    )
    exact = getattr(reference.attention, name)(q, k, with_magnitudes(v), **arrays, **options)
    firsts = [pattern.tolist().index(kind) for kind in (0, 1)]
    assert_attends(out[:, :, firsts], exact.out, logit_bound(q, k, None))
    assert_lse(lse, exact.lse[:, pattern], logit_bound(q, k, None))
    torch.testing.assert_close(out, out[:, :, firsts][:, :, pattern.tolist()], rtol=2e-3, atol=2e-3)


KEYS = np.arange(1100)
LOGIT_TRENDS = {
    "creeping": KEYS / 40,  # each tile's maximum is too little above the last to force a rescale
    "steps_near_the_threshold": KEYS // 128 * 5.4,
    "climbing": KEYS / 2,
    "falling": -KEYS / 2,
    "late_jump": 300.0 * (KEYS >= 1000),
    "jump_that_would_overflow_fp16": 12.0 * (KEYS >= 600),
    "one_spike": 90.0 * (KEYS == 700),
    "sawtooth": KEYS % 300 / 5,
    "all_far_below_zero": np.full(len(KEYS), -2000.0),
}


@on_every_kernel
@each_tuned_size
@pytest.mark.parametrize("trend", LOGIT_TRENDS)
def test_logits_that_move_far_along_the_keys(device, head_dim, trend):
    for dtype in HALVES:
        q, k, v = random_qkv(1, 80, len(KEYS), 1, 1, head_dim, dtype)
        # Rows that must rescale share a warp with rows that need not.
        q[0, :, 0, 0] = 32 * np.random.choice([1, 1, 0.5, 0, -1], 80)
        k[0, :, 0, 0] = LOGIT_TRENDS[trend] / 4
        check(Arena(device), q, k, v, scale=1 / 8, causal=dtype == "bfloat16")


@on_every_kernel
@pytest.mark.parametrize("scale", [0.0, 1e-30, -0.125, -40.0, 40.0])
def test_any_finite_scale(device, scale):
    q, k, v = random_qkv(2, 150, 210, 1, 1, 64)
    check(Arena(device), q, k, v, key_lengths=np.array([210, 70]), causal=True, scale=scale)
    check(Arena(device), q, k, v, random_blocks(2, 1, 150, 210, 64), block_size=64, scale=scale)


@on_every_kernel
def test_the_logits_are_scaled_and_not_q(device):
    q, k, v = random_qkv(1, 70, 130, 1, 1, 64)
    # In fp16 the first q times its scale would overflow, and the second would lose its digits.
    check(Arena(device), q * 8192, k / 2**15 / 8, v, scale=16.0)
    check(Arena(device), q / 2**8, k * 8192, v, scale=2.0**-8)


@on_every_kernel
@each_tuned_size
def test_heads_first_and_packed_views(device, head_dim):
    q, k, v = random_qkv(2, 200, 200, 3, 3, head_dim)
    exact = reference.attention.dense(q, k, with_magnitudes(v)).out
    heads_first = [to_torch(x.swapaxes(1, 2), device).transpose(1, 2) for x in (q, k, v)]
    packed = to_torch(np.stack([q, k, v], axis=2), device).unbind(2)
    for views in (heads_first, packed):
        assert_attends(attention.dense(*views), exact, logit_bound(q, k, None))


def causal_problem(device, dtype, head_dim):
    arrays = random_qkv(1, 600, 600, 4, 4, head_dim, dtype)
    return arrays, [to_torch(x, device) for x in arrays]


@on_every_kernel
@each_tuned_size
def test_the_error_is_at_most_twice_that_of_pytorch(device, head_dim):
    for dtype in dtypes_on(device):
        arrays, tensors = causal_problem(device, dtype, head_dim)
        exact = reference.attention.dense(*arrays, causal=True).out
        # PyTorch's roundings, with the products in fp32: most CPUs multiply halves very slowly.
        q, k, v = (to_torch(x).transpose(1, 2) for x in arrays)
        logits = (q.float() @ k.float().mT).to(q.dtype) * head_dim**-0.5
        logits += torch.full_like(logits, -torch.inf).triu(1)
        plain = (logits.softmax(-1).float() @ v.float()).to(q.dtype).transpose(1, 2)
        ours, theirs = (
            np.abs(to_numpy(result).astype(np.float64) - exact)
            for result in (attention.dense(*tensors, causal=True), plain)
        )
        eps = torch.finfo(q.dtype).eps
        assert ours.max() <= max(2 * theirs.max(), 4 * eps * np.abs(exact).max())
        assert ours.mean() <= max(2 * theirs.mean(), 4 * eps * np.abs(exact).mean())


@on_every_kernel
def test_every_run_gives_the_same_bits_on_any_number_of_threads(device):
    _, tensors = causal_problem(device, "bfloat16", 128)
    first, threads = attention.dense(*tensors, causal=True), torch.get_num_threads()
    try:
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            assert_same_bits(attention.dense(*tensors, causal=True), first)
    finally:
        torch.set_num_threads(threads)


def test_arrays_give_an_lse_array():
    q, k, v = random_qkv(1, 5, 9, 2, 1, 8, "float32")
    out, lse = attention.dense(q, k, v, return_lse=True)
    assert type(out) is type(lse) is np.ndarray
    assert_lse(lse, reference.attention.dense(q, k, v).lse, logit_bound(q, k, None))


@pytest.mark.compile
def test_the_lse_survives_compilation():
    def both(q, k, v, blocks):
        dense = attention.dense(q, k, v, return_lse=True)
        return *dense, *attention.block_sparse(q, k, v, blocks, block_size=64, return_lse=True)

    arrays = *random_qkv(1, 70, 130, 2, 1, 8), random_blocks(1, 2, 70, 130, 64)
    tensors = [to_torch(x) for x in arrays]
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for result, expected in zip(compiled(*tensors), both(*tensors), strict=True):
        assert_same_bits(result, expected)
