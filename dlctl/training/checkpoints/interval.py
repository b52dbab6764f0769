"""Decides when the next periodic checkpoint is due."""

from __future__ import annotations

import math
import time

# `auto` aims at half of the documented overhead, as a save costs more than the time it measures.
_AUTO_OVERHEAD = 0.015
_AUTO_MIN_SECONDS = 1.0


class CheckpointInterval:
    """The countdown for `checkpoint.every`: an int of steps, a float of seconds, or `auto`.

    Nothing is due until the first call of `restart`.
    """

    def __init__(self, every: str | float | int) -> None:
        self._every, self._saved_step = every, 0
        self.due_step: float = math.inf
        self._due_time = math.inf

    def restart(self, step: int, cost_seconds: float) -> None:
        """Count from this step. `auto` spaces checkpoints by how long a save takes."""
        every, self._saved_step = self._every, step
        self.due_step = step - step % every + every if isinstance(every, int) else math.inf
        seconds = every if isinstance(every, float) else math.inf
        if every == "auto":
            seconds = max(_AUTO_MIN_SECONDS, cost_seconds / _AUTO_OVERHEAD)
        self._due_time = time.monotonic() + seconds

    def is_due(self, step: int) -> bool:
        if step >= self.due_step:
            return True
        return step > self._saved_step and time.monotonic() >= self._due_time
