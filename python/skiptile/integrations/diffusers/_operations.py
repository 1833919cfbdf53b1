"""A `Run`'s methods, as operations that torch.compile calls and does not look into.

So one graph serves every step and every block. Each is declared to change the run's handle, which
keeps it in the graph and in order.
"""

import functools

import torch
from torch import Tensor

from ...compat._sdpa import _result_like
from ._run import Run

_operation = functools.partial(
    torch.library.custom_op, mutates_args=["run"], tags=(torch.Tag.cudagraph_unsafe,)
)


@_operation("skiptile_diffusers::adaptive_begin_call")
def begin_call(run: Tensor, timestep: Tensor | None) -> None:
    Run.of(run).begin_call(timestep)


@_operation("skiptile_diffusers::adaptive_end_call")
def end_call(run: Tensor) -> None:
    Run.of(run).end_call()


@_operation("skiptile_diffusers::adaptive_note_exact")
def note_exact(run: Tensor, layer: Tensor, reason: str) -> None:
    Run.of(run).note_exact(layer, reason)


@_operation("skiptile_diffusers::adaptive_attend")
def attend(
    run: Tensor,
    layer: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    return Run.of(run).attend(layer, q, k, v, mask, scale)


@attend.register_fake
def _attend_fake(
    run: Tensor, layer: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: object
) -> Tensor:
    return _result_like(q, v.shape[3])
