"""`skiptile prune`: checks the options, and prints what pruning did."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .._tools import devices
from ..pruning import Pruner, Recipe, Sizes, source
from . import destination, terminal
from .errors import UsageError
from .progress import track
from .text_file import read_text

_DEFAULT_EPOCHS = 4
_MOST_SAMPLES = 2**24  # their hidden states would fill 77 GB even in SmolLM2-135M
_DAMAGE = {
    "magnitude": "--method magnitude wrecks a language model",
    "wanda": "--method wanda badly hurts a language model, and a small one most",
}


def _recipe(
    method: str, calibration_file: Path | None, samples: int | None, epochs: int | None
) -> Recipe:
    if method != "sparsegpt":
        if method == "wanda" and calibration_file is None:
            raise UsageError("--method wanda needs --calibration TEXT_FILE")
        if method != "wanda" and calibration_file is not None:
            raise UsageError(
                f"--calibration is for --method wanda or sparsegpt, but the method is {method}"
            )
        for flag, value in (("--samples", samples), ("--epochs", epochs)):
            if value is not None:
                raise UsageError(f"{flag} is for --method sparsegpt, but the method is {method}")
        return Recipe(method, calibration_file)
    epochs = _DEFAULT_EPOCHS if epochs is None else epochs
    if samples is not None and not 0 <= samples <= _MOST_SAMPLES:
        raise UsageError(f"--samples is {samples}, but must be from 0 to {_MOST_SAMPLES}")
    if epochs < 0:
        raise UsageError(f"--epochs is {epochs}, but must be at least 0")
    if samples == 0 and calibration_file is None:
        raise UsageError("--samples 0 needs --calibration TEXT_FILE")
    return Recipe(method, calibration_file, samples, epochs)


def _warn(message: str) -> None:
    print(f"skiptile prune: warning: {message}", file=sys.stderr)


def _check_folder(path: Path) -> None:
    exists = os.path.lexists(path)
    home = path if exists else path.parent
    if not os.path.isdir(home) or not os.access(home, os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot write {path}: name an empty folder, or a new one in a writable folder"
        )
    try:
        if exists and any(path.iterdir()):
            raise UsageError(f"cannot write {path}: the folder is not empty")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if exists and not path.stat().st_mode & 0o222:  # root may write anything
        raise UsageError(f"cannot write {path}: it is write-protected")


def _check_outside(path: Path, model_folder: Path) -> None:
    # Even under a new name, it could be read in place of the model's own weights.
    if path.parent.samefile(model_folder):
        raise UsageError(f"cannot write {path}: name a file outside the model's folder")
    # Its files may be links, as in Hugging Face's cache.
    destination.check(path, model_folder.iterdir(), replaced=True)


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count / 1000:.2f} kB"


def _print_sizes(sizes: Sizes) -> None:
    table = terminal.table("", "Dense", "Written", "Ratio", numeric=("Dense", "Written", "Ratio"))
    for label, old, new in (
        ("2:4 weights", sizes.before - sizes.unchanged, sizes.after - sizes.unchanged),
        ("Other tensors", sizes.unchanged, sizes.unchanged),
        ("Total", sizes.before, sizes.after),
    ):
        table.add_row(label, _size(old), _size(new), f"{new / old:.0%}")
    terminal.console().print(table)


def run(
    model_name: str,
    output_name: str | Path,
    *,
    method: str,
    calibration_file: Path | None,
    eval_file: Path | None,
    window: int | None,
    skip: Sequence[str],
    requested_device: str | None,
    samples: int | None = None,
    epochs: int | None = None,
) -> int:
    recipe = _recipe(method, calibration_file, samples, epochs)
    device = devices.choose(requested_device)
    texts = {file: read_text(file) for file in (calibration_file, eval_file) if file}
    output = Path(output_name)
    as_folder = str(output_name).endswith("/") or os.path.isdir(output)
    if as_folder:
        _check_folder(output)
    else:
        destination.check(output, texts, replaced=True)
    folder = source.find_folder(model_name)
    if not as_folder:
        _check_outside(output, folder)
        if output.suffix != ".safetensors":
            _warn(f"{output} will be one file of weights; for a model's folder, name it {output}/")
    if method in _DAMAGE:
        _warn(f"{_DAMAGE[method]}. --method sparsegpt keeps far more, and --eval shows how much.")
    try:
        pruner = Pruner(
            model_name, folder, texts, window=window, skip=skip, device=device, track=track
        )
        report, sizes = pruner.write(output, recipe, as_folder=as_folder)
        print(f"Wrote {output_name} from {model_name}, with --method {method}.\n{report}")
        _print_sizes(sizes)
        if eval_file:
            dense, sparse = pruner.perplexities(output, eval_file)
            print(
                f"Perplexity: {dense:.2f} before, {sparse:.2f} after, on the "
                f"{len(pruner.tokens[eval_file])} tokens of {eval_file} "
                f"in windows of {pruner.window}."
            )
    except torch.OutOfMemoryError:
        cure = "--samples 0, " if method == "sparsegpt" and samples != 0 else ""
        raise UsageError(
            f"the GPU is out of memory; use {cure}a smaller --window, or --device cpu"
        ) from None
    return 0
