"""InfLLM-v2's pooling of compressed-key scores into block scores."""

from torch import Tensor

from .. import _checks
from .._arrays import empty, shape_of
from .._dispatch import define

_transform_score = define(
    "transform_score",
    "topk_transform_score(Tensor score, Tensor cu_seqlens_q, Tensor(a!) out, int kernel_size, "
    "int kernel_stride, int block_size, int init_blocks, int local_blocks) -> ()",
)


def transform_score(
    score: Tensor,
    kernel_size: int,
    kernel_stride: int,
    block_size: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    init_blocks: int = 1,
    local_blocks: int = 2,
) -> Tensor:
    """Max-pool `score` into fp32 [kv_heads, total_q, ceil(max_seqlen_q / block_size)].

    Like the original, it ignores `cu_seqlens_k` and `max_seqlen_k`. docs/compat.md lists how its
    rules differ from those of `topk.block_scores`.
    """
    operation = "transform_score"
    heads, total_q, _ = shape_of(operation, "score", score, 3)
    block_size = _checks.integer(operation, "block_size", block_size, 1)
    blocks = -(-_checks.integer(operation, "max_seqlen_q", max_seqlen_q, 0) // block_size)
    out = empty(score, (heads, total_q, blocks), "float32")
    _transform_score(
        score, cu_seqlens_q, out, kernel_size, kernel_stride, block_size, init_blocks, local_blocks
    )
    return out
