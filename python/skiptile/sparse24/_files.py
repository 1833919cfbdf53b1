"""Finds and opens the safetensors files of a checkpoint. Nothing else is ever opened as weights."""

import json
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch

VERSION_KEY = "skiptile.sparse24.version"
VERSION = 1
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def _entry_file(path: Path) -> Path:
    """The one safetensors file, or the index of the shards."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder")
    if not path.is_dir():
        return path
    for pattern in (SINGLE_FILE, INDEX_FILE, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            raise ValueError(
                f"{path}: holds both {found[0].name} and {found[1].name}, "
                f"but no {INDEX_FILE} that says which to read"
            )
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{path}: holds no safetensors file; .bin and .pt files are pickles, which are never read"
    )


def read_index(path: Path) -> dict[str, list[str]]:
    """The names of the tensors in each shard, by the shard's file name."""
    try:
        shard_of = json.loads(path.read_bytes())["weight_map"].items()
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{path}: is truncated, or is not JSON with a weight_map") from None
    shards: dict[str, list[str]] = {}
    for name, shard in shard_of:
        if not isinstance(shard, str) or "/" in shard:
            raise ValueError(
                f"{path}: tensor '{name}' is in {shard!r}, but must be in a file beside the index"
            )
        shards.setdefault(shard, []).append(name)
    return shards


def check_version(source: Path | str, version: str) -> None:
    if version not in [str(known) for known in range(1, VERSION + 1)]:
        raise ValueError(
            f"{source}: has format version {version}, but this release reads no version after "
            f"{VERSION}; upgrade skiptile"
        )


def _read_file(path: Path, names: list[str] | None) -> Iterator[tuple[str, torch.Tensor]]:
    path.open("rb").close()  # safetensors calls a file that it may not read a missing one
    try:
        with safetensors.safe_open(path, "pt") as file:
            # A plain state dict has the first version's layout.
            check_version(path, (file.metadata() or {}).get(VERSION_KEY, "1"))
            present = dict.fromkeys(file.keys())
            for name in present if names is None else names:
                if name not in present:
                    raise ValueError(f"{path}: tensor '{name}' is missing, but the index lists it")
                yield name, file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: is truncated, or is not a safetensors file ({error})") from None


def read_tensors(path: Path) -> Iterator[tuple[Path, str, torch.Tensor]]:
    """Each tensor of a file, an index or a folder, with its file and name. The data is mapped."""
    entry = _entry_file(path)
    if entry.suffix != ".json":
        yield from ((entry, *item) for item in _read_file(entry, None))
        return
    for shard, names in read_index(entry).items():
        file = entry.parent / shard
        if not file.is_file():
            raise FileNotFoundError(
                f"{file}: is missing, but {entry.name} says that it holds tensor '{names[0]}'"
            )
        yield from ((file, *item) for item in _read_file(file, names))
