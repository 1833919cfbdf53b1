"""Top-k block attention for long contexts (InfLLM-v2, NSA). See docs/topk.md."""

from dataclasses import dataclass

from . import _checks
from ._arrays import AnyArray, Array, empty, shape_of
from ._dispatch import define

__all__ = ["Config", "block_scores"]

_block_scores = define(
    "topk.block_scores",
    "topk_block_scores(Tensor scores, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor(a!) out, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, int kernel, int stride, int block, int topk, "
    "int init_blocks, int local_blocks, str pooling) -> ()",
)


@dataclass(frozen=True)
class Config:
    """How keys are compressed and blocks are chosen. The defaults are MiniCPM4's."""

    kernel: int = 32  # keys that one compressed key averages
    stride: int = 16  # keys from one compressed key to the next
    block: int = 64  # keys in a block
    topk: int = 96  # blocks that a query attends to, the forced ones included
    init_blocks: int = 1  # forced blocks at the sequence's start
    local_blocks: int = 33  # forced blocks that end with the query's own
    pooling: str = "max"  # or "sum"

    def __post_init__(self) -> None:
        _checks.integer_fields(
            "topk.Config", self, kernel=1, stride=1, block=1, topk=1, init_blocks=0, local_blocks=0
        )
        for name, size in (("kernel", self.kernel), ("block", self.block)):
            if size % self.stride:
                raise ValueError(
                    f"topk.Config: {name} is {size}, but must be a multiple of stride {self.stride}"
                )
        if self.init_blocks + self.local_blocks > self.topk:
            raise ValueError(
                f"topk.Config: init_blocks + local_blocks is {self.init_blocks} + "
                f"{self.local_blocks}, but must be at most topk {self.topk}"
            )
        if self.pooling not in ("max", "sum"):
            raise ValueError(
                f'topk.Config: pooling is {self.pooling!r}, but must be "max" or "sum"'
            )


def _fields(operation: str, config: Config) -> tuple[int, int, int, int, int, int, str]:
    _checks.instance(operation, "config", config, Config)
    sizes = config.kernel, config.stride, config.block, config.topk
    return *sizes, config.init_blocks, config.local_blocks, config.pooling


def _longest(
    operation: str, side: str, cu_seqlens: AnyArray | None, given: int | None, default: int
) -> int:
    if given is not None:
        return _checks.integer(operation, f"max_seqlen_{side}", given, 0)
    if cu_seqlens is not None:
        raise ValueError(f"{operation}: cu_seqlens_{side} is given, so max_seqlen_{side} is needed")
    return default


def block_scores(
    scores: Array,
    config: Config,
    *,
    cu_seqlens_q: AnyArray | None = None,
    cu_seqlens_k: AnyArray | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Pool the scores of compressed keys into scores of blocks.

    `scores` is [kv_heads, total_q, compressed keys]. The result is fp32 [kv_heads, total_q,
    ceil(max_seqlen_k / block)], with +inf for forced blocks and -inf for those after the query's.

    Without `cu_seqlens_q` there is one sequence, of `max_seqlen_k` keys. A sequence's queries are
    its last tokens; it has as many keys as queries unless the `_k` arguments say otherwise.
    """
    operation = "topk.block_scores"
    fields = _fields(operation, config)
    heads, total_q, _ = shape_of(operation, "scores", scores, 3)
    max_seqlen_q = _longest(operation, "q", cu_seqlens_q, max_seqlen_q, total_q)
    same_as_q = total_q if cu_seqlens_q is None else max_seqlen_q
    max_seqlen_k = _longest(operation, "k", cu_seqlens_k, max_seqlen_k, same_as_q)
    if out is None:
        out = empty(scores, (heads, total_q, -(-max_seqlen_k // config.block)), "float32")
    _block_scores(scores, cu_seqlens_q, cu_seqlens_k, out, max_seqlen_q, max_seqlen_k, *fields)
    return out
