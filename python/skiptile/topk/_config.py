"""The rule by which a query chooses its blocks."""

from dataclasses import dataclass

from .. import _checks

_INDEXERS = None, "logit", "relu"  # in the order of C++'s `Indexer`


@dataclass(frozen=True)
class Config:
    """How keys are compressed and blocks are chosen. The defaults are InfLLM-v2's."""

    kernel: int = 32  # keys that one compressed key averages
    stride: int = 16  # keys from one compressed key to the next
    block: int = 64  # keys in a block
    topk: int = 96  # blocks that a query attends to, the forced ones included
    init_blocks: int = 1  # forced blocks at the sequence's start
    local_blocks: int = 33  # forced blocks that end with the query's own
    pooling: str = "max"  # or "sum"
    coarse: int = 1  # the softmax sums over windows this many times as long and as far apart
    dense_len: int = 0  # a sequence with fewer keys attends to all of them
    indexer: str | None = None  # "logit" or "relu": how `select_indexed` scores a key

    def __post_init__(self) -> None:
        _checks.integer_fields(
            "topk.Config", self, kernel=1, stride=1, block=1, topk=1, init_blocks=0, local_blocks=0
        )
        _checks.integer_fields("topk.Config", self, coarse=1, dense_len=0)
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
        if self.coarse > 1 and self.coarse * self.kernel > self.topk * self.block:
            raise ValueError(
                f"topk.Config: coarse times kernel is {self.coarse * self.kernel}, "
                f"but must be at most topk times block, {self.topk * self.block}"
            )
        if self.indexer not in _INDEXERS:
            raise ValueError(
                f'topk.Config: indexer is {self.indexer!r}, but must be None, "logit" or "relu"'
            )
        unused = self.kernel, self.pooling, self.coarse, self.dense_len
        if self.indexer is not None and unused != (self.stride, "max", 1, 0):
            raise ValueError(
                "topk.Config: with an indexer, kernel must equal stride, and pooling, coarse and "
                "dense_len must keep their defaults"
            )

    @classmethod
    def minicpm4(cls) -> "Config":
        """The rule of MiniCPM4 and MiniCPM4.1."""
        return cls(coarse=4, dense_len=8192)

    @classmethod
    def minimax_m3(cls) -> "Config":
        """The rule of MiniMax-M3, for `select_indexed`."""
        return cls(1, 1, block=128, topk=16, init_blocks=0, local_blocks=1, indexer="logit")

    @classmethod
    def qwen4(cls) -> "Config":
        """The rule of Qwen4, for `select_indexed`."""
        return cls(4, 4, block=4, topk=512, init_blocks=0, local_blocks=0, indexer="relu")


def fields_of(operation: str, config: Config) -> tuple[int, ...]:
    """As the library takes it."""
    _checks.instance(operation, "config", config, Config)
    return (
        config.kernel,
        config.stride,
        config.block,
        config.topk,
        config.init_blocks,
        config.local_blocks,
        int(config.pooling == "sum"),
        config.coarse,
        config.dense_len,
        _INDEXERS.index(config.indexer),
    )
