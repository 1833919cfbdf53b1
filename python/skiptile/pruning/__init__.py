"""Writes a causal language model as a 2:4 checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .._tools.errors import UsageError
from ..sparse24._checkpoint import load
from ..sparse24._convert import Report
from . import blockwise, model_folder, output, passes, samples, source, text, weights
from .blocks import Chain
from .progress import Track

_DEFAULT_WINDOW = 2048
_REFIT_WINDOW = 256  # each is a step of the optimiser, and many small steps fit better
_SAMPLES_WITHOUT_TEXT = 65_536


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    before: int
    after: int
    unchanged: int  # the part of both that stays dense


@dataclass(frozen=True)
class Recipe:
    method: str
    calibration_file: Path | None = None
    # For sparsegpt:
    samples: int | None = None  # tokens that the model writes; by default, as many as the file has
    epochs: int = 0  # how often the refit reads all the calibration text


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
        self._name, self._folder, self._device, self._track = name, folder, device, track
        config = source.read_config(folder)
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.window = _choose_window(window, limit)
        self._refit_window = window or min(_REFIT_WINDOW, self.window)
        self.tokens = text.tokenize(texts, self._tokenizer) if texts else {}

        self._model, self._fp8_weights = source.read_model(folder, config)
        self._layers = weights.layer_obstacles(self._model, skip)
        # These stay on the CPU, in the checkpoint's dtype, whatever the model then runs in.
        self._dense = weights.distinct_tensors(self._model)
        self._dtype: torch.dtype = self._model.dtype

    @cached_property
    def _tokenizer(self) -> Any:
        return source.read_tokenizer(self._name)

    def _require_layers(self, report: Report) -> None:
        if not report.converted:
            raise UsageError(f"{self._name}: nothing to write. {report}".replace("\n", " "))

    def _prune_by_rank(self, recipe: Recipe) -> tuple[dict[str, torch.Tensor], Report]:
        norms = None
        if recipe.calibration_file:
            windows = self.tokens[recipe.calibration_file].split(self.window)
            passes.prepare(self._model, self._device)
            norms = passes.input_norms(self._model, self._layers, windows, self._track)
        return weights.compress_layers(
            self._dense, self._fp8_weights, self._layers, recipe.method, norms, self._track
        )

    def _calibration_windows(self, recipe: Recipe) -> list[torch.Tensor]:
        texts = [self.tokens[recipe.calibration_file]] if recipe.calibration_file else []
        count = recipe.samples
        if count is None:
            count = len(texts[0]) if texts else _SAMPLES_WITHOUT_TEXT
        if count:
            start = samples.first_token(self._tokenizer)
            with passes.visiting(self._model, self._device):
                texts.append(
                    samples.draw(self._model, start, count, self._refit_window, self._track)
                )
        return [window for tokens in texts for window in tokens.split(self._refit_window)]

    def _prune_by_blocks(self, recipe: Recipe) -> tuple[dict[str, torch.Tensor], Report]:
        for stored in self._fp8_weights.values():
            problem = "is fp8, but --method sparsegpt needs weights of 16 or 32 bits"
            raise UsageError(str(stored.error(problem)))
        free = [name for name, obstacle in self._layers.items() if not obstacle]
        self._require_layers(Report(free, {k: why for k, why in self._layers.items() if why}))
        chain = Chain(self._model, free)
        inside = tuple(f"{name}." for name in chain.blocks)
        outside = {name: "it is in no block" for name in free if not name.startswith(inside)}
        torch.manual_seed(0)  # for the samples, and the order in which the refit reads the text
        changed = blockwise.prune(
            self._model,
            chain,
            free,
            self._calibration_windows(recipe),
            epochs=recipe.epochs,
            dtype=self._dtype,
            device=self._device,
            track=self._track,
        )
        return weights.compress_changed(self._dense, changed, self._layers | outside)

    def write(self, path: Path, recipe: Recipe, *, as_folder: bool) -> tuple[Report, Sizes]:
        files: dict[str, bytes] = {}
        if as_folder:  # read first, so that a bad one costs no work
            files |= model_folder.tokenizer_files(self._tokenizer)
            files |= model_folder.generation_file(self._model, self._folder)
        prune = self._prune_by_blocks if recipe.method == "sparsegpt" else self._prune_by_rank
        tensors, report = prune(recipe)
        self._require_layers(report)
        if as_folder:  # the config goes last: without it, nothing takes the folder for a model
            files |= model_folder.config_file(
                self._model, self._dtype, report.converted, self._name, recipe.method
            )
            output.write_folder(path, tensors, files, self._track)
        else:
            output.write(path, tensors, self._track)
        unchanged = {name: tensor for name, tensor in tensors.items() if name in self._dense}
        return report, Sizes(_bytes(self._dense), _bytes(tensors), _bytes(unchanged))

    def perplexities(self, checkpoint: Path, eval_file: Path) -> tuple[float, float]:
        """Before and after the model loads `checkpoint`, which it then keeps."""
        windows = self.tokens[eval_file].split(self.window)
        passes.prepare(self._model, self._device)
        dense = passes.perplexity(self._model, windows, "Perplexity before", self._track)
        try:
            load(self._model, checkpoint)
        except ValueError as error:  # such as fp8 on a GPU that lacks it
            raise UsageError(f"cannot evaluate with --device {self._device}: {error}") from None
        return dense, passes.perplexity(self._model, windows, "Perplexity after", self._track)
