"""Writes the checkpoint, whole or not at all."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch

from .._arrays import dtype_name
from .._tools.errors import UsageError
from ..sparse24._files import VERSION, VERSION_KEY
from .progress import Track


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block ends normally."""
    partial = f".skiptile.{os.urandom(8).hex()}.partial"
    with contextlib.ExitStack() as cleanup:
        folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        cleanup.callback((path.parent / partial).unlink, missing_ok=True)
        try:
            descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder)
            is_named = False
        except OSError:  # NFS, for one, has no files without a name
            descriptor = os.open(partial, os.O_CREAT | os.O_WRONLY, 0o666, dir_fd=folder)
            is_named = True
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", partial, dst_dir_fd=folder)
        os.replace(path.parent / partial, path)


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


def write(path: Path, tensors: dict[str, torch.Tensor], track: Track) -> None:
    # The widest elements go first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    try:
        with _replacing(path) as file:
            file.write(_header(tensors))
            for tensor in track(tensors.values(), "Writing"):
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
