"""Makes a file, or a folder of files, appear whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

Chunks = Iterable[bytes | memoryview]


def _hidden_name() -> str:
    return f".skiptile.{os.urandom(8).hex()}.partial"


class _Draft:
    """A file that has no name until it is published, so that a killed process leaves nothing."""

    def __init__(self, folder: Path, chunks: Chunks, cleanup: contextlib.ExitStack) -> None:
        self._partial = folder / _hidden_name()
        self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, self._folder)
        cleanup.callback(self._partial.unlink, missing_ok=True)
        try:
            self._descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
            self._is_named = False
        except OSError:  # NFS, for one, has no files without a name
            self._descriptor = os.open(self._partial, os.O_CREAT | os.O_WRONLY, 0o666)
            self._is_named = True
        cleanup.callback(os.close, self._descriptor)
        with open(self._descriptor, "wb", closefd=False) as file:
            file.writelines(chunks)
        os.fsync(self._descriptor)

    def publish(self, path: Path) -> None:
        if not self._is_named:
            # With a folder's descriptor this is `linkat`, which follows the link in /proc.
            os.link(
                f"/proc/self/fd/{self._descriptor}", self._partial.name, dst_dir_fd=self._folder
            )
        os.replace(self._partial, path)


def write_file(path: Path, chunks: Chunks) -> None:
    with contextlib.ExitStack() as cleanup:
        _Draft(path.parent, chunks, cleanup).publish(path)


@contextlib.contextmanager
def _appearing_as(path: Path) -> Iterator[Path]:
    """A new folder that becomes `path` if the block ends normally."""
    partial = path.parent / _hidden_name()
    partial.mkdir()
    try:
        yield partial
        partial.rename(path)  # which fails if something has taken the name meanwhile
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def write_folder(path: Path, files: dict[str, Chunks]) -> None:
    """Nothing is replaced. A folder that exists gets the files in order, once all are written."""
    exists = path.is_dir()  # it may be a mount point, or the working directory: keep it
    with contextlib.ExitStack() as cleanup:
        home = path if exists else path.parent
        drafts = {name: _Draft(home, chunks, cleanup) for name, chunks in files.items()}
        folder = path if exists else cleanup.enter_context(_appearing_as(path))
        for name in drafts:
            if os.path.lexists(folder / name):
                raise FileExistsError(errno.EEXIST, f"it now holds a {name}")
        for name, draft in drafts.items():
            (folder / name).parent.mkdir(exist_ok=True)
            draft.publish(folder / name)
