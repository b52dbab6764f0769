"""Explains why a script's ranks have stopped, and names the rank that the others wait for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dlctl.protocol.task_events import Heartbeat
from dlctl.spec.units import format_duration

_MIN_SECONDS = 0.5
_FIRST_WARNING_SECONDS, _IDLE_WARNING_SECONDS, _BUSY_WARNING_SECONDS = 15, 60, 960
_WARNING_FACTOR = 4
"""While a stall lasts, each warning comes this many times later than the one before."""

StallKind = Literal["own code", "exited", "mismatch", "network", "no steps"]


@dataclass(frozen=True)
class Stall:
    """A period in which no rank of a script has taken a step or started a collective."""

    kind: StallKind
    task: str
    """The rank to blame. For `network` and `no steps`, it only stands for all of them."""
    seconds: float
    detail: str = ""
    """What the ranks are waiting in."""
    first_warning_seconds: float = _FIRST_WARNING_SECONDS

    @property
    def has_culprit(self) -> bool:
        return self.kind not in ("network", "no steps")

    @property
    def warning_seconds(self) -> float:
        """The last time at which a warning was due, or 0."""
        due, following = 0.0, self.first_warning_seconds
        while following <= self.seconds:
            due, following = following, _WARNING_FACTOR * following
        return due

    def problem(self, seconds: float | None) -> str:
        """Describe the stall in words that follow the task's name. None stands for a timeout."""
        took = " until the timeout" if seconds is None else f" for {format_duration(seconds)}"
        return {
            "own code": f"is in its own code, and has kept {self.detail}{took}",
            "exited": f"has exited, and has kept {self.detail}{took}",
            "mismatch": f"is in a different collective: it has waited {self.detail}{took}",
            "network": f"and all other ranks have been {self.detail}{took}",
            "no steps": f"has taken no step{took}, and no rank is waiting for another",
        }[self.kind]

    @property
    def hint(self) -> str:
        if self.kind == "network":
            return "the network may be slow, or a firewall may block the backend's ports"
        if self.kind in ("mismatch", "exited"):
            return "every rank must make the same calls to torch.distributed, in the same order"
        return "a long evaluation or download looks like this too"


def find_stall(beats: Mapping[str, Heartbeat], finished: Collection[str]) -> Stall | None:
    """Explain the heartbeats of all running workers, given in rank order, if they have stalled."""
    if not beats or any("script" not in b or b["frozen"] or b["waited"] for b in beats.values()):
        return None  # the failure detector has better evidence of a frozen task or a cut network
    still = min(beat["still"] for beat in beats.values())
    if still < _MIN_SECONDS:
        return None
    unmoved = {task: beat["script"]["unmoved"] for task, beat in beats.items()}
    calls = {task: call for task, beat in beats.items() if (call := beat["script"]["waits_in"])}
    behind, ahead = _compare_counts(beats)
    # Older releases of torch do not show a pending collective, but their counts do.
    calls = calls or {task: "a collective" for task in ahead if unmoved[task] >= _MIN_SECONDS}
    if not calls:
        return _stall_without_waiting(beats, still, unmoved)
    if working := [task for task in beats if task not in calls]:
        task = max(working, key=lambda task: (behind[task], unmoved[task]))
        seconds = min(still, max(unmoved[each] for each in calls))
        return Stall("own code", task, seconds, _describe_waiting(calls, "waiting "))
    seconds = min(still, *unmoved.values())
    if finished:
        return Stall("exited", min(finished), seconds, _describe_waiting(calls, "waiting "))
    if len(set(calls.values())) == 1 and not ahead:
        return Stall("network", next(iter(calls)), seconds, f"in {next(iter(calls.values()))}")
    # The rank that differs from most others has probably taken the wrong branch.
    positions = {task: (calls[task], behind[task]) for task in calls}
    shared_by = Counter(positions.values())
    task = min(calls, key=lambda task: (shared_by[positions[task]], -behind[task]))
    others = {each: call for each, call in calls.items() if positions[each] != positions[task]}
    detail = f"in {calls[task]}, and {_describe_waiting(others or calls, '')},"
    return Stall("mismatch", task, seconds, detail)


def _stall_without_waiting(
    beats: Mapping[str, Heartbeat], still: float, unmoved: Mapping[str, float]
) -> Stall | None:
    """Describe a stall in which no rank waits for another.

    With no steps to be seen, a script may be preparing its data, or its steps are compiled.
    """
    if all(beat["script"]["since_step"] is None for beat in beats.values()):
        return None
    is_idle = min(unmoved.values()) > still / 2
    first_warning = _IDLE_WARNING_SECONDS if is_idle else _BUSY_WARNING_SECONDS
    task = max(beats, key=lambda task: (beats[task]["still"], unmoved[task]))
    return Stall("no steps", task, still, first_warning_seconds=first_warning)


def _compare_counts(beats: Mapping[str, Heartbeat]) -> tuple[Counter[str], list[str]]:
    """Return how many collectives each rank is behind by, and the ranks that are ahead of any."""
    groups: dict[str, dict[str, int]] = {}
    for task, beat in beats.items():
        for group, count in beat["script"]["collectives"].items():
            groups.setdefault(group, {})[task] = count
    behind, ahead = Counter[str](), set()
    for counts in groups.values():
        least, most = min(counts.values()), max(counts.values())
        behind.update({task: most - count for task, count in counts.items()})
        ahead |= {task for task, count in counts.items() if count > least}
    return behind, [task for task in beats if task in ahead]


def _describe_waiting(calls: Mapping[str, str], verb: str) -> str:
    tasks_in: dict[str, list[str]] = {}
    for task, call in calls.items():
        tasks_in.setdefault(call, []).append(task)
    return " and ".join(f"{_some_of(tasks)} {verb}in {call}" for call, tasks in tasks_in.items())


def _some_of(tasks: Sequence[str]) -> str:
    return f"{tasks[0]} and {len(tasks) - 1} more" if tasks[2:] else " and ".join(tasks)
