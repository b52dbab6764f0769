"""Watches one generation, and names the one cause when it goes wrong."""

from __future__ import annotations

import math
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dlctl.errors import DlctlError, HostError, SpecError, TrainingError, error_from_record
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.records.state import Event
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.units import format_duration

ROOT_CAUSE_SECONDS = 2.0
"""How long an echo waits for its cause, beyond the time that a silent host is given."""
_SLOWER_THAN_EVER = 10
_LEAST_HANG_SECONDS, _UNKNOWN_PACE_SECONDS = 30, 1800
_BUSY_FACTOR = 10
_MUTE_SECONDS = 2


@dataclass(frozen=True)
class Fault:
    error: DlctlError
    culprits: tuple[str, ...] = ()
    """The tasks that are in no state to save."""
    exception: tuple[object, ...] | None = None
    """What tells an exception in the user's code when it comes again."""
    not_after: CheckpointId | None = None
    """The code that raised must run again, so nothing that peers saved past it may be used."""
    is_certain: bool = False
    is_hang: bool = False
    is_free: bool = False
    """It costs no restart."""


class FailureDetector:
    """`patience` stretches the time that a task gets before it counts as hung."""

    def __init__(
        self,
        seats: Mapping[str, TaskSlot],
        settings: RecoverySettings,
        in_step: bool,
        patience: float,
    ) -> None:
        self.seats = seats
        self.alive = set(seats)
        self.finished: set[str] = set()
        self.saving: set[str] = set()
        self.pulses: dict[str, Event] = {}
        self._settings, self._in_step, self._patience = settings, in_step, patience
        self._failed: set[str] = set()
        self._echo: tuple[float, DlctlError] | None = None

    def on_event(self, event: Event, now: float) -> Fault | None:
        if (task := event["task"]) not in self.alive:
            return None
        match event["type"]:
            case "status" | "script" if event["activity"] == "finished":
                self.finished.add(task)
            case "saving":
                self.saving.add(task)
            case "failure" if task not in self.finished:
                self._failed.add(task)
                if not event["echo"]:
                    return self._exception(task, event)
                self._echo = self._echo or (now, self._error_of(task, event))
            case "exit":
                self.alive.remove(task)
                self.pulses.pop(task, None)
                if task not in self.finished and task not in self._failed:
                    return self._death(task, event)
        return None

    def on_host_gone(self, error: DlctlError) -> Fault | None:
        tasks = self.tasks_on([error.host or ""])
        self.alive -= set(tasks)
        for task in tasks:
            self.pulses.pop(task, None)
        return Fault(error, tasks) if not self.finished.issuperset(tasks) else None

    def check(self, heard: Collection[str], silent: Collection[str], now: float) -> Fault | None:
        pulses = self.live_pulses(heard)
        return (
            self._frozen(pulses)
            or self._lost_host(pulses, silent)
            or self._hang(pulses)
            or self._unexplained_echo(now)
        )

    def live_pulses(self, heard: Collection[str]) -> dict[str, Event]:
        return {task: p for task, p in self.pulses.items() if self.seats[task].host in heard}

    def is_stalled(self, heard: Collection[str]) -> bool:
        pulses = self.live_pulses(heard).values()
        return any(
            p.get("role") == "worker" and _waited(p) >= self._settings.host_timeout for p in pulses
        )

    def tasks_on(self, hosts: Collection[str]) -> tuple[str, ...]:
        return tuple(task for task, seat in self.seats.items() if seat.host in hosts)

    def _who(self, task: str) -> str:
        return f"{task} on {self.seats[task].host}"

    def _error(self, task: str, what: str, *hints: str) -> DlctlError:
        host = self.seats[task].host
        return TrainingError(f"{self._who(task)} {what}", *hints, task=task, host=host)

    def _error_of(self, task: str, event: Event) -> DlctlError:
        error = error_from_record(event["error"])
        error.task, error.host = task, self.seats[task].host
        if not isinstance(error, SpecError):
            error.message = f"{self._who(task)} failed {event['place']}: {error.message}"
        return error

    def _exception(self, task: str, event: Event) -> Fault:
        is_worker, record = self.seats[task].role == "worker", event["error"]
        # Messages hold addresses and the like. Unless workers keep in step, steps differ too.
        lines = [each for each in (record["traceback"] or "").splitlines() if 'File "' in each]
        has_step = self._in_step and is_worker and event["committed"]
        place = (event["place"], event["committed"][1]) if has_step else None
        exception = (record["message"].partition(":")[0], *lines[-1:], place)
        return Fault(
            self._error_of(task, event),
            # A script may have got far between two failures that look the same.
            exception=None if event.get("is_script") else exception,
            not_after=CheckpointId(*event["committed"])
            if is_worker and event["committed"]
            else None,
            is_certain=event["certain"],
        )

    def _death(self, task: str, event: Event) -> Fault:
        if event["code"] == 0 and task in self.saving:
            how, hint = "saved and stopped, as it had lost the launcher", "check the network"
            return Fault(self._error(task, how, hint), is_free=True)
        how, hint = describe_exit(event), "see its log"
        if event.get("reason"):
            hint = f"check the memory and the load of {self.seats[task].host}"
        elif event.get("out_of_memory"):
            hint = "lower training.batch_size or data.loaders, or see `dlctl memory-report`"
            hint = "lower its batch size, or its count of tasks" if event.get("is_script") else hint
        elif event["code"] >= 0:
            how += " before it had finished"
        return Fault(self._error(task, how, hint), (task,))

    def _frozen(self, pulses: Mapping[str, Event]) -> Fault | None:
        for task, pulse in pulses.items():
            if pulse["frozen"] >= self._settings.host_timeout:
                how = f"is frozen: a signal stopped it {format_duration(pulse['frozen'])} ago"
                return Fault(self._error(task, how, "find what sends it SIGSTOP"), (task,))
        return None

    def _lost_host(self, pulses: Mapping[str, Event], silent: Collection[str]) -> Fault | None:
        """Silence alone is no fault: its peers may still be making steps with it."""
        tasks = [task for task in self.tasks_on(silent) if task in self.alive - self.finished]
        if not tasks:
            return None
        peers = [p for p in pulses.values() if p.get("role") != "evaluator"]
        # They began to wait up to a step after it fell silent.
        limit = self._settings.host_timeout / 2
        if peers and not any(_is_held_up(pulse, limit) for pulse in peers):
            return None
        host = self.seats[tasks[0]].host
        problem = f"{host} is lost: it answers neither the launcher nor its peers"
        hint = "check that it is up, and its network"
        return Fault(HostError(problem, hint, host=host, task=tasks[0]), tuple(tasks))

    def _hang(self, pulses: Mapping[str, Event]) -> Fault | None:
        pulses = {t: p for t, p in pulses.items() if "phase" in p and t not in self.finished}
        hint = "if it only needs longer, raise recovery.hang_timeout"
        working = {task: p for task, p in pulses.items() if not _waited(p) and not p["frozen"]}
        for task, pulse in sorted(working.items(), key=lambda each: -_still(each[1])):
            if _still(pulse) > self._work_limit(pulse):
                how = f"has been stuck {_place(pulse)} for {format_duration(_still(pulse))}"
                return Fault(self._error(task, how, hint), (task,), is_hang=True)
        if working or not pulses or len(pulses) < len(self.alive - self.finished):
            return None
        task, pulse = min(pulses.items(), key=lambda each: _waited(each[1]))
        if _waited(pulse) <= self._wait_limit(pulse):
            return None
        how = f"and all its peers have waited for each other for {format_duration(_waited(pulse))}"
        same = "check that every worker makes the same calls to torch.distributed"
        return Fault(self._error(task, how, same, hint), (task,), is_hang=True)

    def _work_limit(self, pulse: Event) -> float:
        given, longest = self._settings.hang_timeout, pulse["longest"]
        stretch = self._patience * (_BUSY_FACTOR if pulse["busy"] or _is_mute(pulse) else 1)
        if longest is None:
            return max(_UNKNOWN_PACE_SECONDS * stretch, 0 if given == "auto" else given)
        if given == "auto":
            return max(_LEAST_HANG_SECONDS * stretch, _SLOWER_THAN_EVER * longest * self._patience)
        return given if pulse["phase"] == "step" else max(given, _SLOWER_THAN_EVER * longest)

    def _wait_limit(self, pulse: Event) -> float:
        given, usual = self._settings.hang_timeout, _SLOWER_THAN_EVER * pulse["longest_wait"]
        if given == "auto" or pulse["longest"] is None:
            return max(_UNKNOWN_PACE_SECONDS * self._patience, usual)
        # A partition looks the same, and is to be found first.
        return max(given, usual, 3 * self._settings.host_timeout)

    def _unexplained_echo(self, now: float) -> Fault | None:
        since, error = self._echo or (math.inf, None)
        if error is None or (
            self.alive and now - since < self._settings.host_timeout + ROOT_CAUSE_SECONDS
        ):
            return None
        if quiet := sorted(self.alive - self.finished - self._failed):
            named = ", ".join(map(self._who, quiet[:5]))
            error.hints.append(f"nothing was heard from {named}; check the network between hosts")
        return Fault(error)


def describe_exit(event: Event) -> str:
    """From a task's `exit`, in words that follow its name."""
    code, names = event["code"], {number.value: number.name for number in signal.Signals}
    if event.get("reason"):
        return f"ended: {event['reason']}"
    if event.get("out_of_memory"):
        return "ran out of memory, and the kernel killed it"
    if code < 0:
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with code {code}"


def _is_mute(pulse: Event) -> bool:
    """A thread holds the GIL, so what it last said may no longer be so."""
    return pulse["mute"] > _MUTE_SECONDS


def _waited(pulse: Event) -> float:
    return 0 if _is_mute(pulse) else pulse.get("waited", 0)


def _is_held_up(pulse: Event, least: float) -> bool:
    """Say whether a task has waited far longer than usual. One on a GPU may wait in any call."""
    usual_wait, usual_work = pulse.get("longest_wait", 0), pulse.get("longest")
    if _waited(pulse) > max(least, 3 * usual_wait):
        return True
    return usual_work is not None and _still(pulse) > max(2 * least, 3 * (usual_work + usual_wait))


def _still(pulse: Event) -> float:
    return pulse["still"] + pulse["mute"]


def _place(pulse: Event) -> str:
    places = {"setup": "setting up", "evaluation": "evaluating", "epoch": "ending an epoch"}
    places["round"] = f"ending the round of step {pulse['step']}"
    return (
        f"at step {pulse['step'] + 1}"
        if pulse["phase"] == "step"
        else places.get(pulse["phase"], "finishing")
    )
