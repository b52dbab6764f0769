"""When the next checkpoint is due."""

from __future__ import annotations

import math
import time

_AUTO_SHARE = 0.015  # half of what is promised: a pause costs more than can be measured in it
_AUTO_LEAST_SECONDS = 1.0
_GUESSED_BYTES_PER_SECOND = 500e6


class CheckpointInterval:
    def __init__(self, every: str | float | int, step: int, state_bytes: int) -> None:
        self._every = every
        self.saved(step, state_bytes / _GUESSED_BYTES_PER_SECOND)

    def saved(self, step: int, cost_seconds: float) -> None:
        every, self._step = self._every, step
        self.due_step = step - step % every + every if isinstance(every, int) else math.inf
        seconds = every if isinstance(every, float) else math.inf
        if every == "auto":
            seconds = max(_AUTO_LEAST_SECONDS, cost_seconds / _AUTO_SHARE)
        self._due_time = time.monotonic() + seconds

    def is_due(self, step: int) -> bool:
        return step >= self.due_step or (step > self._step and time.monotonic() >= self._due_time)
