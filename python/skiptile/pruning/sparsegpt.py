"""Makes one weight 2:4 with the least change to its outputs: SparseGPT, arXiv 2301.00774."""

import itertools

import torch

# Each channel's own energy is raised by this share. A share of the mean, as in the paper, lets a
# few huge channels drown the rest, and a smaller one fits the calibration text too closely.
_DAMPING = 0.1
_PANEL = 128  # the columns after a panel are updated once for all of it
_SOLVER_STEPS = 10
_PAIRS = list(itertools.combinations(range(4), 2))


def _eliminate(weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """Drops two of each four columns, left to right, and has the later ones make up for them.

    It changes `weight`, and returns which elements are kept.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor = torch.linalg.cholesky(inverse, upper=True)
    pairs = torch.tensor(_PAIRS, device=weight.device)
    rows = torch.arange(len(weight), device=weight.device)
    kept = torch.ones_like(weight, dtype=torch.bool)
    for begin in range(0, weight.shape[1], _PANEL):
        panel = slice(begin, begin + _PANEL)
        columns, local = weight[:, panel], factor[panel, panel]
        errors = torch.empty_like(columns)
        # A step e moves a group by e @ local[group, group], at a cost of |e|^2. For each of the
        # six pairs, this finds the shortest step that takes both to zero.
        squares = local.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).diagonal(dim1=0, dim2=2)
        effects = squares.permute(2, 1, 0)[:, pairs]
        shortest_steps = torch.linalg.solve(effects @ effects.mT, effects)
        for first, shortest in zip(itertools.count(step=4), shortest_steps):
            group = slice(first, first + 4)
            steps = torch.einsum("rpi,pij->rpj", columns[:, group][:, pairs], shortest)
            best = steps.square().sum(dim=2).argmin(dim=1)
            errors[:, group] = steps[rows, best]
            kept[:, panel][:, group].scatter_(1, pairs[best], False)
            columns[:, first:] -= errors[:, group] @ local[group, first:]
        weight[:, panel.stop :] -= errors @ factor[panel, panel.stop :]
    weight.masked_fill_(~kept, 0)
    return kept


def _settle(
    weight: torch.Tensor, kept: torch.Tensor, dense: torch.Tensor, hessian: torch.Tensor
) -> None:
    """Least squares for each row's kept weights, by conjugate gradients.

    Elimination leaves early columns with no say in the errors of later ones.
    """
    tiny = torch.finfo(weight.dtype).tiny
    direction = residual = (dense - weight) @ hessian * kept
    size = residual.square().sum(dim=1, keepdim=True)
    for _ in range(_SOLVER_STEPS):
        bent = direction @ hessian * kept
        step = size / (direction * bent).sum(dim=1, keepdim=True).clamp_min(tiny)
        weight += step * direction
        residual = residual - step * bent
        last_size, size = size, residual.square().sum(dim=1, keepdim=True)
        direction = residual + size / last_size.clamp_min(tiny) * direction


def prune(weight: torch.Tensor, gram: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The new weight, and which elements it keeps. `gram` is XᵀX, for the layer's inputs X."""
    energy = gram.diagonal()
    # The strongest groups go first, while the most columns are left to make up for them.
    groups = energy.view(-1, 4).sum(dim=1).argsort(descending=True, stable=True)
    order = (4 * groups[:, None] + torch.arange(4, device=weight.device)).flatten()

    # In units of each channel's norm, the damped matrix is well conditioned even in fp32.
    floor = 1e-12 * energy.max() if energy.any() else 1.0  # for channels that are always zero
    norms = energy.clamp_min(floor).sqrt()[order]
    hessian = gram[order][:, order] / norms / norms[:, None]
    hessian.fill_diagonal_(1 + _DAMPING)
    dense = weight[:, order] * norms

    sparse = dense.clone()
    kept = _eliminate(sparse, hessian)
    _settle(sparse, kept, dense, hessian)
    restore = order.argsort()
    return (sparse / norms)[:, restore].contiguous(), kept[:, restore].contiguous()
