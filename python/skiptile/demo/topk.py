"""Demo checks for skiptile.topk."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import reference, topk
from .arrays import Arrays, to_float64
from .check import Check, Verdict, bit_exact, within_rounding
from .inputs import Floats, Inputs

_MAX_TOKENS = 4096


def _config(tokens: int) -> topk.Config:
    """Few enough forced blocks that most are pooled, however short the text."""
    if tokens >= 512:
        return topk.Config(topk=16, local_blocks=2)
    return topk.Config(kernel=2, stride=1, block=4, topk=16, local_blocks=1)


def _scores(q: Floats, k: Floats, config: topk.Config) -> Floats:
    """Each head's softmax over the compressed keys that it can see, summed over its group."""
    tokens, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    compressed = sliding_window_view(k, config.kernel, axis=0)[:: config.stride].mean(axis=-1)
    window_ends = config.stride * np.arange(len(compressed)) + config.kernel - 1
    visible = window_ends <= np.arange(tokens)[:, None]
    scores = np.zeros((kv_heads, tokens, len(compressed)), np.float32)
    seeing = slice(config.kernel - 1, None)  # earlier queries see no whole window
    for head in range(heads):
        kv_head = head * kv_heads // heads
        logits = q[seeing, head] @ compressed[:, kv_head].T / head_dim**0.5
        logits = np.where(visible[seeing], logits, -np.inf)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores[kv_head, seeing] += weights / weights.sum(axis=1, keepdims=True)
    return scores


def _block_scores(
    all_scores: Callable[[], Floats], arrays: Arrays, config: topk.Config, queries: int
) -> Verdict:
    keys = all_scores().shape[1]
    scores = arrays.put(all_scores()[:, -queries:])
    result = topk.block_scores(scores, config, max_seqlen_k=keys)
    expected = reference.topk.block_scores(to_float64(scores), config, max_seqlen_k=keys)
    if config.pooling == "max":
        return bit_exact(result, expected)
    window = (config.kernel + config.block) // config.stride - 1
    return within_rounding(result, expected, terms=window, magnitude=np.abs(expected))


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    q, k = inputs.q[:_MAX_TOKENS], inputs.k[:_MAX_TOKENS]
    config = _config(len(q))
    scores = functools.cache(lambda: _scores(q, k, config))
    for pooling in ("max", "sum"):
        pooled = replace(config, pooling=pooling)
        for variant, queries in (("whole prefill", len(q)), ("last chunk", len(q) // 7)):
            run = functools.partial(_block_scores, scores, arrays, pooled, queries)
            yield Check("topk.block_scores", f"{pooling}, {variant}", run)
