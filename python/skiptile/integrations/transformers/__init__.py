"""skiptile's kernels in transformers models. See docs/transformers.md.

Importing this registers `attn_implementation="skiptile"`.
"""

import torch
import transformers

from ... import _checks
from ...topk import Config
from . import _exact, _masks, _rope, _topk

__all__ = ["disable", "enable_fused_rope", "enable_topk"]

transformers.AttentionInterface.register("skiptile", _exact.attend)
transformers.AttentionMaskInterface.register("skiptile", _masks.make_pattern)


def enable_topk(model: torch.nn.Module, config: Config) -> None:
    """Give every attention layer of the model's text decoder top-k block attention.

    A second call replaces the first one's config. A model that is refused stays unchanged.
    """
    _checks.instance("enable_topk", "model", model, torch.nn.Module)
    _checks.instance("enable_topk", "config", config, Config)
    _topk.enable(model, config)


def enable_fused_rope(model: torch.nn.Module) -> None:
    """Rotate the text decoder's q and k in one kernel, with their RMSNorm if they have one.

    A model that is refused stays unchanged.
    """
    _checks.instance("enable_fused_rope", "model", model, torch.nn.Module)
    _rope.enable(model)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable_topk` and `enable_fused_rope`. A model with neither is left as it is."""
    _checks.instance("disable", "model", model, torch.nn.Module)
    _topk.disable(model)
    _rope.disable(model)
