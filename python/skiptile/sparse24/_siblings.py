"""Finds the children that a module's forward pass always calls with the same tensor."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

from ._owners import forward_code

_BOOKKEEPING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_BRANCHES = {"POP_BLOCK", *(dis.opname[code] for code in (*dis.hasjrel, *dis.hasjabs))}
_HARMLESS_READS = {("attribute", name) for name in ("shape", "size", "dtype", "device")}
_Step = tuple[str, object]


def _steps(code: CodeType) -> Iterator[_Step]:
    """The bytecode, in terms that are the same for every version of Python."""
    # A `with` block, which may change the stream, counts as a branch. From 3.11 a table lists them.
    blocks = getattr(dis.Bytecode(code), "exception_entries", ())
    edges = {offset for block in blocks for offset in (block.start, block.end)}
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if instruction.is_jump_target or instruction.offset in edges or name in _BRANCHES:
            yield "branch", None
        if "_FAST" in name or name.endswith("_DEREF"):  # one instruction may name two variables
            yield from (("local", one) for one in (value if isinstance(value, tuple) else [value]))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            yield "attribute", value
        elif name in ("CALL", "CALL_METHOD", "CALL_FUNCTION"):
            yield "call", value
        elif name not in _BOOKKEEPING:
            yield "other", None


def _runs(code: CodeType) -> Iterator[list[str]]:
    """The names in each run of `self.name(variable)`. Any other `self.name` is a run by itself.

    A run ends at a branch, and at whatever else is done with the variable.
    """
    steps = list(_steps(code))
    owner = "local", code.co_varnames[0] if code.co_argcount else None
    open_runs: dict[object, list[str]] = {}
    at = 0
    while at < len(steps):
        match steps[at : at + 4]:
            case [first, ("attribute", str(name)), ("local", variable), ("call", 1)] if (
                first == owner
            ):
                open_runs.setdefault(variable, []).append(name)
                at += 3
            case [first, ("attribute", str(name)), *_] if first == owner:
                yield [name]
            case [("local", variable), then, *_] if then not in _HARMLESS_READS:
                yield open_runs.pop(variable, [])
            case [("branch", _), *_]:
                yield from open_runs.values()
                open_runs = {}
        at += 1
    yield from open_runs.values()


@functools.cache
def called_together(kind: type) -> list[list[str]]:
    """Sets of attributes, none of which is used without the others, in the order of their calls."""
    runs_of: dict[str, tuple[int, ...]] = {}
    for number, run in enumerate(itertools.chain.from_iterable(map(_runs, forward_code(kind)))):
        for name in run:
            runs_of[name] = (*runs_of.get(name, ()), number)
    together: dict[tuple[int, ...], list[str]] = {}
    for name, numbers in runs_of.items():
        together.setdefault(numbers, []).append(name)
    return [names for names in together.values() if len(names) > 1]
