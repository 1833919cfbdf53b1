"""Times one call."""

import statistics
import time
from collections.abc import Callable

import torch

from .case import Call

_BUDGET_SECONDS = 0.03
_MIN_REPEATS = 3
_MAX_REPEATS = 100
_CALLS_IN_A_BATCH = 100
_MIN_FLUSH_BYTES = 256 * 2**20
_HEAD_START_FLUSHES = 8


def method(device: str, per_call: bool) -> str:
    if per_call:
        return f"wall time of a call from Python, in batches of {_CALLS_IN_A_BATCH}"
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

    def seconds(self, call: Call, per_call: bool) -> float:
        """The median time of `call`, after a first run that loads code and touches outputs."""
        call()
        self._wait()
        if self.device == "cuda" and not per_call:
            return _median_within_budget(lambda repeats: self._event_times(call, repeats))
        calls = _CALLS_IN_A_BATCH if per_call else 1
        return _median_within_budget(
            lambda repeats: [self._wall_time(call, calls) for _ in range(repeats)]
        )

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _wall_time(self, call: Call, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self._wait()
        return (time.perf_counter() - start) / calls

    def _event_times(self, call: Call, repeats: int) -> list[float]:
        events = [(_event(), _event()) for _ in range(repeats)]
        # While the GPU is busy with these the host gets ahead, so no event waits for a launch.
        for _ in range(_HEAD_START_FLUSHES):
            self._flush_buffer.zero_()
        for start, end in events:
            self._flush_buffer.zero_()
            start.record()
            call()
            end.record()
        self._wait()
        return [start.elapsed_time(end) / 1000 for start, end in events]


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
