"""skiptile's kernels in transformers models. See docs/transformers.md.

Importing this registers `attn_implementation="skiptile"` and `"skiptile_int8"`, and wraps the
classes of the models whose indexers those two take over.
"""

import functools
from typing import Any

import torch
import transformers

from ... import _checks
from ..._checks import Precision
from ...topk import Config
from .._adaptive import checked_budget
from .._report import Table
from . import _adaptive, _exact, _indexers, _masks, _minicpm, _rope, _topk
from ._adaptive_attention import OPERATION

__all__ = ["disable", "enable_adaptive_attention", "enable_fused_rope", "enable_topk", "report"]


def _register(name: str, precision: Precision) -> None:
    operation = f'attn_implementation="{name}"'  # what its errors begin with
    attend = functools.partial(_exact.attend, operation, precision)
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(
        name, functools.partial(_masks.make_pattern, operation)
    )


_register("skiptile", None)
_register("skiptile_int8", "int8")
_indexers.intercept_for("skiptile", "skiptile_int8")


def _module_of(operation: str, target: object) -> torch.nn.Module:
    """The model itself, or the one that a pipeline holds."""
    model = target if isinstance(target, torch.nn.Module) else getattr(target, "model", None)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{operation}: model is a {type(target).__name__}, "
            "but must be a Module, or a pipeline that holds one"
        )
    return model


def _restore_attention(model: torch.nn.Module) -> None:
    _adaptive.disable(model)
    _topk.disable(model)
    _minicpm.disable(model)


def enable_adaptive_attention(
    model: object,
    *,
    tolerance: float | None = None,
    density: float | None = None,
    keys: int = 2048,
    precision: Precision = None,
) -> None:
    """Make any model, or the one in a pipeline, skip what matters least in long contexts.

    This replaces earlier settings and `enable_topk`, and starts a new `report`. A model that is
    refused stays unchanged.

    Args:
        tolerance: the relative error allowed in each layer's attention over a prompt; by default
            0.05.
        density: in its place, the share of a prompt's query-key pairs that a layer computes.
        keys: how many of the cached keys a new token attends to.
        precision: "int8" reads long prompts in 8 bits. A tolerance covers the rounding.
    """
    module = _module_of(OPERATION, model)
    budget = checked_budget(OPERATION, tolerance, density, precision)
    keys = _checks.integer(OPERATION, "keys", keys, 1)
    _adaptive.require_support(module)
    _restore_attention(module)
    _adaptive.enable(module, budget, keys)


def report(model: object) -> Table[_adaptive.Row]:
    """What each attention layer has run since `enable_adaptive_attention`, outside compiled code.

    The result prints as a table. It is a tuple of rows (layer, calls, density, error, exact,
    decode_steps).
    """
    return _adaptive.report(_module_of("transformers.report", model))


def enable_topk(model: torch.nn.Module, config: Config) -> None:
    """Give every attention layer of the model's text decoder top-k block attention.

    This replaces an earlier config and adaptive attention. A model that is refused stays unchanged.
    """
    _checks.instance("enable_topk", "model", model, torch.nn.Module)
    _checks.instance("enable_topk", "config", config, Config)
    method: Any = _minicpm if _minicpm.decoders(model) else _topk
    layers = method.supported_layers(model, config)
    _restore_attention(model)
    method.enable(model, layers, config)


def enable_fused_rope(model: torch.nn.Module) -> None:
    """Rotate the text decoder's q and k in one kernel, with their RMSNorm if they have one.

    A model that is refused stays unchanged.
    """
    _checks.instance("enable_fused_rope", "model", model, torch.nn.Module)
    _rope.enable(model)


def disable(model: object) -> None:
    """Undo each `enable_` function of this module. A model with none is left as it is."""
    module = _module_of("disable", model)
    _restore_attention(module)
    _rope.disable(module)
