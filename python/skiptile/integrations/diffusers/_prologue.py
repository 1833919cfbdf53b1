"""The norm and the rotation of q and k."""

from typing import Any, NamedTuple

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor

from ... import rope

Table = tuple[Tensor, Tensor]  # the cosine and the sine of each channel of each video token


class Norms(NamedTuple):
    """The norms of q and k. Either may be None."""

    q: Any
    k: Any
    across_heads: bool = False


def _kernel_fits(norm: Any, x: Tensor) -> bool:
    return (
        type(norm) in (RMSNorm, torch.nn.RMSNorm)
        and norm.eps is not None
        and getattr(norm, "bias", None) is None
        and norm.weight is not None
        and norm.weight.device == x.device  # an offloaded weight arrives only if its module runs
    )


def _run_norm(norm: Any, x: Tensor, across_heads: bool) -> Tensor:
    if norm is None:
        return x
    normed: Tensor = norm(x.flatten(2) if across_heads else x)
    return normed.reshape(x.shape).to(x.dtype)


def _one_column_for_each_pair(table: Table | None, device: torch.device) -> Table | None:
    if table is None:
        return None
    cos, sin = (half.to(device).flatten(0, -2)[:, ::2] for half in table)
    return cos, sin


def norm_and_rotate(
    q: Tensor,
    k: Tensor,
    norms: Norms,
    table: Table | None,
    *,
    text_tokens: int = 0,
    text_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Norms every token and rotates all but the text. It may overwrite q and k."""
    cos_sin = _one_column_for_each_pair(table, q.device)
    split = text_tokens if text_first else q.shape[1] - text_tokens
    before, after = slice(None, split), slice(split, None)
    text, video = (before, after) if text_first else (after, before)

    if _kernel_fits(norms.q, q) and _kernel_fits(norms.k, k) and norms.q.eps == norms.k.eps:
        weights = norms.q.weight, norms.k.weight
        options = {"eps": norms.q.eps, "across_heads": norms.across_heads, "pairing": "adjacent"}
        rope.norm_apply_(q[:, video], k[:, video], *weights, cos_sin, None, **options)
        if text_tokens:
            rope.norm_apply_(q[:, text], k[:, text], *weights, None, None, **options)
        return q, k

    q, k = _run_norm(norms.q, q, norms.across_heads), _run_norm(norms.k, k, norms.across_heads)
    if cos_sin is not None:
        rope.apply_(q[:, video], k[:, video], cos_sin, None, pairing="adjacent")
    return q, k
