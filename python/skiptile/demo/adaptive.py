"""The demo's checks for skiptile.adaptive."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import adaptive, reference
from .arrays import Arrays, to_float64
from .attention import Operands
from .check import Check, Verdict, bit_exact
from .inputs import Inputs

_QUERIES, _KEYS = 16, 2048
_PAGES, _PAGE_SIZE, _LENGTH = 5, 64, 250  # the last page is spare


def _two_kinds_of_keys(inputs: Inputs, arrays: Arrays) -> Verdict:
    """Once regrouping has parted the two kinds, every summary is exact, and so is the result."""
    kinds = np.random.default_rng(0).permutation(_KEYS) % 2
    values = inputs.v[np.arange(_KEYS) % len(inputs.v)]
    repeated = replace(inputs, q=inputs.q[:_QUERIES], k=inputs.k[kinds], v=values)
    x = Operands(repeated, arrays, _KEYS)
    q, k, v = x.on_device
    exact = reference.attention.dense(x.q, x.k, x.v_and_magnitude)
    return x.judge(adaptive.attention(q, k, v, density=0.1), exact.out)


class _Cache:
    """The first kv head of the inputs, repeated to fill some pages."""

    def __init__(self, inputs: Inputs, arrays: Arrays) -> None:
        tokens = np.arange(_PAGES * _PAGE_SIZE) % len(inputs.k)
        one_head = replace(
            inputs, q=inputs.q[:1, :1], k=inputs.k[tokens, :1], v=inputs.v[tokens, :1]
        )
        self.x, self._arrays = Operands(one_head, arrays, len(tokens)), arrays
        k, v = (each.reshape(_PAGES, _PAGE_SIZE, 1, -1) for each in self.x.on_device[1:])
        self.pages = adaptive.PagedCache(k, v, adaptive.new_sketch(k))
        self.pages.sketch[...] = 0
        self.table = arrays.put(np.arange(_PAGES - 1, dtype=np.int32)[None])

    def index(self, value: int) -> Any:
        return self._arrays.put(np.array([value], np.int32))

    def update(self, start: int, length: int) -> None:
        adaptive.update_sketch_(self.pages, self.table, self.index(start), self.index(length))


def _new_sketch(inputs: Inputs, arrays: Arrays) -> Verdict:
    return bit_exact(arrays.put(np.array(_Cache(inputs, arrays).pages.sketch.shape[:1])), [_PAGES])


def _update_sketch(inputs: Inputs, arrays: Arrays) -> Verdict:
    at_once, in_steps = _Cache(inputs, arrays), _Cache(inputs, arrays)
    at_once.update(0, _LENGTH)
    expected = to_float64(at_once.pages.sketch)
    expected[-1] = 0
    for start, length in (0, 140), (100, _LENGTH):
        in_steps.update(start, length)
    return bit_exact(in_steps.pages.sketch, expected)


def _decode(inputs: Inputs, arrays: Arrays) -> Verdict:
    """The first 16 keys, the last 128, and the best other 16. Rounding may part a near tie."""
    cache = _Cache(inputs, arrays)
    cache.update(0, _LENGTH)
    x, runs = cache.x, np.arange(_LENGTH) // 16
    result = adaptive.decode(
        x.on_device[0], cache.pages, cache.table, cache.index(_LENGTH), keys=176
    )
    k, v = x.k[:, :_LENGTH], x.v_and_magnitude[:, :_LENGTH]
    first_recent = (_LENGTH - 128) // 16
    scores = reference.adaptive.decode_scores(x.q[0], k[0], True)[0, 1:first_recent]
    verdicts = []
    for best in 1 + np.flatnonzero(scores >= 0.9 * scores.max()):
        mask = (runs == 0) | (runs == best) | (runs >= first_recent)
        verdicts.append(x.judge(result, reference.attention.dense(x.q, k, v, mask=mask).out))
    return max(verdicts, key=lambda verdict: verdict.passed)


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    for operation, variant, check in (
        ("attention", "density 0.1, two kinds of keys", _two_kinds_of_keys),
        ("new_sketch", "a row for each page", _new_sketch),
        ("update_sketch_", "after a roll-back", _update_sketch),
        ("decode", f"176 of {_LENGTH} keys", _decode),
    ):
        yield Check(f"adaptive.{operation}", variant, partial(check, inputs, arrays))
