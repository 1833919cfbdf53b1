"""Describes the public Python names and the command's flags.

At a release, `python tests/python/surface.py > tests/python/data/surface-COMMIT.json` records them.
"""

import argparse
import importlib
import inspect
import json

from skiptile import cli

MODULES = [
    "skiptile",
    *(
        f"skiptile.{name}"
        for name in ("adaptive", "attention", "rope", "sparse24", "topk", "video")
    ),
    *(f"skiptile.reference.{name}" for name in ("attention", "rope", "sparse24", "topk", "video")),
    *(f"skiptile.integrations.{name}" for name in ("diffusers", "distributed", "transformers")),
    "skiptile.cli",
    "skiptile.compat",
]


def parameters(function):
    """As they are written in a signature, less the annotations. `*` precedes the keywords."""
    own = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in own])
    return str(bare)[1:-1]


def _is_own(value):
    return getattr(value, "__module__", "").startswith("skiptile")


def _public_names(module):
    if hasattr(module, "__all__"):
        return [*module.__all__, *getattr(module, "_LAZY_MODULES", ())]
    names = [name for name in vars(module) if not name.startswith("_")]
    return [name for name in names if _is_own(getattr(module, name))]


def names():
    """The parameters of each function, class and method, and None for anything else."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in _public_names(module):
            value = getattr(module, name)
            found[f"{path}.{name}"] = parameters(value) if callable(value) else None
            for member, part in vars(value).items() if inspect.isclass(value) else ():
                if member == "__call__" or not member.startswith("_"):
                    bound = getattr(value, member)
                    is_method = inspect.isfunction(part) or inspect.ismethod(bound)
                    found[f"{path}.{name}.{member}"] = parameters(bound) if is_method else None
    return found


def flags(parser=None, command="skiptile"):
    """How many values each flag takes, or each positional argument in its place."""
    found = {}
    positionals = 0
    for action in (parser or cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}")
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"#{positionals}"]:
            found[f"{command} {flag}"] = action.nargs
    return found


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags()}, indent=1))
