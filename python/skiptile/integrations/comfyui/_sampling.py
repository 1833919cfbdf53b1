"""Wrappers around a sampler's run and its passes through the model: which steps are sparse."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._adaptive import FEWEST_TOKENS, Budget
from ._override import NODE_TITLE, Override

_OVERRIDE = "optimized_attention_override"
_SIGMA_MARGIN = 1.0001  # samplers that work in log(sigma) come back with rounding errors

_log = logging.getLogger(__package__)


@dataclass
class Patch:
    budget: Budget
    dense_steps: float
    dense_layers: int
    _totals: list[Tensor] = field(default_factory=list)  # of each pass in this run
    _ran_densely_in_8_bits: bool = False

    def sample(self, run: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Runs the sampler, and logs what was sparse or in 8 bits."""
        self._totals.clear()
        self._ran_densely_in_8_bits = False
        result = run(*arguments, **keywords)
        count, density, error = sum((x.cpu() for x in self._totals), torch.zeros(3)).tolist()
        if self._ran_densely_in_8_bits:
            _log.info("%s: dense self-attention ran in 8 bits", NODE_TITLE)
        if count:
            message = "%s: in the sparse layers, mean density %.3f and mean error %.3f"
            _log.info(message, NODE_TITLE, density / count, error / count)
        elif not (self._ran_densely_in_8_bits and self.budget.is_rounding_alone):
            _log.warning(
                "%s %s: after the dense steps and layers, ComfyUI's attention "
                "override saw no self-attention of %d tokens or more that it could make sparse",
                NODE_TITLE,
                "made nothing sparse" if self._ran_densely_in_8_bits else "changed nothing",
                FEWEST_TOKENS,
            )
        return result

    def apply_model(
        self,
        run: Callable[..., Tensor],
        /,
        x: Tensor,
        t: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: Any,
        transformer_options: dict[str, Any],
        *others: Any,
        **conditions: Any,
    ) -> Tensor:
        """One pass through the model, at the noise level t.

        The override is set here and not on the model, so that it counts layers from the start of
        the pass, and finds another node's override wherever that node is in the workflow.
        """
        inputs = x, t, c_concat, c_crossattn, control
        is_dense = self.budget.is_rounding_alone or self._is_dense_step(t, transformer_options)
        if is_dense and self.budget.dense_precision is None:
            return run(*inputs, transformer_options, *others, **conditions)
        earlier = transformer_options.get(_OVERRIDE)
        override = Override(self.budget, is_dense, self.dense_layers, earlier, x.device)
        out = run(*inputs, {**transformer_options, _OVERRIDE: override}, *others, **conditions)
        self._totals.append(override.totals)
        self._ran_densely_in_8_bits |= override.ran_densely_in_8_bits
        return out

    def _is_dense_step(self, sigma: Tensor, transformer_options: dict[str, Any]) -> bool:
        """Goes by the noise level, since a step may take any number of passes."""
        if not self.dense_steps:
            return False
        schedule = transformer_options.get("sample_sigmas")
        if schedule is None:
            raise ValueError(
                f"{NODE_TITLE}: dense_steps is {self.dense_steps}, but must be 0 with this "
                "sampler, which does not give its steps in sample_sigmas"
            )
        steps = len(schedule) - 1
        dense_steps = math.ceil(round(self.dense_steps * steps, 6))  # 0.28 * 25 is just over 7
        if dense_steps == steps:
            return True
        return float(sigma.max()) > float(schedule[dense_steps]) * _SIGMA_MARGIN
