"""One step on several layers' data, as in a model, so that none is read from the cache."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .case import Call

Layer = TypeVar("Layer")


def in_rotation(
    device: str, step: Callable[[Layer], object], layers: Sequence[Layer], rounds: int = 1
) -> Call:
    """`step` on each layer; on a GPU, as the replay of a graph that the first call captures."""

    def steps() -> list[object]:
        for layer in [*layers] * (rounds - 1):
            step(layer)
        return [step(layer) for layer in layers]

    @functools.cache
    def capture() -> tuple[torch.cuda.CUDAGraph, list[object]]:
        for layer in layers:
            step(layer)  # a call that prepares something, or cannot run, does so outside the graph
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, steps()

    def replay() -> list[object]:
        graph, results = capture()
        graph.replay()
        return results

    return replay if device == "cuda" else steps
