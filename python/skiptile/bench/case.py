"""What a family gives the benchmark."""

import enum
import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Returns what it computed, so that tests can hold each baseline to skiptile's result.
Call = Callable[[], object]

OWN_DENSE = "skiptile dense"
OWN_DENSE_RATE = "skiptile dense rate"  # its time for as many FLOPs as the case has
OWN_DENSITY = "skiptile at that density"  # which a tolerance has picked
OWN_16_BITS = "skiptile in 16 bits"
FLASH_ATTENTION_4 = "FlashAttention-4"
SAGE_ATTENTION = "SageAttention"


def is_from_pytorch(baseline: str) -> bool:
    return not baseline.startswith(
        (OWN_DENSE, OWN_DENSITY, OWN_16_BITS, FLASH_ATTENTION_4, SAGE_ATTENTION)
    )


class Method(enum.Enum):
    """How a case is timed."""

    REPEATED = enum.auto()
    PER_CALL = enum.auto()  # so small that the caller waits for the host, not for the kernel
    ALTERNATING = enum.auto()  # so long that the clock throttles, and the order would matter
    ROTATED = enum.auto()  # likewise, and its calls rotate through more data than the cache holds
    KERNELS_ONLY = enum.auto()  # without the wait of a call that synchronises

    @property
    def takes_turns(self) -> bool:
        return self in (Method.ALTERNATING, Method.ROTATED)


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name.lower(), f"*{pattern.lower()}*")


@dataclass(frozen=True)
class Workload:
    """A call to skiptile and its baselines, on tensors that they keep alive."""

    shape: str
    output: str  # "in place", "out=" or "allocated"; the baselines do the same
    run: Call
    baselines: Mapping[str, Call]
    bytes_moved: int = 0  # the fewest that the result needs, read plus written
    flops: int = 0  # for work that arithmetic bounds
    calls: int = 1  # that `run` and each baseline make; every figure is for one of them
    dense_flops: int = 0  # of the OWN_DENSE baseline, to compare rates where the work differs


@dataclass(frozen=True)
class Case:
    """A workload that allocates nothing until its turn."""

    operation: str
    variant: str
    build: Callable[[], Workload]
    method: Method = Method.REPEATED
    group: str = ""  # the cases of a group also get a geometric mean

    @property
    def name(self) -> str:
        return f"{self.operation} {self.variant}"
