"""A ComfyUI node that gives a model adaptive attention. See docs/comfyui.md."""

from typing import Any, Final, Literal

from ... import _checks
from ..._checks import Precision
from .._adaptive import checked_budget
from ._override import NODE_TITLE
from ._sampling import Patch

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "AdaptiveAttention"]

_NODE_ID = "SkiptileAdaptiveAttention"  # saved workflows hold this, and the inputs' names
_MODES = "tolerance", "density"
_DEFAULT_PRECISION: Final = "default"  # a menu holds only strings


def _number(kind: str, default: float, low: float, high: float, tip: str) -> tuple[str, Any]:
    step = 1 if kind == "INT" else 0.01
    return kind, {"default": default, "min": low, "max": high, "step": step, "tooltip": tip}


class AdaptiveAttention:
    """The node. ComfyUI reads the attributes in capitals."""

    CATEGORY = "model_patches/skiptile"
    DESCRIPTION = (
        "Computes only the part of self-attention that matters, at an error that you pick."
    )
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        modes = (
            "tolerance: value is the relative error allowed in each attention call. "
            "density: value is the share of attention that is computed exactly."
        )
        precisions = (
            "int8: long self-attention computes in 8 bits. Under a tolerance, the rounding counts "
            "towards it. For 8 bits with no sparsity, choose a density of 1."
        )
        return {
            "required": {
                "model": ("MODEL",),
                "mode": (list(_MODES), {"default": "tolerance", "tooltip": modes}),
                "value": _number("FLOAT", 0.05, 0.01, 1.0, "The tolerance or the density."),
                "dense_steps": _number(
                    "FLOAT", 0.2, 0.0, 1.0, "The share of steps, from the start, that stay dense."
                ),
                "dense_layers": _number(
                    "INT", 1, 0, 1000, "How many of the first self-attention layers stay dense."
                ),
            },
            # Optional and last, so that workflows that were saved without it still load and run.
            "optional": {
                "precision": (
                    [_DEFAULT_PRECISION, "int8"],
                    {"default": _DEFAULT_PRECISION, "tooltip": precisions},
                ),
            },
        }

    def patch(
        self,
        model: Any,
        mode: str,
        value: float,
        dense_steps: float,
        dense_layers: int,
        precision: Precision | Literal["default"] = _DEFAULT_PRECISION,
    ) -> tuple[Any]:
        """A clone of `model`, a ModelPatcher. It shares the weights, and `model` stays as it is."""
        if mode not in _MODES:
            raise ValueError(f"{NODE_TITLE}: mode is {mode!r}, but must be tolerance or density")
        value = _checks.real(NODE_TITLE, mode, value)
        budget = checked_budget(
            NODE_TITLE,
            tolerance=value if mode == "tolerance" else None,
            density=value if mode == "density" else None,
            precision=None if precision == _DEFAULT_PRECISION else precision,
        )
        if not 0 <= _checks.real(NODE_TITLE, "dense_steps", dense_steps) <= 1:
            raise ValueError(
                f"{NODE_TITLE}: dense_steps is {dense_steps}, but must be a share from 0 to 1"
            )
        dense_layers = _checks.integer(NODE_TITLE, "dense_layers", dense_layers, 0)
        patch, patched = Patch(budget, dense_steps, dense_layers), model.clone()
        for kind, wrapper in ("outer_sample", patch.sample), ("apply_model", patch.apply_model):
            patched.remove_wrappers_with_key(kind, _NODE_ID)
            patched.add_wrapper_with_key(kind, _NODE_ID, wrapper)
        return (patched,)


NODE_CLASS_MAPPINGS = {_NODE_ID: AdaptiveAttention}
NODE_DISPLAY_NAME_MAPPINGS = {_NODE_ID: NODE_TITLE}
