"""Runs a model over a text, a window of tokens at a time."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from .._tools.errors import UsageError
from .progress import Track


def prepare(model: Any, device: str) -> None:
    """Move the model to `device`, in a dtype that is fast there both dense and sparse."""
    # Most CPUs multiply 16-bit matrices many times more slowly, and GPUs have no fp32 2:4 kernel.
    dtype = torch.float32 if device == "cpu" else model.dtype
    if device == "cuda" and dtype == torch.float32:
        dtype = torch.bfloat16
    if dtype != model.dtype:
        for parameter in model.parameters():  # not the buffers: RoPE's frequencies need fp32
            parameter.data = parameter.data.to(dtype)
    model.to(device)


@contextlib.contextmanager
def visiting(model: Any, device: str) -> Iterator[None]:
    """`prepare` for a while. The model then has its own values again, on the CPU."""
    originals = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        prepare(model, device)
        yield
    finally:
        for parameter, data in originals:
            parameter.data = data
        model.cpu()  # the buffers


@torch.no_grad()
def input_norms(
    model: Any, layer_names: Iterable[str], windows: Sequence[torch.Tensor], track: Track
) -> dict[str, torch.Tensor]:
    """The L2 norm of each input channel, for each layer that the text reaches."""
    squares: dict[str, torch.Tensor] = {}

    def record(name: str, layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        (x,) = arguments
        if x.numel():
            sums = x.reshape(-1, x.shape[-1]).float().square().sum(dim=0)
            squares[name] = squares.get(name, 0) + sums.double()

    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(record, name))
        for name in layer_names
    ]
    try:
        for window in track(windows, "Calibrating"):
            # Without the output head, whose logits are large and of no use here.
            model.base_model(input_ids=window[None].to(model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    for name, sums in squares.items():
        if not sums.isfinite().all():
            raise UsageError(f"the calibration text gives {name} inputs that are not finite")
    return {name: sums.sqrt().float().cpu() for name, sums in squares.items()}


@torch.no_grad()
def perplexity(model: Any, windows: Sequence[torch.Tensor], label: str, track: Track) -> float:
    """Over every token but each window's first. No window sees another."""
    losses = []
    for window in track([window for window in windows if len(window) > 1], label):
        tokens = window.to(model.device)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        losses.append(
            torch.nn.functional.cross_entropy(logits.float(), tokens[1:], reduction="none")
        )
    return torch.cat(losses).double().mean().exp().item()
