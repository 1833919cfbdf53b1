"""Finds the layers whose `.weight` a module's forward pass reads for itself.

Such a layer must stay dense. `torch.nn.TransformerEncoderLayer`, T5 and Mamba all have one.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

import torch


def _attribute_chains(code: CodeType) -> Iterator[tuple[str, ...]]:
    """("a", "b") for each `anything.a.b` in the code. Bytecode is there even if source is not."""
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            chain.append(instruction.argval)
        elif chain and instruction.opname != "EXTENDED_ARG":
            yield tuple(chain)
            chain = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_chains(constant)


def _definitions(kind: type, name: str) -> Iterator[CodeType]:
    for base in kind.__mro__:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
            yield inner.__code__


def forward_code(kind: type) -> Iterator[CodeType]:
    """That of `forward`, and of the methods that it names."""
    methods = ["forward"]
    for method in methods:
        for code in _definitions(kind, method):
            yield code
            named = dict.fromkeys(chain[0] for chain in _attribute_chains(code))
            methods += [name for name in named if name not in methods]


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """ ".a.b" for each `.a.b.weight` in the forward pass."""
    chains = [chain for code in forward_code(kind) for chain in _attribute_chains(code)]
    return frozenset(
        "." + ".".join(chain[: chain.index("weight", 1)])
        for chain in chains
        if "weight" in chain[1:]
    )


def weight_reader(model: torch.nn.Module, layer_name: str) -> type | None:
    """The class of a module above the layer that reads its weight, if there is one."""
    parts = layer_name.split(".")
    for depth in reversed(range(len(parts))):
        kind: type = type(model.get_submodule(".".join(parts[:depth])))
        if ("." + ".".join(parts[depth:])).endswith(tuple(_weights_read(kind))):
            return kind
    return None
