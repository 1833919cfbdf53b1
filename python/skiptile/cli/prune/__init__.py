"""`skiptile prune`: writes a causal language model as a 2:4 checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ...sparse24._checkpoint import load
from .. import destination, devices, terminal
from ..errors import UsageError
from ..text_file import read_text
from . import output, passes, source, text, weights

_DEFAULT_WINDOW = 2048


def _check_method(method: str, calibration_file: Path | None) -> None:
    if method == "wanda" and calibration_file is None:
        raise UsageError("--method wanda needs --calibration TEXT_FILE")
    if method != "wanda" and calibration_file is not None:
        raise UsageError(f"--calibration is for --method wanda, but the method is {method}")


def _choose_window(requested: int | None, limit: int | None) -> int:
    if requested is None:
        return min(_DEFAULT_WINDOW, limit or _DEFAULT_WINDOW)
    if requested < 2:
        raise UsageError(f"--window is {requested}, but must be at least 2")
    if limit and requested > limit:
        raise UsageError(f"--window is {requested}, but the model reads at most {limit} tokens")
    return requested


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count / 1000:.2f} kB"


def _print_sizes(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> None:
    def total(tensors: dict[str, torch.Tensor]) -> int:
        return sum(tensor.nbytes for tensor in tensors.values())

    dense = total({name: tensor for name, tensor in after.items() if name in before})
    table = terminal.table("", "Dense", "Written", "Ratio", numeric=("Dense", "Written", "Ratio"))
    for label, old, new in (
        ("2:4 weights", total(before) - dense, total(after) - dense),
        ("Other tensors", dense, dense),
        ("Total", total(before), total(after)),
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
    output.check_outside(output_file, folder)
    config = source.read_config(folder)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    window = _choose_window(window, limit)
    tokens = text.tokenize(texts, source.read_tokenizer(model_name)) if texts else {}

    model, fp8_weights = source.read_model(folder, config)
    layers = weights.layer_obstacles(model, skip)
    # These stay on the CPU, in the checkpoint's dtype, whatever the model then runs in.
    before = weights.distinct_tensors(model)
    try:
        if tokens:
            passes.prepare(model, device)
        norms = None
        if calibration_file:
            norms = passes.input_norms(model, layers, tokens[calibration_file].split(window))
        after, report = weights.compress_layers(before, fp8_weights, layers, method, norms)
        if not report.converted:
            raise UsageError(f"{model_name}: nothing to write. {report}".replace("\n", " "))
        output.write(output_file, after)
        print(f"Wrote {output_file} from {model_name}, with --method {method}.\n{report}")
        _print_sizes(before, after)

        if eval_file:
            windows = tokens[eval_file].split(window)
            dense = passes.perplexity(model, windows, "Perplexity before")
            try:
                load(model, output_file)
            except ValueError as error:  # such as fp8 on a GPU that lacks it
                raise UsageError(f"cannot evaluate with --device {device}: {error}") from None
            sparse = passes.perplexity(model, windows, "Perplexity after")
            print(
                f"Perplexity: {dense:.2f} before, {sparse:.2f} after, on the "
                f"{len(tokens[eval_file])} tokens of {eval_file} in windows of {window}."
            )
    except torch.OutOfMemoryError:
        raise UsageError(
            "the GPU is out of memory; use a smaller --window, or --device cpu"
        ) from None
    return 0
