"""`skiptile prune`: checks the options, and prints what pruning did."""

from collections.abc import Sequence
from pathlib import Path

import torch

from .._tools import devices
from ..pruning import Pruner, Sizes, source
from . import destination, terminal
from .errors import UsageError
from .progress import track
from .text_file import read_text


def _check_method(method: str, calibration_file: Path | None) -> None:
    if method == "wanda" and calibration_file is None:
        raise UsageError("--method wanda needs --calibration TEXT_FILE")
    if method != "wanda" and calibration_file is not None:
        raise UsageError(f"--calibration is for --method wanda, but the method is {method}")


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
    output_file: Path,
    *,
    method: str,
    calibration_file: Path | None,
    eval_file: Path | None,
    window: int | None,
    skip: Sequence[str],
    requested_device: str | None,
) -> int:
    _check_method(method, calibration_file)
    device = devices.choose(requested_device)
    texts = {file: read_text(file) for file in (calibration_file, eval_file) if file}
    destination.check(output_file, texts, replaced=True)
    folder = source.find_folder(model_name)
    _check_outside(output_file, folder)
    try:
        pruner = Pruner(
            model_name, folder, texts, window=window, skip=skip, device=device, track=track
        )
        report, sizes = pruner.write(output_file, method, calibration_file)
        print(f"Wrote {output_file} from {model_name}, with --method {method}.\n{report}")
        _print_sizes(sizes)
        if eval_file:
            dense, sparse = pruner.perplexities(output_file, eval_file)
            print(
                f"Perplexity: {dense:.2f} before, {sparse:.2f} after, on the "
                f"{len(pruner.tokens[eval_file])} tokens of {eval_file} "
                f"in windows of {pruner.window}."
            )
    except torch.OutOfMemoryError:
        raise UsageError(
            "the GPU is out of memory; use a smaller --window, or --device cpu"
        ) from None
    return 0
