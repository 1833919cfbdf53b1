"""Decides whether a command may write a file, before it spends time on what goes there."""

import os
from collections.abc import Iterable
from pathlib import Path

from .errors import UsageError


def is_same_file(first: Path, second: Path) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def check(path: Path, inputs: Iterable[Path | None] = (), *, replaced: bool = False) -> None:
    """A `replaced` file is renamed into place."""
    exists = os.path.exists(path)
    is_usable = not exists or (path.is_file() if replaced else not path.is_dir())
    has_folder = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if not is_usable or (not has_folder and (replaced or not exists)):
        raise UsageError(f"cannot write {path}: name a file in a writable folder")
    for other in filter(None, inputs):
        if is_same_file(path, other):
            raise UsageError(f"cannot write {path}: it is the input {other}")
    # A rename would not ask, and root may write anything; but someone meant to keep this file.
    if exists and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise UsageError(f"cannot write {path}: it is write-protected")
