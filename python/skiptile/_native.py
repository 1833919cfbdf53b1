"""Loads the compiled library."""

import array
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm_ffi

_FILE_NAME = "libskiptile_ffi.so"


def _load() -> tvm_ffi.Module:
    # An editable install keeps the sources and the compiled library in two folders.
    folders = list(sys.modules[__name__.rpartition(".")[0]].__path__)
    for folder in folders:
        if (path := Path(folder, _FILE_NAME)).exists():
            return tvm_ffi.load_module(str(path))
    raise ImportError(f"skiptile: no {_FILE_NAME} in {folders}; build it with `pip install .`")


_library = _load()


@functools.cache
def function(name: str) -> Callable[..., Any]:
    """The function that src/bindings exports under `name`."""
    return _library.get_function(name)


@functools.lru_cache(maxsize=256)
def integers(values: tuple[int, ...]) -> tvm_ffi.Shape:
    """A list of integers as the library takes it. Building one costs more than a launch."""
    return tvm_ffi.Shape(tuple(array.array("q", values)))  # which checks their type and range


@dataclass(frozen=True)
class Platform:
    """What this build can run on this machine."""

    cuda_build: str  # runtime version and architectures; empty in a CPU-only build
    gpus: tuple[str, ...]
    gpu_problem: str  # why `gpus` is empty
    cpu_isa: str  # the one in use
    cpu_isas: tuple[str, ...]  # all that this CPU can run
    threads: int


def platform() -> Platform:
    gpus, gpu_problem = (), ""
    try:
        gpus = tuple(function("gpu_name")(index) for index in range(function("gpu_count")()))
    except RuntimeError as error:
        gpu_problem = str(error)
    return Platform(
        cuda_build=function("cuda_build")(),
        gpus=gpus,
        gpu_problem=gpu_problem,
        cpu_isa=function("cpu_isa")(),
        cpu_isas=tuple(function("cpu_isas")().split()),
        threads=function("cpu_threads")(),
    )
