"""Trains what is left of a pruned block to give the dense block's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .blocks import Call

_RATE = 0.01  # as a share of a tensor's typical element, which differs tenfold between models
_WARM_UP = 0.1  # of the steps; the rate then falls to zero in a straight line


@dataclass(frozen=True)
class Example:
    call: Call
    hidden: torch.Tensor  # from the pruned blocks before
    target: torch.Tensor  # from the dense model


def _mean_square(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean(dim=-1).clamp_min(torch.finfo(tensor.dtype).eps ** 2)


def _loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    # Relative to each token's size, as the next norm sees it: a few are 100 times the others.
    return ((output - target).square().mean(dim=-1) / _mean_square(target)).sum()


@torch.enable_grad()
def refit(
    block: torch.nn.Module,
    masks: dict[torch.Tensor, torch.Tensor | None],
    examples: Sequence[Example],
    epochs: int,
) -> None:
    """One step of Adam for each example. `masks` has each parameter to train, and where it may."""
    device = next(iter(masks)).device
    rate = _RATE / epochs**0.5  # smaller steps, or more epochs would only learn the text by heart
    peaks = [rate * _mean_square(tensor.detach().flatten()).sqrt().item() for tensor in masks]
    groups = [{"params": [tensor.requires_grad_()]} for tensor in masks]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    order = [index for _ in range(epochs) for index in torch.randperm(len(examples)).tolist()]
    for step, index in enumerate(order):
        done = (step + 0.5) / len(order)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        example = examples[index]
        output = example.call.run(block, example.hidden.to(device))
        _loss(output, example.target.to(device)).backward()
        for tensor, mask in masks.items():
            if mask is not None and tensor.grad is not None:
                tensor.grad *= mask  # Adam never moves an element whose gradient is always zero
        optimizer.step()
        optimizer.zero_grad()
