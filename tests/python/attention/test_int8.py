"""precision="int8" in the exact operations and in video.attention."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from attention_helpers import (
    counting_qkv,
    dtypes_on,
    inputs_in,
    memchecked_on_every_kernel,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    poison_text,
    random_qkv,
)
from attention_problems import Problem, on_device, out_shape, random_problem
from helpers import WRITABLE, Arena, assert_same_bits, on, raises, to_numpy, to_torch

from skiptile import attention, reference, video

FORMS = ["dense", "block_sparse", "varlen"]
each_form = pytest.mark.parametrize("form", FORMS)
each_tuned_size = pytest.mark.parametrize("head_dim", [64, 128])
on_three_kernels = on_one_cpu_and_both_gpu_kernels
NOISE_ERROR = 0.045  # 8 bits do worst on noise, where nothing averages out


def wide(x):
    return to_numpy(x).astype(np.float64)


def error_of(actual, exact):
    return np.linalg.norm(wide(actual) - exact) / np.linalg.norm(exact)


def in_8_bits(device, *arrays, **options):
    return attention.dense(*(to_torch(x, device) for x in arrays), precision="int8", **options)


def run_in(arena, problem, arrays):
    tensors, arrays = inputs_in(arena, **arrays)
    out = arena.output("out", out_shape(arrays), problem.dtype)
    _, lse = problem.call(tensors, precision="int8", return_lse=True, out=out)
    arena.assert_only_outputs_changed()
    exact = problem.exact(arrays)
    return wide(out), wide(lse), *np.split(exact.out, 2, axis=-1), exact.lse


def check(problem, arena):
    out, lse, exact, magnitude, exact_lse = run_in(arena, problem, problem.arrays())
    spread = abs(problem.scale) * problem.head_dim**0.5 if problem.scale else 1  # of the logits
    allowed = NOISE_ERROR + 0.012 * spread
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (out - exact, magnitude))
    assert (errors <= 3 * allowed * sizes).all(), problem
    assert np.linalg.norm(errors) <= allowed * (np.linalg.norm(exact) + sizes.max(initial=0)), (
        problem
    )
    np.testing.assert_allclose(lse, exact_lse, atol=0.04 + 0.06 * spread, err_msg=repr(problem))


def random_arena(device):
    names = ["q", "k", "v", "out"] if np.random.random() < 0.3 else []
    return Arena(device, **{name: str(np.random.choice(WRITABLE)) for name in names})


@on_every_kernel
@pytest.mark.parametrize("seed", range(3))
@each_form
def test_any_combination_of_options_shapes_and_strides(device, form, seed, request):
    np.random.seed([seed, *request.node.name.encode()])
    for _ in range(5 if device == "cpu" else 24):
        check(random_problem(form, dtypes_on(device)), random_arena(device))


@on_three_kernels
@pytest.mark.parametrize("seed", range(2))
@each_form
def test_each_query_sees_exactly_its_keys(device, form, seed):
    """With equal logits and values of 0 or 1, nothing is left to round."""
    np.random.seed(seed)
    for _ in range(5 if device == "cpu" else 24):
        problem = replace(random_problem(form, ["float16"]), mask_dtype="bool", v_dim=128)
        arrays = problem.arrays()
        arrays["q"] *= 0
        ones = np.arange(arrays["v"].shape[-3])[:, None, None] % 128 == np.arange(128)
        arrays["v"] = np.abs(arrays["v"]) * 0 + ones
        out, lse, exact, _, exact_lse = run_in(Arena(device), problem, arrays)
        np.testing.assert_allclose(out, exact, rtol=0.02, atol=1e-6, err_msg=repr(problem))
        np.testing.assert_allclose(lse, exact_lse, atol=1e-4, err_msg=repr(problem))


@memchecked_on_every_kernel
@pytest.mark.parametrize("head_dim", [64, 128, 200])
@pytest.mark.parametrize(
    "problem",
    [
        Problem("dense", 390, (193, 450), causal=True),
        Problem("dense", 3, (2100,), mask="holes"),
        Problem("dense", 130, (300,), softcap=3.0, sinks="float32", causal=True),
        Problem("varlen", (1, 0, 1, 0, 200), (193, 5, 0, 0, 333), window=(150, 0)),
        Problem("block_sparse", 200, (330,), block_size=64),
        Problem("block_sparse", 200, (330,), causal=True),
    ],
    ids=["causal", "split", "capped", "packed", "blocks64", "blocks128"],
)
def test_stays_inside_its_buffers(device, problem, head_dim):
    check(replace(problem, head_dim=head_dim), Arena(device, guard_bytes=0))


@on("cuda", "cuda-sm80")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("shape", [(1, 8200, 8, 8), (3, 1500, 28, 4), (40, 300, 8, 8)])
def test_many_jobs_for_each_block(device, shape, head_dim, causal):
    batch, tokens, heads, kv_heads = shape
    q = torch.randn(batch, tokens, heads, head_dim, device=device).bfloat16()
    k, v = torch.randn(2, batch, tokens, kv_heads, head_dim, device=device).bfloat16()
    exact = attention.dense(q, k, v, causal=causal).float()
    out, again = (attention.dense(q, k, v, causal=causal, precision="int8") for _ in range(2))
    assert_same_bits(out, again)
    assert (out - exact).norm() < NOISE_ERROR * exact.norm()
    assert ((out - exact).norm(dim=-1) < 3 * NOISE_ERROR * exact.norm(dim=-1)).all()


@on("cuda")
@each_tuned_size
@pytest.mark.parametrize("causal", [False, True])
def test_the_cpu_gives_the_result_of_hopper(device, head_dim, causal):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs round v and the weights to integers")
    arrays = random_qkv(2, 4000, 4000, 6, 3, head_dim)
    on_cpu, on_gpu = (in_8_bits(each, *arrays, causal=causal) for each in ("cpu", device))
    assert error_of(on_gpu, wide(on_cpu)) < 0.005


@on_three_kernels
@each_tuned_size
def test_it_does_round(device, head_dim):
    arrays = random_qkv(1, 200, 700, 2, 2, head_dim)
    assert (
        0.01 < error_of(in_8_bits(device, *arrays), reference.attention.dense(*arrays).out) < 0.042
    )


@on_three_kernels
def test_a_causal_call_keeps_the_first_and_the_nearest_keys_in_16_bits(device):
    q, k, v = random_qkv(1, 600, 600, 2, 2, 64)
    k[..., 0] = 0
    k[:, 0] = 4 * np.eye(64)[0]
    q[:, ::2] = 1.5 * k[:, ::2]  # each of these leans on itself
    q[:, 1::2] += 8 * k[:, 0]  # and these on the first key
    exact = reference.attention.dense(q, k, v, causal=True).out
    assert error_of(in_8_bits(device, q, k, v, causal=True), exact) < 0.003


@on_three_kernels
def test_the_error_on_a_trained_language_model(device, smollm2):
    text = transformers.AutoTokenizer.from_pretrained(smollm2)(inspect.getdoc(np.einsum))
    errors = []

    def compare(module, *heads_first, **options):
        q, k, v = (x.transpose(1, 2).bfloat16() for x in heads_first[:3])
        exact = attention.dense(q, k, v, causal=True)
        errors.append(
            error_of(attention.dense(q, k, v, causal=True, precision="int8"), wide(exact))
        )
        return exact.float(), None

    transformers.AttentionInterface.register("compare_int8", compare)
    model = transformers.AutoModel.from_pretrained(
        smollm2, dtype=torch.float32, attn_implementation="compare_int8"
    )
    with torch.no_grad():
        model.to(device)(torch.tensor([text.input_ids[:768]], device=device))
    assert 0.002 < np.mean(errors) < 0.01


@on_three_kernels
@pytest.mark.parametrize("value", [0, 3.25])
def test_a_channel_of_v_that_is_constant(device, value):
    q, k, v = random_qkv(1, 70, 300, 2, 1, 64)
    v[..., 5] = value
    out = wide(in_8_bits(device, q, k, v))
    np.testing.assert_allclose(out[..., 5], value, rtol=0.01)
    assert error_of(out, reference.attention.dense(q, k, v).out) < NOISE_ERROR


@on_three_kernels
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"softcap": 30.0}, {"sinks": np.float32([9, -3])}], ids=str
)
def test_a_large_mean_key_costs_nothing_and_stays_in_the_logits(device, options):
    q, k, v = random_qkv(1, 150, 400, 2, 2, 64)
    k += 10 * np.random.standard_normal(64).astype(k.dtype)
    exact = reference.attention.dense(q, k, v, **options)
    given = {**options, **on_device({n: x for n, x in options.items() if n == "sinks"}, device)}
    out, lse = in_8_bits(device, q, k, v, return_lse=True, **given)
    assert error_of(out, exact.out) < NOISE_ERROR
    np.testing.assert_allclose(wide(lse), exact.lse, atol=0.04)


@on_three_kernels
def test_the_sum_over_128k_equal_keys_does_not_stall(device):
    q, k, v = random_qkv(1, 1, 1, 1, 1, 64)
    queries = 2 if device == "cpu" else 192 * 132  # so many that no sum is split
    q, k = (to_torch(x, device).expand(1, n, 1, 64) for x, n in ((q, queries), (k, 1 << 17)))
    v = to_torch(v, device).repeat(1, 1 << 17, 1, 1)
    v[:, 1 << 16 :] *= 2
    out, lse = attention.dense(q, k, v, precision="int8", return_lse=True)
    assert error_of(out[0, -1], 1.5 * wide(v[0, 0])) < 0.004
    logit = (wide(q[0, 0]) * wide(k[0, 0])).sum() / 8
    np.testing.assert_allclose(wide(lse), logit + np.log(1 << 17), atol=1e-3)


@on_three_kernels
def test_a_long_tail_of_small_weights_keeps_its_share(device):
    q, k, v = counting_qkv(1, 4, 1 << 15, 1, 64)
    q[..., 0], k[:], v[:] = 8, 0, np.eye(64)[1]
    k[0, 0, 0, 0], v[0, 0] = 13.5, np.eye(64)[0]  # each other key gets 2^-19.5 of this one's weight
    exact = reference.attention.dense(q, k, v).out
    np.testing.assert_allclose(wide(in_8_bits(device, q, k, v))[..., 1], exact[..., 1], rtol=0.1)


@on_three_kernels
@pytest.mark.parametrize("operand", range(3), ids="qkv")
def test_one_outlier_token_spoils_no_other(device, operand):
    arrays = q, k, _ = random_qkv(1, 200, 2000, 2, 2, 128)
    q[..., 0] = np.abs(q[..., 0]) + 1
    if operand == 1:
        k[:, 77] = -100 * np.eye(128)[0]  # no query attends to it, so the others must come through
    else:
        arrays[operand][:, 77] *= 100
    exact = reference.attention.dense(*arrays).out
    out = wide(in_8_bits(device, *arrays))
    assert error_of(*(np.delete(x, 77, axis=1) for x in (out, exact))) < 0.06


@on_three_kernels
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 6e4])
@pytest.mark.parametrize("hiding", ["lengths", "mask", "window"])
def test_garbage_in_the_padding_reaches_no_mean_and_no_scale(device, hiding, garbage):
    q, k, v = random_qkv(1, 50, 400, 2, 1, 64)
    hidden, options = {
        "lengths": (np.s_[301:], {"key_lengths": torch.tensor([301], device=device)}),
        "mask": (np.s_[::3], {"mask": torch.arange(400, device=device) % 3 != 0}),
        "window": (np.s_[:150], {"window": (200, None)}),
    }[hiding]
    clean = in_8_bits(device, q, k, v, **options)
    k[:, hidden] = v[:, hidden] = garbage
    assert_same_bits(in_8_bits(device, q, k, v, **options), clean)


@on_three_kernels
@pytest.mark.parametrize("operand", range(3), ids="qkv")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_real_token_that_is_not_finite_shows_and_keeps_to_its_sequence(device, operand, value):
    arrays = [x[0] for x in random_qkv(1, 300, 300, 1, 1, 64)]
    starts = torch.tensor([0, 101, 300], device=device)

    def attend():
        tensors = (to_torch(x, device) for x in arrays)
        return attention.varlen(*tensors, starts, starts, 199, 199, precision="int8")

    clean = attend()
    arrays[operand][100, 0, 3] = value
    out = attend()
    assert not out[100, 0, 3].isfinite()
    assert_same_bits(out[101:], clean[101:])


@on_three_kernels
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(1e-15, 1e15, 1), (1e15, 1e-15, 1e-20), (0, 1, 1e15), (1, 0, 1)])
def test_the_size_of_the_inputs_does_not_matter(device, sizes, causal):
    arrays = random_qkv(1, 70, 300, 1, 1, 64, "bfloat16")
    arrays = [(wide(x) * size).astype(x.dtype) for x, size in zip(arrays, sizes, strict=True)]
    exact = reference.attention.dense(*arrays, causal=causal).out
    assert error_of(in_8_bits(device, *arrays, causal=causal), exact) < NOISE_ERROR


@on_three_kernels
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.0, 1e4, -1e20])
def test_any_finite_scale(device, scale, causal):
    q, k, v = random_qkv(1, 64, 333, 1, 1, 64, "bfloat16")
    q[:] = k[:, 100:164] * np.sign(scale)  # so that no two keys tie
    exact = reference.attention.dense(q, k, v, scale=scale, causal=causal).out
    assert error_of(in_8_bits(device, q, k, v, scale=scale, causal=causal), exact) < NOISE_ERROR


@on_three_kernels
@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_filled_with_the_lowest_value(device, causal):
    arrays = random_qkv(1, 70, 400, 1, 1, 64)
    mask = np.where(np.arange(400) < 270, np.finfo(np.float32).min, 0).astype(np.float32)
    exact = reference.attention.dense(*arrays, mask=mask, causal=causal).out
    out = in_8_bits(device, *arrays, mask=to_torch(mask, device), causal=causal)
    assert error_of(out, exact) < NOISE_ERROR


@memchecked_on_every_kernel
@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(4, 128), (2, 64)])
def test_video_attention(device, text_first, kv_heads, head_dim):
    layout = video.Layout(5, 97, 43, text_first)
    arrays = {
        "head_kinds": np.array([[0, 1, 1, 1], [0, 0, 1, 0]]),
        "text_lengths": np.array([43, 9]),
    }
    options = {"layout": layout, "half_width": 100, "sink": 30}

    def attend(q, k, v):
        poison_text(k, v, layout, arrays["text_lengths"])
        tensors = on_device({"q": q, "k": k, "v": v, **arrays}, device)
        exact = reference.video.attention(q, k, v, **arrays, **options)
        return wide(video.attention(**tensors, **options, precision="int8")), exact

    sizes = 2, layout.tokens, layout.tokens, 4
    assert 0.005 < error_of(*attend(*random_qkv(*sizes, kv_heads, head_dim))) < NOISE_ERROR
    q, k, v = counting_qkv(*sizes, head_dim)
    np.testing.assert_allclose(*attend(q, k[:, :, :kv_heads], v[:, :, :kv_heads]), rtol=0.02)


@on("cuda", "cuda-sm80")
def test_replays_in_a_graph_with_other_lengths(device):
    q, k, v = (to_torch(x, device) for x in random_qkv(2, 300, 900, 4, 2, 128))
    options = {"causal": True, "key_lengths": torch.tensor([900, 500], device=device)}
    attention.dense(q, k, v, **options, precision="int8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention.dense(q, k, v, **options, precision="int8")
    options["key_lengths"].copy_(torch.tensor([0, 777]))
    k += 1
    graph.replay()
    assert_same_bits(out, attention.dense(q, k, v, **options, precision="int8"))


@on_three_kernels
@pytest.mark.parametrize("sizes", [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_empty_inputs(device, sizes, causal):
    out = in_8_bits(device, *random_qkv(*sizes, 2, 1, 64), causal=causal)
    assert out.shape == (*sizes[:2], 2, 64)
    assert not out.any()


def test_no_heads():
    assert attention.dense(*random_qkv(1, 5, 5, 0, 1, 8), precision="int8").shape == (1, 5, 0, 8)


@pytest.mark.parametrize("precision", ["fp8", "INT8", 8, torch.int8])
def test_refuses_another_precision(precision):
    with raises(ValueError, "attention.dense", "precision", "int8"):
        attention.dense(*random_qkv(1, 2, 2, 1, 1, 8), precision=precision)


def test_a_bad_tensor_is_named_before_the_workspace_is_sized():
    q, k, v = random_qkv(1, 2, 2, 1, 1, 8)
    with raises(ValueError, "attention.dense", "v"):
        attention.dense(q, k, v[0], precision="int8", out=np.empty_like(q))
