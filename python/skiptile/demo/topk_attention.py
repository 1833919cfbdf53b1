"""Demo checks for top-k block attention: prefill, its steps, and paged decode."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference, topk
from .arrays import Arrays, to_float64
from .attention import Operands, token_count
from .check import Check, Verdict, bit_exact, first_failure, within_rounding
from .inputs import Inputs

_MAX_GROUP = 64
_MAX_HEAD_DIM = 128
_BLOCK = 32
_PAGE_SIZE = 16
_NEW_TOKENS = 4


def within_limits(inputs: Inputs) -> Inputs:
    """As many channels, and as many heads of a group, as the operations take."""
    head_dim = min(inputs.q.shape[2] // 8 * 8, _MAX_HEAD_DIM)
    q, k, v = (x[..., :head_dim] for x in (inputs.q, inputs.k, inputs.v))
    if q.shape[1] > _MAX_GROUP * k.shape[1]:
        q, k, v = q[:, :_MAX_GROUP], k[:, :1], v[:, :1]
    return replace(inputs, q=q, k=k, v=v)


class _Layer:
    """One sequence, and what the reference makes of it. A quarter of the blocks is chosen."""

    def __init__(self, inputs: Inputs, arrays: Arrays) -> None:
        self.arrays, self.tokens = arrays, token_count(inputs)
        chosen = max(self.tokens // _BLOCK // 4, 1)
        self.config = config = topk.Config(16, 8, _BLOCK, chosen, int(chosen > 2), local_blocks=1)
        self.operands = x = Operands(inputs, arrays, self.tokens)
        self.q, self.k, self.v = (tensor[0] for tensor in x.on_device)

        # A mean may round either way, so the later steps start from the library's own.
        self.compressed = to_float64(topk.compress_keys(self.k, config)[0])
        scores = reference.topk.selection_scores(
            x.q[0], x.k[0], config, compressed=(self.compressed, [0, len(self.compressed)])
        )
        self.blocks = reference.topk.choose(scores, chosen)
        norms = [np.linalg.norm(vectors, axis=-1).max() for vectors in (x.q, self.compressed)]
        largest_logit = math.prod(norms) / math.sqrt(x.q.shape[3])
        self.close_calls = reference.topk.close_calls(scores, chosen, largest_logit)
        self.exact = reference.topk.attend(
            x.q[0], x.k[0], x.v_and_magnitude[0], self.blocks, config
        ).out

    def judge(
        self, result: Any, rows: NDArray[np.int64], exact: NDArray[np.float64] | None = None
    ) -> Verdict:
        """Where rounding may change the choice of blocks, any finite result passes."""
        group = self.exact.shape[1] // len(self.blocks)
        unsure = np.moveaxis(self.close_calls.repeat(group, axis=0)[:, rows], 0, -1)
        expected, magnitude = np.split((self.exact if exact is None else exact)[rows], 2, axis=-1)
        expected[unsure] = np.nan_to_num(to_float64(result)[unsure])
        return self.operands.judge(result, np.concatenate([expected, magnitude], axis=-1))

    def judge_means(self, result: Any, expected: NDArray[np.float64]) -> Verdict:
        largest = np.abs(self.operands.k).max()
        return within_rounding(result, expected, terms=self.config.kernel, magnitude=largest)

    def paged(self) -> tuple[list[NDArray[np.float64]], NDArray[np.int32], NDArray[np.int32]]:
        """A cache, its table and lengths: the sequence and a prefix, which share shuffled pages."""
        config, pages = self.config, -(-self.tokens // _PAGE_SIZE)
        order = np.random.default_rng(0).permutation(pages).astype(np.int32)

        def in_pages(rows: NDArray[np.float64], first: int, size: int) -> NDArray[np.float64]:
            padded = np.pad(rows, [(first, pages * size - first - len(rows)), (0, 0), (0, 0)])
            return padded.reshape(pages, size, *rows.shape[1:])[np.argsort(order)]

        k, v = (in_pages(x[0], 0, _PAGE_SIZE) for x in (self.operands.k, self.operands.v))
        first_slot = (config.kernel - 1) // config.stride
        compressed = in_pages(self.compressed, first_slot, _PAGE_SIZE // config.stride)
        lengths = np.array([self.tokens * 5 // 7, self.tokens], np.int32)
        return [k, v, compressed], np.stack([order, order]), lengths


def _compress_keys(layer: _Layer) -> Verdict:
    keys, offsets = topk.compress_keys(layer.k, layer.config)
    expected, expected_offsets = reference.topk.compress_keys(layer.operands.k[0], layer.config)
    return first_failure(layer.judge_means(keys, expected), bit_exact(offsets, expected_offsets))


def _same_blocks(result: Any, expected: NDArray[Any]) -> Verdict:
    verdict = bit_exact(result, expected)
    return replace(verdict, detail="same blocks") if verdict.passed else verdict


def _select(layer: _Layer) -> Verdict:
    result = topk.select(layer.q, layer.k, layer.config)
    expected = np.where(layer.close_calls[..., None], to_float64(result), layer.blocks)
    return _same_blocks(result, expected)


def _attend(layer: _Layer) -> Verdict:
    result = topk.attend(layer.q, layer.k, layer.v, layer.arrays.put(layer.blocks), layer.config)
    return layer.operands.judge(result, layer.exact)


def _attention(layer: _Layer, share: int) -> Verdict:
    first = layer.tokens - layer.tokens // share
    result = topk.attention(layer.q[first:], layer.k, layer.v, layer.config)
    return layer.judge(result, np.arange(first, layer.tokens))


def _update_compressed(layer: _Layer) -> Verdict:
    (k, v, compressed), table, lengths = layer.paged()
    stale = k, v, np.zeros_like(compressed)
    # The second sequence takes over where the shared prefix ends.
    indices = table, np.array([0, lengths[0]], np.int32), lengths
    cache = topk.PagedCache(*map(layer.arrays.put, stale))
    page_table, starts, ends = map(layer.arrays.put, indices)
    topk.update_compressed_(cache, page_table, starts, ends, layer.config)
    expected = reference.topk.update_compressed(stale, *indices, layer.config)
    return layer.judge_means(cache.compressed, expected)


def _decode(layer: _Layer) -> Verdict:
    pages, table, lengths = layer.paged()
    put = layer.arrays.put
    rows = lengths[:, None] + np.arange(-_NEW_TOKENS, 0)
    q, cache = put(layer.operands.q[0, rows]), topk.PagedCache(*map(put, pages))
    return layer.judge(topk.decode(q, cache, put(table), put(lengths), layer.config), rows)


def _nsa(layer: _Layer) -> Verdict:
    """The compressed keys serve as values too."""
    x, put, window = layer.operands, layer.arrays.put, 2 * _BLOCK
    compressed = put(layer.compressed)
    gates = np.random.default_rng(0).integers(5, size=(*x.q.shape[1:3], 3)) / 4
    own = layer.q, layer.k, layer.v, compressed, compressed, put(gates)
    result = topk.nsa(*own, layer.config, window=window)
    values = np.concatenate([layer.compressed, np.abs(layer.compressed)], axis=-1)
    exact = x.q[0], x.k[0], x.v_and_magnitude[0], layer.compressed, values
    branches = reference.nsa.branches(*exact, layer.config, window=window)
    return layer.judge(result, np.arange(layer.tokens), (branches * gates[..., None]).sum(axis=2))


def _select_indexed(layer: _Layer, preset: topk.Config) -> Verdict:
    """The signs of q and k make an indexer whose scores are exact."""
    config = replace(preset, block=min(preset.block, _BLOCK), topk=layer.config.topk)
    x, runs = layer.operands, layer.tokens // config.stride
    q, k = np.sign(x.q[0, :, :4]), np.sign(x.k[0, :runs, :1])
    result = topk.select_indexed(layer.arrays.put(q), layer.arrays.put(k), config)
    return _same_blocks(result, reference.indexed.select(q, k, config, layer.tokens))


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    layer = functools.cache(lambda: _Layer(within_limits(inputs), arrays))
    yield Check("topk.compress_keys", "windows of 16", lambda: _compress_keys(layer()))
    yield Check("topk.select", "a quarter of the blocks", lambda: _select(layer()))
    yield Check("topk.attend", "the reference's blocks", lambda: _attend(layer()))
    yield Check("topk.attention", "whole prefill", lambda: _attention(layer(), share=1))
    yield Check("topk.attention", "last chunk", lambda: _attention(layer(), share=7))
    yield Check("topk.update_compressed_", "shared pages", lambda: _update_compressed(layer()))
    yield Check("topk.decode", f"{_NEW_TOKENS} new tokens", lambda: _decode(layer()))
    yield Check("topk.nsa", "three branches", lambda: _nsa(layer()))
    minimax, qwen = topk.Config.minimax_m3(), topk.Config.qwen4()
    yield Check("topk.select_indexed", "by logits", lambda: _select_indexed(layer(), minimax))
    yield Check("topk.select_indexed", "by ReLUs", lambda: _select_indexed(layer(), qwen))
