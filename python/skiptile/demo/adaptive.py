"""The demo's check for skiptile.adaptive."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from .. import adaptive, reference
from .arrays import Arrays
from .attention import Operands
from .check import Check, Verdict
from .inputs import Inputs

_QUERIES, _KEYS = 16, 2048


def _two_kinds_of_keys(inputs: Inputs, arrays: Arrays) -> Verdict:
    """Once regrouping has parted the two kinds, every summary is exact, and so is the result."""
    kinds = np.random.default_rng(0).permutation(_KEYS) % 2
    values = inputs.v[np.arange(_KEYS) % len(inputs.v)]
    repeated = replace(inputs, q=inputs.q[:_QUERIES], k=inputs.k[kinds], v=values)
    x = Operands(repeated, arrays, _KEYS)
    q, k, v = x.on_device
    exact = reference.attention.dense(x.q, x.k, x.v_and_magnitude)
    return x.judge(adaptive.attention(q, k, v, density=0.1), exact.out)


def checks(inputs: Inputs, arrays: Arrays) -> Iterator[Check]:
    check = partial(_two_kinds_of_keys, inputs, arrays)
    yield Check("adaptive.attention", "density 0.1, two kinds of keys", check)
