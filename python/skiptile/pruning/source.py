"""Finds a transformers model and builds it from its checkpoint, as a dense model on the CPU."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

from .._tools.errors import UsageError, summarize
from ..sparse24._files import INDEX_FILE, SINGLE_FILE, read_index
from ..sparse24._module import FP8
from ..sparse24._stored import WEIGHT_DTYPES, Stored, missing_tensor, read_checkpoint

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"


def _download(name: str) -> Path:
    """Fetch the configs and the safetensors files alone: a repository may hold much else."""

    def fetch(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file))

    folder = fetch(CONFIG_FILE).parent
    with contextlib.suppress(EntryNotFoundError):
        fetch(GENERATION_FILE)
    with contextlib.suppress(EntryNotFoundError):
        return fetch(SINGLE_FILE).parent
    try:
        index = fetch(INDEX_FILE)
    except RemoteEntryNotFoundError:
        return folder  # reading it then says that it has no safetensors file
    for shard in read_index(index):
        fetch(shard)
    return index.parent


def find_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise UsageError(f"{name} is a file, but must be the model's folder, with {CONFIG_FILE}")
    try:
        return _download(name)
    except Exception as error:  # the client has no one class for its failures
        raise UsageError(
            f"{name} is not a folder, and cannot be fetched from Hugging Face: {summarize(error)}"
        ) from None


def read_config(folder: Path) -> Any:
    file = folder / CONFIG_FILE
    if not file.is_file():
        raise UsageError(f"{file} is missing")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot read {file}: {summarize(error)}") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{file} describes a {config.model_type}, not a causal language model")
    # These would make transformers call compressed-tensors. The tensors say how they are stored.
    for key in ("quantization_config", "compression_config"):
        vars(config).pop(key, None)
    return config


def read_tokenizer(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of {name}: {summarize(error)}") from None


def _main_dtype(folder: Path, tensors: dict[str, Stored]) -> torch.dtype:
    """The float dtype of most elements. A config's is often out of date."""
    elements: Counter[torch.dtype] = Counter()
    for stored in tensors.values():
        if stored.data.dtype in WEIGHT_DTYPES and stored.data.dtype != FP8:
            elements[stored.data.dtype] += stored.data.numel()
    if not elements:
        raise UsageError(f"{folder}: holds no tensor in bf16, fp16 or fp32")
    return elements.most_common(1)[0][0]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would log the mismatches that become errors here."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _check_fit(folder: Path, tensors: dict[str, Stored], model: Any, outcome: Any) -> None:
    """transformers fills with random numbers whatever a checkpoint lacks."""
    for name, found, wanted in sorted(outcome["mismatched_keys"]):
        if name in tensors:
            tensors[name].require_shape(list(wanted))
        raise ValueError(
            f"{folder}: tensor '{name}' has shape {list(found)}, but must have shape {list(wanted)}"
        )
    for name in sorted(outcome["missing_keys"]):
        raise missing_tensor(folder, tensors, name)
    for name, _ in model.named_parameters():
        if name in tensors:
            tensors[name].require_dtype(WEIGHT_DTYPES)  # integers would need their scales
    for name in sorted(outcome["unexpected_keys"]):
        file = tensors[name].file if name in tensors else folder
        raise ValueError(f"{file}: tensor '{name}' has no place in the model")


def _build(folder: Path, config: Any) -> tuple[Any, dict[str, Stored]]:
    tensors = read_checkpoint(folder)
    dtype = _main_dtype(folder, tensors)
    state = {
        name: stored.unscaled() if stored.scale is None else stored.dense(dtype)
        for name, stored in tensors.items()
    }
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with _quietly():
        # transformers knows the names that each architecture's tensors had in older files.
        model, outcome = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    _check_fit(folder, tensors, model, outcome)
    fp8_weights = {name: stored for name, stored in tensors.items() if stored.scale is not None}
    for name in sorted(fp8_weights.keys() - model.state_dict().keys()):
        raise tensors[name].error("is fp8, but transformers rearranges it, which would lose that")
    return model.eval(), fp8_weights


def read_model(folder: Path, config: Any) -> tuple[Any, dict[str, Stored]]:
    """The model, and as they are stored, the fp8 weights that it holds in a wider dtype."""
    try:
        return _build(folder, config)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
