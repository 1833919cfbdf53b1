"""The state of one `enable_adaptive_attention`, which decides and records each layer's calls.

torch.compile never traces this file. Graphs reach it through the opaque operations of _operations.
"""

import itertools
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._checks import Precision
from ...compat._sdpa import attend_heads_first
from .. import _adaptive
from .._precision import precision_for
from .._report import Tally, reasons_in_words
from ._steps import StepCounter, Timesteps

OPERATION = "diffusers.enable_adaptive_attention"
_runs: "weakref.WeakValueDictionary[int, Run]" = weakref.WeakValueDictionary()
_run_numbers = itertools.count()


def _boxed(number: int) -> Tensor:
    """In a tensor, so that torch.compile does not make a graph for each value."""
    with torch.inference_mode(False):  # an inference tensor could not be updated outside it
        return torch.full((1,), number, dtype=torch.int64, device="cpu")


@dataclass(eq=False)
class Layer:
    run: "Run"
    handle: Tensor
    model_name: str
    tally: Tally = field(default_factory=Tally)
    depth: int | None = None  # among its model's layers that attend over long sequences


@dataclass
class _Video:
    """What the present video has shown of whether anything is sparse."""

    exact: Counter[str] = field(default_factory=Counter)
    has_sparse_layer: bool = False
    densities: list[Tensor] = field(default_factory=list)
    is_judged: bool = False


class Run:
    """One serves all of a pipeline's models, since a second one takes over in mid-video."""

    def __init__(
        self, budget: _adaptive.Budget, dense_steps: int | float, dense_layers: int, pipeline: Any
    ) -> None:
        self.reads_timesteps = bool(dense_steps)
        self._budget = budget
        self._steps = StepCounter(dense_steps)
        self._dense_layers = dense_layers
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)
        self._scheduled: object = None
        self._layers: list[Layer] = []
        self._depths: Counter[str] = Counter()
        self._video = _Video()
        self._warned: set[str] = set()
        self._register()

    def _register(self) -> None:
        number = next(_run_numbers)
        _runs[number], self.handle = self, _boxed(number)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_pipeline": None}  # a copy of the model belongs to no pipeline

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._register()

    @staticmethod
    def of(handle: Tensor) -> "Run":
        return _runs[int(handle)]

    def add_layer(self, model_name: str) -> Layer:
        self._layers.append(Layer(self, _boxed(len(self._layers)), model_name))
        return self._layers[-1]

    def _warn_once(self, topic: str, message: str) -> None:
        """At a density of 1 no sparsity was asked for, so only 8 bits can be missed."""
        if topic not in self._warned and (self._budget.density != 1 or topic == "precision"):
            self._warned.add(topic)
            warnings.warn(f"{OPERATION}: {message}", stacklevel=2)

    def begin_call(self, timestep: Tensor | None) -> None:
        pipeline = self._pipeline and self._pipeline()
        scheduler = getattr(pipeline, "scheduler", None)
        scheduled = getattr(scheduler, "timesteps", None)
        if scheduled is not self._scheduled:  # a pipeline sets them anew for each video
            self._scheduled, self._video = scheduled, _Video()
            self._steps.restart()
        if timestep is None:
            return
        video_steps = getattr(pipeline, "num_timesteps", None) or getattr(
            scheduler, "num_inference_steps", None
        )
        timesteps = Timesteps(*torch.stack(timestep.aminmax()).tolist())  # waits for the GPU
        if cause := self._steps.count_call(timesteps, video_steps or 0):
            self._warn_once(
                "steps",
                f"dense_steps is {self._steps.dense_steps}, but {cause}, so it runs at a density "
                "of 1; lower dense_steps",
            )
        if self._steps.is_first_call:
            self._video = _Video()

    def end_call(self) -> None:
        """Judges a video by its first call, which no step cache shortens, and first sparse one."""
        video = self._video
        if video.is_judged:
            return
        if not video.has_sparse_layer:
            video.is_judged = True
            calls = reasons_in_words(video.exact) or "none called scaled_dot_product_attention"
            self._warn_once(
                "layers", f"no layer can be sparse ({calls}), so the model runs at a density of 1"
            )
            if self._budget.is_rounding_alone and not self._depths:
                self._warn_once("precision", f"no layer can run in 8 bits ({calls})")
        elif video.densities:
            video.is_judged = True
            if all(density.min() == 1 for density in video.densities):
                self._warn_once(
                    "density",
                    "every layer chose a density of 1, as it does under a tolerance when the "
                    "sequence is short or nothing can be skipped; raise tolerance or give density",
                )

    def note_exact(self, layer_handle: Tensor, reason: str, precision: Precision = None) -> None:
        self._layers[int(layer_handle)].tally.add_dense(reason, precision)
        self._video.exact[reason] += 1

    def _reason_to_be_dense(self, layer: Layer, padding: _adaptive.Padding | None) -> str | None:
        if self.reads_timesteps and self._steps.step < 0:
            raise RuntimeError(
                f"{OPERATION}: a layer ran before the model got a timestep; call the model "
                "itself, not its forward method or a block, or pass dense_steps=0"
            )
        if layer.depth is None:
            layer.depth = self._depths[layer.model_name]
            self._depths[layer.model_name] += 1
        if padding is None:
            return "mask"
        if layer.depth < self._dense_layers:
            return "dense_layers"
        self._video.has_sparse_layer = True
        if self._steps.is_dense:
            return "dense_steps"
        return "unmeasured" if self._budget.is_rounding_alone and layer.tally.has_measured else None

    def attend(
        self,
        layer_handle: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
    ) -> Tensor:
        layer = self._layers[int(layer_handle)]
        padding = _adaptive.padding_of(mask, k.shape[2])
        precision = precision_for(self._budget.dense_precision, q.shape[2], k.shape[2])
        if reason := self._reason_to_be_dense(layer, padding):
            self.note_exact(layer_handle, reason, precision)
        if padding is None:
            return attend_heads_first(
                OPERATION, q, k, v, mask, q.shape[:2], scale=scale, precision=precision
            )[0]
        if reason:
            return _adaptive.attend_densely(OPERATION, q, k, v, padding, precision, scale)
        out, report = _adaptive.attend(q, k, v, padding, self._budget, scale)
        layer.tally.add(report)
        if not self._video.is_judged and len(self._video.densities) < len(self._layers):
            self._video.densities.append(torch.as_tensor(report.density))
        return out
