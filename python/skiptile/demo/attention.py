"""Demo checks for skiptile.attention, and what the video checks share with them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import attention, reference
from .arrays import Arrays, to_float64
from .check import Check, Verdict, within_rounding
from .inputs import Inputs

_MAX_PAIRS = 8_000_000  # of a query and a key, in all heads; the reference sets the limit
_MAX_HEAD_DIM = 256


def token_count(inputs: Inputs) -> int:
    tokens, heads, _ = inputs.q.shape
    return min(tokens, max(math.isqrt(_MAX_PAIRS // heads), 16))


class Operands:
    """The first tokens of q, k and v on the device, and the same values for the reference."""

    def __init__(self, inputs: Inputs, arrays: Arrays, tokens: int) -> None:
        head_dim = min(inputs.q.shape[2] // 8 * 8, _MAX_HEAD_DIM)
        sources = inputs.q, inputs.k, inputs.v
        self.on_device = [arrays.put(x[None, :tokens, :, :head_dim]) for x in sources]
        self.q, self.k, self.v = map(to_float64, self.on_device)
        # With these as values, the reference also gives the magnitude of each sum.
        self.v_and_magnitude = np.concatenate([self.v, np.abs(self.v)], axis=-1)

    def judge(self, result: Any, expected_and_magnitude: NDArray[np.float64]) -> Verdict:
        expected, magnitude = np.split(expected_and_magnitude, 2, axis=-1)
        head_dim = self.q.shape[3]
        q_norm, k_norm = (np.linalg.norm(x, axis=-1).max() for x in (self.q, self.k))
        # A logit's absolute error is its weight's relative error.
        amplified = magnitude * (1 + q_norm * k_norm / math.sqrt(head_dim))
        return within_rounding(
            result, expected, terms=head_dim, magnitude=amplified, narrowed=magnitude
        )


def _dense(inputs: Inputs, arrays: Arrays, causal: bool, padded: bool) -> Verdict:
    tokens = token_count(inputs)
    x = Operands(inputs, arrays, tokens)
    lengths = np.array([tokens * 5 // 7], np.int32) if padded else None
    q, k, v = x.on_device
    key_lengths = None if lengths is None else arrays.put(lengths)
    result = attention.dense(q, k, v, causal=causal, key_lengths=key_lengths)
    exact = reference.attention.dense(
        x.q, x.k, x.v_and_magnitude, causal=causal, key_lengths=lengths
    )
    return x.judge(result, exact.out)


def _block_sparse(inputs: Inputs, arrays: Arrays, block_size: int, causal: bool) -> Verdict:
    tokens = token_count(inputs)
    x = Operands(inputs, arrays, tokens)
    blocks = -(-tokens // block_size)
    block_mask = np.random.default_rng(0).random((1, x.q.shape[2], blocks, blocks)) < 0.3
    block_mask |= np.eye(blocks, dtype=np.bool_)
    q, k, v = x.on_device
    result = attention.block_sparse(
        q, k, v, arrays.put(block_mask), block_size=block_size, causal=causal
    )
    exact = reference.attention.block_sparse(
        x.q, x.k, x.v_and_magnitude, block_mask, block_size=block_size, causal=causal
    )
    return x.judge(result, exact.out)


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    dense, sparse = partial(_dense, inputs, arrays), partial(_block_sparse, inputs, arrays)
    yield Check("attention.dense", "causal", partial(dense, causal=True, padded=False))
    yield Check("attention.dense", "padded keys", partial(dense, causal=False, padded=True))
    yield Check("attention.block_sparse", "blocks of 128", partial(sparse, 128, causal=False))
    yield Check("attention.block_sparse", "blocks of 64, causal", partial(sparse, 64, causal=True))
