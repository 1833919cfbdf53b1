"""Measures one case: skiptile, a copy of as many bytes, and each baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .. import check
from .._tools.errors import summarize
from . import data
from .case import OWN_DENSE, OWN_DENSE_RATE, Call, Case, Method, is_from_pytorch, matches
from .timing import Timer


@dataclass(frozen=True)
class Timing:
    """A time, or why there is none."""

    seconds: float | None = None
    error: str | None = None

    def per_call(self, calls: int) -> "Timing":
        return Timing(self.seconds / calls) if self.seconds else self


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
        """Of those that PyTorch brings."""
        times = {
            name: timing.seconds
            for name, timing in self.baselines.items()
            if timing.seconds and is_from_pytorch(name)
        }
        return min(times, key=times.__getitem__, default=None)

    @property
    def speed_over_copy(self) -> float | None:
        return self._over_time(self.copy.seconds)

    @property
    def speed_over_pytorch(self) -> float | None:
        name = self.fastest_baseline
        return self._over_time(self.baselines[name].seconds) if name else None

    @property
    def speed_over_baselines(self) -> dict[str, float]:
        ratios = {name: self._over_time(timing.seconds) for name, timing in self.baselines.items()}
        return {name: ratio for name, ratio in ratios.items() if ratio}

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


def _attempt(timed: Callable[..., float | None], *arguments: object) -> Timing:
    try:
        return Timing(seconds=timed(*arguments))
    except Exception as error:
        # Only the text is kept: the traceback would keep the failed call's tensors alive.
        return Timing(error=summarize(error))


def _time_in_turns(
    calls: Mapping[str, Call], timer: Timer, method: Method, *, sustained: bool
) -> dict[str, Timing]:
    timings = {name: _attempt(timer.warm_up, call) for name, call in calls.items()}
    working = {name: call for name, call in calls.items() if not timings[name].error}
    medians = timer.alternate(working, method, sustained=sustained)
    return timings | {name: Timing(seconds) for name, seconds in medians.items()}


def _measure(case: Case, timer: Timer, skipped_baselines: Sequence[str]) -> Result:
    workload = case.build()
    baselines = {
        name: call
        for name, call in workload.baselines.items()
        if not any(matches(name, pattern) for pattern in skipped_baselines)
    }
    # Only skiptile's call has a wait to leave out, and the copy does not rotate.
    rival_method = Method.PER_CALL if case.method is Method.PER_CALL else Method.REPEATED
    if case.method.takes_turns:
        calls = {"skiptile": workload.run, **baselines}
        sustained = not workload.bytes_moved  # arithmetic bounds it, so power does
        timings = _time_in_turns(calls, timer, case.method, sustained=sustained)
        own = timings.pop("skiptile")
    else:
        own = _attempt(timer.seconds, workload.run, case.method)
        timings = {
            name: _attempt(timer.seconds, call, rival_method) for name, call in baselines.items()
        }
    if workload.dense_flops and (dense := timings.get(OWN_DENSE, Timing()).seconds):
        timings[OWN_DENSE_RATE] = Timing(dense * workload.flops / workload.dense_flops)
    faults = _attempt(check)  # a kernel that skipped bad values has not done the work

    def time_copy() -> float:
        return timer.seconds(_copy(workload.bytes_moved, timer.device), rival_method)

    return Result(
        case,
        skiptile=faults if faults.error and not own.error else own.per_call(workload.calls),
        shape=workload.shape,
        output=workload.output,
        bytes_moved=workload.bytes_moved,
        flops=workload.flops,
        copy=_attempt(time_copy) if workload.bytes_moved else Timing(),
        baselines={name: timing.per_call(workload.calls) for name, timing in timings.items()},
    )


def measure(case: Case, timer: Timer, skipped_baselines: Sequence[str] = ()) -> Result:
    """Whatever fails, running out of memory included, is recorded in the result."""
    torch.manual_seed(0)
    try:
        result = _measure(case, timer, skipped_baselines)
    except Exception as error:
        result = Result(case, Timing(error=summarize(error)))
    if timer.device == "cuda":
        torch.cuda.empty_cache()
    return result
