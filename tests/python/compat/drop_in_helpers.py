"""What the tests of the attention drop-ins share."""

import numpy as np
import torch
from attention_helpers import assert_attends, assert_lse
from helpers import normal, to_torch

LARGEST_LOGIT = 64  # biases included


def randn(device, *shape, dtype="float16"):
    return to_torch(normal(shape, dtype), device)


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def slopes_for(device, *shape):
    return to_torch(np.random.uniform(0.01, 0.3, shape).astype(np.float32), device)


def assert_flash_result(
    out,
    lse,
    q,
    k,
    v,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    """One sequence, [tokens, heads, head_dim], against flash-attn's definition in float64."""
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    (_, queries, head_dim), keys = q.shape, k.shape[1]
    logits = q @ k.mT * (softmax_scale or head_dim**-0.5)
    if softcap > 0:
        logits = softcap * torch.tanh(logits / softcap)
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if alibi_slopes is not None:
        logits -= alibi_slopes.cpu()[:, None, None].double() * ahead.abs()
    left, right = (side if side >= 0 else 2**40 for side in window_size)
    logits.masked_fill_((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    exact = logits.softmax(-1).nan_to_num() @ torch.cat([v, v.abs()], -1)
    # A GPU's tanh has a relative error of 2^-11.
    largest = LARGEST_LOGIT + 2**11 * max(softcap, 0)
    assert_attends(out, exact.transpose(0, 1).numpy(), largest)
    assert_lse(lse, logits.logsumexp(-1).numpy(), largest)


def captured(call):
    """A graph of `call`, and the result that each replay fills. Capture fails on a host wait."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
