"""Writes the checkpoint, as one file or in a model's folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch

from .._arrays import dtype_name
from .._tools.errors import UsageError
from ..sparse24._files import SINGLE_FILE, VERSION, VERSION_KEY
from . import atomic
from .progress import Track


def _header(tensors: dict[str, torch.Tensor]) -> bytes:
    # safetensors cannot stream to an open file. Its `save_file` leaves a temporary one behind when
    # the process is killed, and its `save` holds the whole checkpoint in memory twice more.
    entries: dict[str, object] = {"__metadata__": {"format": "pt", VERSION_KEY: str(VERSION)}}
    end = 0
    for name, tensor in tensors.items():
        begin, end = end, end + tensor.nbytes
        spec = safetensors.TensorSpec(
            dtype=dtype_name(tensor.dtype),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr(),
            data_len=tensor.nbytes,
        )
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [begin, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _safetensors(tensors: dict[str, torch.Tensor], track: Track) -> Iterator[bytes | memoryview]:
    # The widest elements go first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    yield _header(tensors)
    for tensor in track(tensors.values(), "Writing"):
        yield tensor.contiguous().view(-1).view(torch.uint8).numpy().data


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, tensors: dict[str, torch.Tensor], track: Track) -> None:
    with _writing(path):
        atomic.write_file(path, _safetensors(tensors, track))


def write_folder(
    path: Path, tensors: dict[str, torch.Tensor], other_files: dict[str, bytes], track: Track
) -> None:
    files: dict[str, atomic.Chunks] = {SINGLE_FILE: _safetensors(tensors, track)}
    with _writing(path):
        atomic.write_folder(path, files | {name: [data] for name, data in other_files.items()})
