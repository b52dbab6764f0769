"""Whether a run goes on after a fault."""

from __future__ import annotations

from dlctl.launch.supervisor.failure_detector import Fault
from dlctl.spec.units import pluralize

_STEADY = ((100, 10), (10, 300))
"""Steps and seconds: a generation that lasts both of either pair gives back all restarts."""


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self._most, self._spent = max_restarts, 0
        self._exceptions: set[tuple[object, ...]] = set()
        self._furthest = 0
        self._since: tuple[int, float] | None = None

    def note_step(self, step: int, now: float) -> None:
        """Steps that are done again are no progress, or a crash at one step would never end."""
        if step <= self._furthest:
            return
        self._furthest = step
        first, since = self._since = self._since or (step, now)
        if any(step - first >= steps and now - since >= seconds for steps, seconds in _STEADY):
            self._spent = 0
            # One that comes with its step is still known when the run gets there again.
            self._exceptions = {each for each in self._exceptions if each[-1] is not None}

    def allows(self, fault: Fault) -> bool:
        """If not, the fault's error says why."""
        self._since = None
        if fault.is_free:
            return True
        if fault.is_certain:
            return False
        if fault.exception in self._exceptions:
            fault.error.hints.append(
                "it came again after a restart, so it is a bug and not a fault"
            )
            return False
        if self._spent >= self._most:
            if self._most:
                spent = pluralize(self._most, "restart")
                fault.error.hints.append(f"{spent} did not help; recovery.max_restarts allows more")
            return False
        self._spent += 1
        if fault.exception:
            self._exceptions.add(fault.exception)
        return True
