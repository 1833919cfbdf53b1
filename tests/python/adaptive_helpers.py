"""Data with the structure that adaptive attention looks for, and a view of what it chose."""

import numpy as np
import torch
from helpers import GPU_BACK_ENDS, on

from skiptile import _native, attention

on_every_kernel = on("cpu", *GPU_BACK_ENDS)


def clustered(queries, keys, heads=2, kv_heads=2, head_dim=32, value_dim=32, batch=1, spread=0.3):
    """fp32 q, k and v whose tokens lie around 24 topics, in random order."""
    topics = np.random.randn(24, kv_heads, 2 * head_dim + value_dim)

    def draw(tokens, channels, repeats):
        centres = topics[np.random.randint(24, size=(batch, tokens))][..., channels]
        centres = centres.repeat(repeats, axis=2)
        return torch.from_numpy(centres + spread * np.random.randn(*centres.shape)).float()

    return (
        draw(queries, slice(head_dim), heads // kv_heads),
        draw(keys, slice(head_dim), 1),
        draw(keys, slice(-value_dim, None), 1),
    )


def moved(device, tensors, dtype=None):
    """To a device, by default in fp32 on the CPU and in bf16 on a GPU."""
    dtype = getattr(torch, dtype or ("float32" if device == "cpu" else "bfloat16"))
    return [x.to(device, dtype) for x in tensors]


def passages(device, tokens, heads, kv_heads, head_dim):
    """Like text: runs of queries look for a few runs of keys. Values follow their keys."""
    topics = torch.from_numpy(np.random.randn(40, kv_heads, head_dim)).float()

    def draw(run, repeats):
        centres = topics[np.random.randint(40, size=tokens // run + 1).repeat(run)[:tokens]]
        centres = centres.repeat_interleave(repeats, dim=1)
        return (centres + 0.4 * torch.from_numpy(np.random.randn(*centres.shape)).float())[None]

    q, k = draw(96, heads // kv_heads), draw(48, 1)
    return moved(device, (q * 8 / head_dim**0.5, k, k.flip(-1)))


def worth_choosing(device, heads=1, head_dim=16, value_dim=8, **options):
    """Clustered tensors that are just large enough for a tolerance to look at."""
    sizes = (2048, 8192, heads, heads, head_dim, value_dim)
    if device == "cuda":
        sizes = (16384, 16384, 8, 8, 64, 64)
    return moved(device, clustered(*sizes, **options))


def errors_of(out, q, k, v, **options):
    """The true relative error of each batch entry."""
    inputs = (q, k, v) if q.is_cuda else moved("cpu", (q, k, v))
    exact = attention.dense(*inputs, **options).double().flatten(1)
    return ((out.double().flatten(1) - exact).norm(dim=1) / exact.norm(dim=1)).tolist()


def with_choice(
    q, k, v, density, *, key_lengths=None, mask=None, scale=None, causal=False, tile=128, int8=False
):
    """The output, the reported densities, and the orders and blocks that the reference takes."""
    (batch, queries, heads, _), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    out = q.new_empty(batch, queries, heads, value_dim)
    densities, errors = torch.empty(2, batch, device=q.device)
    choice = (
        torch.full((batch, heads, queries), -1, dtype=torch.int32),
        torch.full((batch, kv_heads, keys), -1, dtype=torch.int32),
        torch.zeros(batch, heads, -(-queries // tile), -(-keys // 64), dtype=torch.bool),
    )
    choice = [part.to(q.device) for part in choice]
    options = None, density, scale, causal, int(int8)
    _native.function("adaptive_attention_showing_choice")(
        q, k, v, key_lengths, mask, out, densities, errors, *options, *choice
    )
    return out, densities, [part.cpu().numpy() for part in choice]
