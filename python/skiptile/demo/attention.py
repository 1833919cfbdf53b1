"""Demo checks for skiptile.attention, and what the video checks share with them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import attention, reference
from .arrays import Arrays, to_float64
from .check import Check, Verdict, first_failure, within_rounding, within_share
from .inputs import Inputs

_MAX_PAIRS = 8_000_000  # of a query and a key, in all heads; the reference sets the limit
_MAX_HEAD_DIM = 256
_PAGE_SIZE = 4
_MOST_INT8_ERROR = 0.08  # twice that on noise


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


def _in_8_bits(inputs: Inputs, arrays: Arrays) -> Verdict:
    x = Operands(inputs, arrays, token_count(inputs))
    q, k, v = x.on_device
    exact = reference.attention.dense(x.q, x.k, x.v).out
    return within_share(attention.dense(q, k, v, precision="int8"), exact, _MOST_INT8_ERROR)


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


def _varlen(inputs: Inputs, arrays: Arrays) -> Verdict:
    tokens = token_count(inputs)
    x = Operands(inputs, arrays, tokens)
    offsets = np.array([0, 1, 1, tokens // 3, tokens], np.int32)
    q, k, v = (each[0] for each in x.on_device)
    on_device, longest, window = arrays.put(offsets), tokens - tokens // 3, (tokens // 4, 0)
    result = attention.varlen(q, k, v, on_device, on_device, longest, longest, window=window)
    exact = reference.attention.varlen(
        x.q[0], x.k[0], x.v_and_magnitude[0], offsets, offsets, window=window
    )
    return x.judge(result, exact.out)


def _paged(inputs: Inputs, arrays: Arrays) -> Verdict:
    pages = token_count(inputs) // _PAGE_SIZE
    x = Operands(inputs, arrays, pages * _PAGE_SIZE)
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)[None]
    lengths = np.array([pages * _PAGE_SIZE - 1], np.int32)

    def arguments(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
        k_pages, v_pages = (each.reshape(pages, _PAGE_SIZE, *each.shape[2:]) for each in (k, v))
        return q[:, -3:], k_pages, v_pages

    result = attention.paged(*arguments(*x.on_device), arrays.put(table), arrays.put(lengths))
    exact = reference.attention.paged(*arguments(x.q, x.k, x.v_and_magnitude), table, lengths)
    return x.judge(result, exact.out)


def _merge(inputs: Inputs, arrays: Arrays) -> Verdict:
    """Any two tensors of one shape can stand for partial results."""
    x = Operands(inputs, arrays, token_count(inputs))
    _, tokens, heads, _ = x.k.shape
    lses = np.random.default_rng(0).standard_normal((2, 1, heads, tokens), np.float32)
    out, lse = attention.merge(x.on_device[1:], [arrays.put(each, "float32") for each in lses])
    exact = reference.attention.merge([x.k, x.v], list(lses))
    return first_failure(
        within_rounding(out, exact.out, terms=2, magnitude=np.abs(x.k) + np.abs(x.v)),
        within_rounding(lse, exact.lse, terms=2, magnitude=1 + np.abs(lses).max(axis=0)),
    )


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    dense, sparse = partial(_dense, inputs, arrays), partial(_block_sparse, inputs, arrays)
    yield Check("attention.dense", "causal", partial(dense, causal=True, padded=False))
    yield Check("attention.dense", "padded keys", partial(dense, causal=False, padded=True))
    yield Check("attention.dense", "in 8 bits", partial(_in_8_bits, inputs, arrays))
    yield Check("attention.block_sparse", "blocks of 128", partial(sparse, 128, causal=False))
    yield Check("attention.block_sparse", "blocks of 64, causal", partial(sparse, 64, causal=True))
    yield Check("attention.varlen", "four sequences, a window", partial(_varlen, inputs, arrays))
    yield Check("attention.paged", "shuffled pages", partial(_paged, inputs, arrays))
    yield Check("attention.merge", "two results", partial(_merge, inputs, arrays))
