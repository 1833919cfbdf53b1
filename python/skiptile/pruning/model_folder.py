"""The files that stand beside the weights in a model's folder."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._tools.errors import UsageError
from ..sparse24._files import VERSION
from .source import CONFIG_FILE, GENERATION_FILE


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
        return {str(file.relative_to(scratch)): file.read_bytes() for file in files}


def generation_file(model: Any, source_folder: Path) -> dict[str, bytes]:
    """The source's own, or else what its config implies."""
    file = source_folder / GENERATION_FILE
    if not file.exists():
        return {GENERATION_FILE: model.generation_config.to_json_string().encode()}
    try:
        return {GENERATION_FILE: file.read_bytes()}
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def config_file(
    model: Any, dtype: torch.dtype, layers: Sequence[str], source: str, method: str
) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    vars(config).pop("auto_map", None)  # it names code that the folder does not hold
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    config.quantization_config = {
        "quant_method": "skiptile",
        "version": VERSION,
        "layers": list(layers),
        "source": source,
        "method": method,
    }
    return {CONFIG_FILE: config.to_json_string().encode()}
