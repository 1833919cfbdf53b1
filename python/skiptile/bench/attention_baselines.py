"""The attention kernels that skiptile is compared with, on [batch, tokens, heads, head_dim]."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .. import attention
from . import versions
from .case import FLASH_ATTENTION_4, OWN_DENSE, Call

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "SDPA": SDPBackend.FLASH_ATTENTION,  # on the CPU, this names the fused kernel
}
# The default tiles have 128 rows, which cannot serve blocks of 64.
_SMALL_FLEX_TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4}


def sdpa(
    back_end: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    visible: Tensor | None = None,
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(_BACK_ENDS[back_end]):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    out: Tensor = importlib.import_module("flash_attn.cute").flash_attn_func(
        q, k, v, causal=causal
    )[0]
    return out


def fastest_dense(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> dict[str, Call]:
    """PyTorch's best kernel for the device, and FlashAttention-4 where it is installed."""
    back_end = "cuDNN" if q.is_cuda else "SDPA"
    rivals: dict[str, Call] = {back_end: functools.partial(sdpa, back_end, q, k, v, causal)}
    if q.is_cuda and versions.installed("flash-attn-4"):
        rivals[FLASH_ATTENTION_4] = functools.partial(_flash_attention_4, q, k, v, causal)
    return rivals


def own_dense(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> dict[str, Call]:
    """It tells what sparsity gains from what the kernel gains."""
    return {OWN_DENSE: functools.partial(attention.dense, q, k, v, causal=causal)}


def in_place_of_sparse(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> dict[str, Call]:
    rivals = {f"{name} dense": call for name, call in fastest_dense(q, k, v, causal).items()}
    return rivals | own_dense(q, k, v, causal)


def _block_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are chosen, and the columns with the chosen ones first."""
    ones = chosen.int()
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


def flex_mask(
    touched: Tensor, full: Tensor, tokens: int, block_size: int, mask_mod: MaskMod | None = None
) -> BlockMask:
    """From [batch, heads, blocks, blocks] flags: a block has some visible pair, or no other."""
    mask: BlockMask = BlockMask.from_kv_blocks(
        *_block_lists(touched & ~full),
        *_block_lists(full),
        BLOCK_SIZE=block_size,
        mask_mod=mask_mod,
        seq_lengths=(tokens, tokens),
    )
    return mask


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    # With fullgraph, a failure to compile is an error, not a fall-back to an S x S matrix.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = _SMALL_FLEX_TILES if mask.BLOCK_SIZE[0] < 128 else None
    out: Tensor = _compiled_flex()(q, k, v, block_mask=mask, kernel_options=options)
    return out.transpose(1, 2)
