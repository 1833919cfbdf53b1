"""Tells a model's denoising steps apart by their timesteps."""

import math
from typing import NamedTuple

_MOST_CALLS_OF_A_STEP = 8  # guidance takes up to four


def next_step(step: int, last: float, now: float) -> int:
    """Timesteps fall within a video, and repeat when guidance calls the model twice a step."""
    return step if now == last else 0 if now > last else step + 1


def why_every_step_is_dense(
    step: int, last: float, now: float, dense_steps: int, video_steps: int
) -> str | None:
    """What shows it when `step`, at timestep `last`, has ended. `video_steps` is 0 if unknown."""
    if video_steps:
        return f"the video has {video_steps} steps" if video_steps <= dense_steps else None
    if now > last:
        return f"the last video had {step + 1} steps" if 0 <= step < dense_steps else None
    if now < (dense_steps - step - 1) * (last - now):
        return f"at its pace, from timestep {last:g} to {now:g}, the video ends before that"
    return None


class Timesteps(NamedTuple):
    """The range of one call's. That of a conditioning frame stays at the clean end."""

    lowest: float
    highest: float


class StepCounter:
    """Which steps are dense, for a count or a share, and timesteps that fall or that rise to 1."""

    def __init__(self, dense_steps: int | float) -> None:
        self.dense_steps = dense_steps
        self.restart()

    def restart(self) -> None:
        self.step = -1
        self.is_dense = False
        self._rising = False
        self._calls = 0
        self._first = self._last = Timesteps(-math.inf, -math.inf)

    def _noise(self, timesteps: Timesteps) -> float:
        return 1 - timesteps.lowest if self._rising else timesteps.highest

    def _dense_count(self, video_steps: int) -> int:
        """0 for a share of an unknown number."""
        if isinstance(self.dense_steps, int):
            return self.dense_steps
        return math.ceil(round(self.dense_steps * video_steps, 6))  # 0.2 * 15 is just over 3

    def count_call(self, timesteps: Timesteps, video_steps: int) -> str | None:
        """Returns what shows that no step of the video is sparse, if anything does."""
        if self.step == 0 and timesteps != self._last:
            self._rising = self._last.lowest < timesteps.lowest < 1
        last, now = self._noise(self._last), self._noise(timesteps)
        if now == last:
            self._calls += 1
            stuck = self.is_dense and self._calls > _MOST_CALLS_OF_A_STEP
            return f"{self._calls} calls in a row had the same timestep" if stuck else None

        dense_count = self._dense_count(video_steps)
        cause = why_every_step_is_dense(self.step, last, now, dense_count, video_steps)
        self.step, self._last, self._calls = next_step(self.step, last, now), timesteps, 1
        if self.step == 0:
            self._first = timesteps
        if dense_count:
            self.is_dense = self.step < dense_count
            return cause
        first = self._noise(self._first)
        self.is_dense = self.step == 0 or round(first - now - self.dense_steps * first, 6) < 0
        return "that is all of the steps" if self.dense_steps == 1 else None

    @property
    def is_first_call(self) -> bool:
        return self.step == 0 and self._calls == 1
