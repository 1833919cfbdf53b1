"""Times one call."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from .case import Call, Method

_BUDGET_SECONDS = 0.03
_MIN_REPEATS = 3
_MAX_REPEATS = 100
_CALLS_IN_A_BATCH = 100
_MIN_FLUSH_BYTES = 256 * 2**20
_HEAD_START_FLUSHES = 8
_ROUNDS = 3
_SHORT_TURN_SECONDS = 0.03
_SUSTAINED_TURN_SECONDS = {"cuda": 2 / _ROUNDS, "cpu": 0.15}
_MAX_REPEATS_IN_A_TURN = 10_000
_PROFILED_REPEATS = 20


def describe(device: str, method: Method) -> str:
    if method is Method.KERNELS_ONLY:
        return "kernel's own duration, from the profiler, with L2 flushed before each repeat"
    if method is Method.PER_CALL:
        return f"wall time of a call from Python, in batches of {_CALLS_IN_A_BATCH}"
    if method is Method.ROTATED:
        clock = "CUDA events around a graph" if device == "cuda" else "wall clock"
        return f"mean of calls that rotate through layers ({clock}), in turns with the baselines"
    if method is Method.ALTERNATING:
        clock = "CUDA events" if device == "cuda" else "wall clock"
        return f"{clock}, under sustained load, taking turns with the baselines"
    return "CUDA events, L2 flushed before each repeat" if device == "cuda" else "wall clock"


def _median_within_budget(sample: Callable[[int], list[float]]) -> float:
    start = time.perf_counter()
    seconds = sample(_MIN_REPEATS)
    spent = time.perf_counter() - start
    repeats = min(int(_MIN_REPEATS * _BUDGET_SECONDS / spent), _MAX_REPEATS)
    if repeats > _MIN_REPEATS:
        seconds += sample(repeats - _MIN_REPEATS)
    return statistics.median(seconds)


class Timer:
    def __init__(self, device: str) -> None:
        self.device = device
        if device == "cuda":
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            words = max(4 * cache_bytes, _MIN_FLUSH_BYTES) // 4
            self._flush_buffer = torch.zeros(words, dtype=torch.int32, device=device)

    def warm_up(self, call: Call) -> None:
        """A first run, which loads or compiles code and touches outputs."""
        call()
        self._wait()

    def seconds(self, call: Call, method: Method) -> float:
        """The median time of `call`."""
        self.warm_up(call)
        if method is Method.KERNELS_ONLY:
            return self._kernel_seconds(call)
        if method is Method.PER_CALL:
            return _median_within_budget(
                lambda repeats: [self._wall_time(call, _CALLS_IN_A_BATCH) for _ in range(repeats)]
            )
        return _median_within_budget(lambda repeats: self._times(call, repeats, method))

    def alternate(
        self, calls: Mapping[str, Call], method: Method, *, sustained: bool
    ) -> dict[str, float]:
        """The median times of warm calls that take turns, so that all meet the same throttling.

        The first half of a turn does not count: the clock is still that of the turn before.
        """
        times: dict[str, list[float]] = {name: [] for name in calls}
        turn_seconds = _SUSTAINED_TURN_SECONDS[self.device] if sustained else _SHORT_TURN_SECONDS
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                turn = self._times(call, 1, method)
                repeats = min(round(turn_seconds / turn[0]), _MAX_REPEATS_IN_A_TURN)
                if repeats > 1:
                    turn += self._times(call, repeats - 1, method)
                times[name] += turn[len(turn) // 2 :]
        return {name: statistics.median(seconds) for name, seconds in times.items()}

    def _times(self, call: Call, repeats: int, method: Method) -> list[float]:
        if self.device == "cuda":
            # A flush would let the card cool, and leave L2 dirty for a rotation's first call.
            return self._event_times(call, repeats, flush=not method.takes_turns)
        return [self._wall_time(call, 1) for _ in range(repeats)]

    def _kernel_seconds(self, call: Call) -> float:
        """For a call that launches each of skiptile's kernels at most once."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(_PROFILED_REPEATS):
                self._flush_buffer.zero_()
                call()
            self._wait()
        microseconds = defaultdict(list)
        for event in profiler.events():
            if event.device_type.name == "CUDA" and "skiptile" in event.name:
                microseconds[event.name].append(event.time_range.elapsed_us())
        if not microseconds:
            raise RuntimeError("the profiler saw no kernel of skiptile's")
        return float(sum(map(statistics.median, microseconds.values()))) / 1e6

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _wall_time(self, call: Call, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self._wait()
        return (time.perf_counter() - start) / calls

    def _event_times(self, call: Call, repeats: int, *, flush: bool) -> list[float]:
        events = [(_event(), _event()) for _ in range(repeats)]
        # While the GPU is busy with these the host gets ahead, so no event waits for a launch.
        for _ in range(_HEAD_START_FLUSHES):
            self._flush_buffer.zero_()
        for start, end in events:
            if flush:
                self._flush_buffer.zero_()
            start.record()
            call()
            end.record()
        self._wait()
        return [start.elapsed_time(end) / 1000 for start, end in events]


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)
