"""Decides whether a run restarts after a fault."""

from __future__ import annotations

from dlctl.launch.supervisor.failure_detector import ExceptionSignature, Fault
from dlctl.spec.units import pluralize

_RESET_AFTER = ((100, 10), (10, 300))
"""The restart count resets after 100 new steps and 10 s without a fault, or 10 steps and 300 s."""


class RestartBudget:
    """Counts restarts against `recovery.max_restarts`, and recognises an exception that repeats."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts, self._restarts = max_restarts, 0
        self._seen_exceptions: set[ExceptionSignature] = set()
        self._furthest_step = 0
        self._progress_began: tuple[int, float] | None = None
        """The first new step since the last fault, and its time."""

    def note_step(self, step: int, now: float) -> None:
        """Take note of a worker's step, and reset the restart count after steady progress."""
        # Repeated steps do not count, or a run that crashes at one step would restart for ever.
        if step <= self._furthest_step:
            return
        self._furthest_step = step
        first, since = self._progress_began = self._progress_began or (step, now)
        if any(step - first >= steps and now - since >= seconds for steps, seconds in _RESET_AFTER):
            self._restarts = 0
            # An exception that is tied to a step stays known, in case the run repeats that step.
            self._seen_exceptions = {each for each in self._seen_exceptions if each.position}

    def try_restart(self, fault: Fault) -> bool:
        """Count a restart if one is allowed. If not, the fault's error says why."""
        self._progress_began = None
        if fault.is_uncounted:
            return True
        if fault.is_fatal:
            return False
        if fault.exception in self._seen_exceptions:
            fault.error.hints.append(
                "it came again after a restart, so it is a bug and not a fault"
            )
            return False
        if self._restarts >= self._max_restarts:
            if self._max_restarts:
                used = pluralize(self._max_restarts, "restart")
                fault.error.hints.append(f"{used} did not help; recovery.max_restarts allows more")
            return False
        self._restarts += 1
        if fault.exception:
            self._seen_exceptions.add(fault.exception)
        return True
