"""Measures one case: skiptile, a copy of as many bytes, and each baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ... import check
from ..errors import summarize
from . import data
from .case import Call, Case
from .timing import Timer


@dataclass(frozen=True)
class Timing:
    """A time, or why there is none."""

    seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Result:
    case: Case
    skiptile: Timing
    shape: str = ""
    output: str = ""
    bytes_moved: int = 0
    flops: int = 0
    copy: Timing = Timing()
    baselines: dict[str, Timing] = field(default_factory=dict)

    @property
    def fastest_baseline(self) -> str | None:
        times = {name: timing.seconds for name, timing in self.baselines.items() if timing.seconds}
        return min(times, key=times.__getitem__, default=None)

    @property
    def speed_over_copy(self) -> float | None:
        return self._over_time(self.copy.seconds)

    @property
    def speed_over_pytorch(self) -> float | None:
        name = self.fastest_baseline
        return self._over_time(self.baselines[name].seconds) if name else None

    @property
    def terabytes_per_second(self) -> float | None:
        return self._over_time(self.bytes_moved / 1e12)

    @property
    def teraflops(self) -> float | None:
        return self._over_time(self.flops / 1e12)

    def _over_time(self, amount: float | None) -> float | None:
        return amount / self.skiptile.seconds if amount and self.skiptile.seconds else None


def _copy(bytes_moved: int, device: str) -> Call:
    """A copy that reads half of `bytes_moved` and writes the other half."""
    source = data.random(max(bytes_moved // 16, 1), device=device, dtype=torch.int64)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def _attempt(timed: Callable[..., float], *arguments: object) -> Timing:
    try:
        return Timing(seconds=timed(*arguments))
    except Exception as error:
        # Only the text is kept: the traceback would keep the failed call's tensors alive.
        return Timing(error=summarize(error))


def _measure(case: Case, timer: Timer) -> Result:
    try:
        workload = case.build()
    except Exception as error:
        return Result(case, Timing(error=summarize(error)))

    def time_skiptile() -> float:
        seconds = timer.seconds(workload.run, case.per_call)
        check()  # a kernel that skipped bad values has not done the work
        return seconds

    def time_copy() -> float:
        return timer.seconds(_copy(workload.bytes_moved, timer.device), case.per_call)

    return Result(
        case,
        skiptile=_attempt(time_skiptile),
        shape=workload.shape,
        output=workload.output,
        bytes_moved=workload.bytes_moved,
        flops=workload.flops,
        copy=_attempt(time_copy) if workload.bytes_moved else Timing(),
        baselines={
            name: _attempt(timer.seconds, call, case.per_call)
            for name, call in workload.baselines.items()
        },
    )


def measure(case: Case, timer: Timer) -> Result:
    """Whatever fails, running out of memory included, is recorded in the result."""
    torch.manual_seed(0)
    result = _measure(case, timer)
    if timer.device == "cuda":
        torch.cuda.empty_cache()
    return result
