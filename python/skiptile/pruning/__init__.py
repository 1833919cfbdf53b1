"""Writes a causal language model as a 2:4 checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .._tools.errors import UsageError
from ..sparse24._checkpoint import load
from ..sparse24._convert import Report
from . import output, passes, source, text, weights
from .progress import Track

_DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    before: int
    after: int
    unchanged: int  # the part of both that stays dense


def _bytes(tensors: dict[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _choose_window(requested: int | None, limit: int | None) -> int:
    if requested is None:
        return min(_DEFAULT_WINDOW, limit or _DEFAULT_WINDOW)
    if requested < 2:
        raise UsageError(f"--window is {requested}, but must be at least 2")
    if limit and requested > limit:
        raise UsageError(f"--window is {requested}, but the model reads at most {limit} tokens")
    return requested


class Pruner:
    """A model read from `folder`, and its `texts` as tokens."""

    def __init__(
        self,
        name: str,
        folder: Path,
        texts: dict[Path, str],
        *,
        window: int | None,
        skip: Sequence[str],
        device: str,
        track: Track,
    ) -> None:
        self._name, self._device, self._track = name, device, track
        config = source.read_config(folder)
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.window = _choose_window(window, limit)
        self.tokens = text.tokenize(texts, source.read_tokenizer(name)) if texts else {}

        self._model, self._fp8_weights = source.read_model(folder, config)
        self._layers = weights.layer_obstacles(self._model, skip)
        # These stay on the CPU, in the checkpoint's dtype, whatever the model then runs in.
        self._dense = weights.distinct_tensors(self._model)
        if self.tokens:
            passes.prepare(self._model, device)

    def write(self, path: Path, method: str, calibration_file: Path | None) -> tuple[Report, Sizes]:
        norms = None
        if calibration_file:
            windows = self.tokens[calibration_file].split(self.window)
            norms = passes.input_norms(self._model, self._layers, windows, self._track)
        tensors, report = weights.compress_layers(
            self._dense, self._fp8_weights, self._layers, method, norms, self._track
        )
        if not report.converted:
            raise UsageError(f"{self._name}: nothing to write. {report}".replace("\n", " "))
        output.write(path, tensors, self._track)
        unchanged = {name: tensor for name, tensor in tensors.items() if name in self._dense}
        return report, Sizes(_bytes(self._dense), _bytes(tensors), _bytes(unchanged))

    def perplexities(self, checkpoint: Path, eval_file: Path) -> tuple[float, float]:
        """Before and after the model loads `checkpoint`, which it then keeps."""
        windows = self.tokens[eval_file].split(self.window)
        dense = passes.perplexity(self._model, windows, "Perplexity before", self._track)
        try:
            load(self._model, checkpoint)
        except ValueError as error:  # such as fp8 on a GPU that lacks it
            raise UsageError(f"cannot evaluate with --device {self._device}: {error}") from None
        return dense, passes.perplexity(self._model, windows, "Perplexity after", self._track)
