"""The attention operations on a GPU: graphs, faults, workspace and the full model sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_helpers import (
    assert_attends,
    assert_lse,
    assert_rows_within_an_ulp,
    logit_bound,
    on_both_gpu_kernels,
    peak_bytes,
    random_qkv,
    with_magnitudes,
)
from example_calls import planted
from helpers import assert_same_bits, on, raises, to_numpy, to_torch

import skiptile
from skiptile import attention, reference, video
from skiptile._tools.models import VIDEO_MODELS
from skiptile.bench.video_attention import planted_inputs

LAYOUT = video.Layout(6, 100, 40)

# Each reads the arguments that change between replays from `masks`.
CALLS = {
    "dense": lambda qkv, masks: attention.dense(*qkv, causal=True, key_lengths=masks["keys"]),
    "block_sparse": lambda qkv, masks: attention.block_sparse(*qkv, masks["blocks"]),
    "profile": lambda qkv, masks: video.profile(
        *qkv, LAYOUT, half_width=100, text_lengths=masks["text"]
    ),
    "video": lambda qkv, masks: video.attention(
        *qkv, LAYOUT, half_width=100, text_lengths=masks["text"]
    ),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def fresh_arguments(device):
    qkv = planted(LAYOUT, np.random.randint(0, 2, (2, 16)), 4, 64, np.float16)
    masks = {
        "keys": np.random.randint(0, LAYOUT.tokens + 1, 2),
        "text": np.random.randint(0, LAYOUT.text_tokens + 1, 2),
        "blocks": np.random.random((2, 16, 5, 5)) < np.random.uniform(0.1, 0.9),
    }
    tensors = {name: to_torch(mask, device) for name, mask in masks.items()}
    return [to_torch(x, device) for x in qkv], tensors


@on_both_gpu_kernels
@each_call
def test_a_graph_follows_changed_masks_lengths_and_kinds(device, call):
    qkv, masks = fresh_arguments(device)
    call(qkv, masks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(qkv, masks)
    for _ in range(3):
        new_qkv, new_masks = fresh_arguments(device)
        for old, new in zip([*qkv, *masks.values()], [*new_qkv, *new_masks.values()], strict=True):
            old.copy_(new)
        graph.replay()
        assert_same_bits(result, call(new_qkv, new_masks))


@on_both_gpu_kernels
@each_call
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_call_returns_while_the_stream_is_busy(device, call):
    qkv, masks = fresh_arguments(device)
    call(qkv, masks)  # loading a kernel waits for the GPU
    torch.cuda.synchronize()
    earlier_work = torch.cuda.Event()
    torch.cuda._sleep(400_000_000)
    earlier_work.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(qkv, masks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not earlier_work.query()


@on_both_gpu_kernels
@each_call
def test_calls_on_two_streams_share_no_state(device, call):
    problems = [fresh_arguments(device) for _ in range(2)]
    expected = [call(*problem) for problem in problems]
    torch.cuda.synchronize()
    results = []
    for problem in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # so that both streams have their work queued
            results.append([call(*problem) for _ in range(4)])
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert all(torch.equal(result, wanted) for result in repeats)


@on_both_gpu_kernels
@pytest.mark.parametrize("length", [-1, 301, 2**32 + 5])
def test_a_bad_length_empties_its_own_batch_entry(device, length):
    q, k, v = random_qkv(3, 200, 300, 2, 1, 128)
    *qkv, lengths = (to_torch(x, device) for x in (q, k, v, np.array([300, length, 77])))
    out, lse = attention.dense(*qkv, key_lengths=lengths, return_lse=True)
    with raises(ValueError, "attention.dense", "key_lengths", length):
        skiptile.check()
    exact = reference.attention.dense(q, k, with_magnitudes(v), key_lengths=[300, 0, 77])
    assert_attends(out, exact.out, logit_bound(q, k, None))
    assert_lse(lse, exact.lse, logit_bound(q, k, None))


@on_both_gpu_kernels
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(8, 64), (8, 128), (2, 128), (8, 80)])
def test_the_video_workspace_is_at_most_q_k_and_v(device, kv_heads, head_dim):
    def workspace(frames):
        layout = video.Layout(frames, 250, 24)
        q, k, v, out = (
            torch.randn(2, layout.tokens, heads, head_dim, dtype=torch.bfloat16, device=device)
            for heads in (8, kv_heads, kv_heads, 8)
        )
        used = peak_bytes(lambda: video.attention(q, k, v, layout, half_width=256, out=out))
        assert used <= q.nbytes + k.nbytes + v.nbytes
        return used / layout.tokens

    short, middle, long = (workspace(frames) for frames in (4, 32, 256))
    assert long <= 1.05 * middle <= 1.05**2 * short


@on_both_gpu_kernels
@pytest.mark.parametrize("tokens", [8192, 65536])
def test_the_engine_needs_a_fixed_workspace_and_a_little_for_each_token(device, tokens):
    """The fixed part holds the partial results of two waves of split work."""
    q = torch.randn(1, tokens, 2, 128, dtype=torch.bfloat16, device=device)
    out, pages = torch.empty_like(q), q.view(-1, 16, 2, 128)
    blocks = torch.rand(1, 2, tokens // 64, tokens // 64, device=device) < 0.1
    shown = torch.ones(1, 1, 1, tokens, dtype=torch.bool, device=device)
    starts = torch.tensor([0, tokens], device=device)
    table = torch.arange(len(pages), device=device)[None]
    for call in (
        lambda: attention.dense(q, q, q, mask=shown, out=out),
        lambda: attention.block_sparse(q, q, q, blocks, block_size=64, out=out),
        lambda: attention.varlen(q[0], q[0], q[0], starts, starts, tokens, tokens, out=out[0]),
        lambda: attention.paged(q, pages, pages, table, starts[1:], out=out),
    ):
        assert peak_bytes(call) <= (48 << 20) + 16 * tokens


def telling_rows(layout, half_width):
    """Random queries, and those where the text, a frame or the window's first reach ends."""
    first = layout.text_tokens if layout.text_first else 0
    last = first + layout.frames * layout.frame_tokens
    edges = [0, first, first + layout.frame_tokens, first + half_width, last - half_width, last]
    beside = np.add.outer(edges, [-1, 0]).ravel() % layout.tokens
    return np.unique([*beside, *np.random.randint(0, layout.tokens, 30)]).tolist()


@on("cuda")
@pytest.mark.parametrize("model", VIDEO_MODELS, ids=lambda model: model.name)
def test_a_full_size_model(device, model):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of GPU memory")
    torch.manual_seed(0)
    layout, text_length = model.layout, model.layout.text_tokens // 3
    q, k, v = planted_inputs(device, model)
    half_width = video.half_width(layout, model.density, sink=model.sink)
    window = {"half_width": half_width, "sink": model.sink}
    lengths = torch.full((model.batch,), text_length, device=device)
    kinds = video.profile(q, k, v, layout, text_lengths=lengths, **window)
    assert kinds.tolist() == [[0, 1] * (model.heads // 2)] * model.batch

    rows = telling_rows(layout, half_width)
    last_two_heads = [to_numpy(x[-1:, :, -2:]) for x in (q, k, v)]
    # The planted keys dominate the profiled step. At the small scale every visible key counts.
    for given, scale in ((None, None), (kinds, 0.02)):
        options = {**window, "scale": scale}
        out = video.attention(q, k, v, layout, text_lengths=lengths, head_kinds=given, **options)
        assert out.sum(dtype=torch.float32).isfinite()
        options |= {"text_lengths": [text_length], "head_kinds": [[0, 1]], "rows": rows}
        exact = reference.video.attention(*last_two_heads, layout, **options)
        assert_rows_within_an_ulp(out[-1:, rows, -2:], exact)


@on_both_gpu_kernels
def test_a_causal_sequence_of_32k_tokens(device):
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 32768, 2, 128, dtype=torch.bfloat16, device=device).unbind()
    rows = [0, 127, 128, 32767, *np.random.randint(0, 32768, 30).tolist()]
    exact = reference.attention.dense(*map(to_numpy, qkv), causal=True, rows=rows)
    assert_rows_within_an_ulp(attention.dense(*qkv, causal=True)[:, rows], exact.out)


@on_both_gpu_kernels
def test_a_video_batch_of_more_than_2_to_the_31_elements(device):
    """The workspace is then as large, which no strided view can bring about."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    torch.manual_seed(0)
    layout = video.Layout(8, 127, 8)
    first, last, _ = planted_inputs(device, replace(VIDEO_MODELS[0], heads=8, layout=layout))
    x = first.repeat(2**31 // first.numel() + 2, 1, 1, 1)
    x[-1:] = last
    out = video.attention(x, x, x, layout, half_width=128)
    for entry, alone in ((0, first), (-2, first), (-1, last)):
        expected = video.attention(alone, alone, alone, layout, half_width=128)
        torch.testing.assert_close(out[entry], expected[0], rtol=2**-6, atol=2**-6)
