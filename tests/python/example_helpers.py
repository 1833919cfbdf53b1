"""Runs the example calls on tensors."""

import pytest
from example_calls import EXAMPLES, assert_matches
from helpers import assert_same_bits, random_bits, to_numpy, to_torch

import skiptile.compat  # noqa: F401  (registers the drop-ins' operations)


def each_example(where=lambda example: True, *, also=()):
    chosen = [example for example in (*EXAMPLES, *also) if where(example)]
    return pytest.mark.parametrize("example", chosen, ids=lambda example: example.name)


def tensors(arrays, device):
    return {name: to_torch(array, device) for name, array in arrays.items()}


def assert_results(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_matches(to_numpy(result), wanted)


def assert_unchanged(arguments, arrays):
    for name, array in arrays.items():
        assert_same_bits(arguments[name], array)


def with_outputs(example, arrays):
    """`arrays`, plus noise for what `out=` takes; and the names of all that the call writes."""
    if not example.takes_out:
        return arrays, example.in_place
    results = [to_numpy(result) for result in example.run(arrays)]
    names = ("out",) if len(results) == 1 else ("values", "meta")
    noise = [random_bits(result.shape, result.dtype.name) for result in results]
    return {**arrays, **dict(zip(names, noise, strict=True))}, names


def run_with_outputs(example, arguments):
    """Run on arguments from `with_outputs`."""
    if example.name == "compress":
        pair = arguments["values"], arguments["meta"]
        return example.run({"weight": arguments["weight"], "out": pair})
    return example.run(arguments)
