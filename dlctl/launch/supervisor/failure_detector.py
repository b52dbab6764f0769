"""Detects crashed, frozen and hung tasks and dead hosts, and names the root cause."""

from __future__ import annotations

import math
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dlctl.errors import DlctlError, HostError, SpecError, TrainingError, error_from_record
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.script_stalls import Stall, find_stall
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.task_events import ExitEvent, FailureEvent, Heartbeat, TaskEvent
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.units import format_duration

ROOT_CAUSE_SECONDS = 2.0
"""How long a secondary failure waits for its root cause, on top of `recovery.host_timeout`."""
_HANG_FACTOR = 10
"""A task hangs if it takes this many times longer than it ever has."""
_MIN_HANG_SECONDS = 30
_FIRST_PASS_SECONDS = 1800
"""The hang timeout while a task's usual pace is not yet known."""
_BUSY_FACTOR = 10
"""A task that is using the CPU gets this many times longer."""
_STALE_HEARTBEAT_SECONDS = 2
_TIMEOUT_EVIDENCE_SECONDS = 15
"""For how long a stall explains a timeout. A rank that has timed out may be slow to exit."""


class ExceptionSignature(NamedTuple):
    """Recognises an exception when it repeats. The message is left out, as it may vary."""

    kind: str
    innermost_frame: str | None
    position: tuple[str, int] | None
    """Where in training it was raised, and the last committed step, if workers are in lockstep."""


@dataclass(frozen=True)
class Fault:
    """The root cause of a generation's failure, and what it means for the restart."""

    error: DlctlError
    culprits: tuple[str, ...] = ()
    """The tasks that are dead or stuck, and so cannot save a checkpoint."""
    exception: ExceptionSignature | None = None
    not_after: CheckpointId | None = None
    """The code that raised must run again, so no checkpoint after this one may be used."""
    is_fatal: bool = False
    """True if a restart would meet the same error."""
    is_hang: bool = False
    is_uncounted: bool = False
    """True if the restart does not count against `recovery.max_restarts`."""


class FailureDetector:
    """Watches the events and heartbeats of one generation, and returns a `Fault` when it fails.

    When one task dies, its peers fail too, with errors such as "connection reset". Such a
    secondary failure is reported only if no root cause turns up in time.

    `in_lockstep` says that all workers take each step together. `timeout_multiplier` lengthens
    the time that a task gets before it counts as hung.
    """

    def __init__(
        self,
        slots: Mapping[str, TaskSlot],
        settings: RecoverySettings,
        in_lockstep: bool,
        timeout_multiplier: float,
    ) -> None:
        self.slots = slots
        self.running = set(slots)
        """The tasks that have neither exited nor lost their agent."""
        self.finished: set[str] = set()
        self.saving: set[str] = set()
        self.heartbeats: dict[str, Heartbeat] = {}
        self._settings, self._in_lockstep = settings, in_lockstep
        self._timeout_multiplier = timeout_multiplier
        self._failed: set[str] = set()
        self._secondary_failure: tuple[float, DlctlError] | None = None
        """The time and the error of the first secondary failure."""
        self._exited_scripts: list[str] = []
        self._stall: Stall | None = None
        self._last_blame: tuple[float, Stall] | None = None
        """The last stall of a script that had a culprit, and when it was last seen."""
        self._warned_seconds = 0.0

    def on_event(self, event: TaskEvent, now: float) -> Fault | None:
        if (task := event["task"]) not in self.running:
            return None
        match event["type"]:
            case "status" | "script" if event["activity"] == "finished":
                self.finished.add(task)
                if event["type"] == "script" and self.slots[task].role == "worker":
                    self._exited_scripts.append(task)
            case "saving":
                self.saving.add(task)
            case "failure" if task not in self.finished:
                self._failed.add(task)
                if not event["echo"]:
                    return self._exception_fault(task, event)
                if event.get("is_timeout") and (fault := self._timeout_fault(now)):
                    return fault
                if not self._secondary_failure:
                    self._secondary_failure = now, self._error_from_event(task, event)
            case "exit":
                self.running.remove(task)
                self.heartbeats.pop(task, None)
                if task not in self.finished and task not in self._failed:
                    return self._exit_fault(task, event)
        return None

    def on_agent_lost(self, error: DlctlError) -> Fault | None:
        tasks = self._tasks_on([error.host or ""])
        self.running -= set(tasks)
        for task in tasks:
            self.heartbeats.pop(task, None)
        return Fault(error, tasks) if not self.finished.issuperset(tasks) else None

    def check(
        self, alive_hosts: Collection[str], silent_hosts: Collection[str], now: float
    ) -> Fault | None:
        """Look for the faults that send no event, and show only in the heartbeats."""
        heartbeats = self.heartbeats_on(alive_hosts)
        return (
            self._find_frozen_task(heartbeats)
            or self._find_dead_host(heartbeats, silent_hosts)
            or self._find_hang(heartbeats)
            or self._find_script_hang(heartbeats, now)
            or self._find_unexplained_failure(now)
        )

    def new_stall_warning(self) -> DlctlError | None:
        """After `check`, describe a script's stall if a further warning about it is due."""
        stall, warned = self._stall, self._warned_seconds
        self._warned_seconds = stall.warning_seconds if stall else 0
        if not stall or stall.warning_seconds <= warned:
            return None
        return self._task_error(stall.task, stall.problem(stall.warning_seconds), stall.hint)

    def heartbeats_on(self, hosts: Collection[str]) -> dict[str, Heartbeat]:
        return {t: beat for t, beat in self.heartbeats.items() if self.slots[t].host in hosts}

    def is_stalled(self, alive_hosts: Collection[str]) -> bool:
        """Return whether a worker has waited for its peers for `recovery.host_timeout`."""
        return any(
            beat.get("role") == "worker" and _seconds_waiting(beat) >= self._settings.host_timeout
            for beat in self.heartbeats_on(alive_hosts).values()
        )

    # Faults that an event reports

    def _exception_fault(self, task: str, event: FailureEvent) -> Fault:
        record, fields = event["error"], event["committed"]
        committed = CheckpointId(*fields) if fields and self.slots[task].role == "worker" else None
        frames = [line for line in (record["traceback"] or "").splitlines() if 'File "' in line]
        signature = ExceptionSignature(
            kind=record["message"].partition(":")[0],
            innermost_frame=frames[-1] if frames else None,
            position=(event["place"], committed.step) if committed and self._in_lockstep else None,
        )
        return Fault(
            self._error_from_event(task, event),
            # A script may have made much progress between two failures that look the same.
            exception=None if event.get("is_script") else signature,
            not_after=committed,
            is_fatal=event["certain"],
        )

    def _exit_fault(self, task: str, event: ExitEvent) -> Fault:
        if event["code"] == 0 and task in self.saving:
            problem, hint = "saved and stopped, as it had lost the launcher", "check the network"
            return Fault(self._task_error(task, problem, hint), is_uncounted=True)
        problem, hint = describe_exit(event), "see its log"
        if event.get("reason"):
            hint = f"check the memory and the load of {self.slots[task].host}"
        elif event.get("out_of_memory") and event.get("is_script"):
            hint = "lower its batch size, or its count of tasks"
        elif event.get("out_of_memory"):
            hint = "lower training.batch_size or data.loaders, or see `dlctl memory-report`"
        elif event["code"] >= 0:
            problem += " before it had finished"
        return Fault(self._task_error(task, problem, hint), (task,))

    def _timeout_fault(self, now: float) -> Fault | None:
        """Blame the rank that never arrived, in place of the one that gave up waiting for it."""
        seen, stall = self._last_blame or (-math.inf, None)
        if stall is None or now - seen > _TIMEOUT_EVIDENCE_SECONDS:
            return None
        hint = "if it only needs longer, raise the timeout of init_process_group"
        return self._stall_fault(stall, None, hint)

    # Faults that only heartbeats and timeouts show

    def _find_frozen_task(self, heartbeats: Mapping[str, Heartbeat]) -> Fault | None:
        for task, beat in heartbeats.items():
            if beat["frozen"] >= self._settings.host_timeout:
                problem = f"is frozen: a signal stopped it {format_duration(beat['frozen'])} ago"
                return Fault(self._task_error(task, problem, "find what sends it SIGSTOP"), (task,))
        return None

    def _find_dead_host(
        self, heartbeats: Mapping[str, Heartbeat], silent_hosts: Collection[str]
    ) -> Fault | None:
        """Find a silent host whose peers are blocked too. If they are not, it is still training."""
        unfinished = self.running - self.finished
        tasks = [task for task in self._tasks_on(silent_hosts) if task in unfinished]
        if not tasks:
            return None
        peers = [beat for beat in heartbeats.values() if beat.get("role") != "evaluator"]
        # The peers began to wait up to one step after the host fell silent.
        min_seconds = self._settings.host_timeout / 2
        if peers and not any(_is_blocked(beat, min_seconds) for beat in peers):
            return None
        host = self.slots[tasks[0]].host
        problem = f"{host} is lost: it answers neither the launcher nor its peers"
        hint = "check that it is up, and its network"
        return Fault(HostError(problem, hint, host=host, task=tasks[0]), tuple(tasks))

    def _find_hang(self, heartbeats: Mapping[str, Heartbeat]) -> Fault | None:
        """Find one task that is stuck in its own work, or else a deadlock among all tasks."""
        beats = {t: b for t, b in heartbeats.items() if "phase" in b and t not in self.finished}
        hint = "if it only needs longer, raise recovery.hang_timeout"
        working = {t: b for t, b in beats.items() if not _seconds_waiting(b) and not b["frozen"]}
        for task in sorted(working, key=lambda task: -_seconds_since_progress(beats[task])):
            beat = beats[task]
            if (stuck := _seconds_since_progress(beat)) > self._work_timeout(beat):
                problem = f"has been stuck {_describe_phase(beat)} for {format_duration(stuck)}"
                return Fault(self._task_error(task, problem, hint), (task,), is_hang=True)
        if working or not beats or len(beats) < len(self.running - self.finished):
            return None
        task = min(beats, key=lambda task: _seconds_waiting(beats[task]))
        if (waited := _seconds_waiting(beats[task])) <= self._deadlock_timeout(beats[task]):
            return None
        problem = f"and all its peers have waited for each other for {format_duration(waited)}"
        same_calls = "check that every worker makes the same calls to torch.distributed"
        return Fault(self._task_error(task, problem, same_calls, hint), (task,), is_hang=True)

    def _find_script_hang(self, heartbeats: Mapping[str, Heartbeat], now: float) -> Fault | None:
        """Find a script's stall. It is a fault once it has lasted for `recovery.hang_timeout`."""
        workers = [task for task, slot in self.slots.items() if slot.role == "worker"]
        unfinished = [task for task in workers if task not in self.finished]
        beats = {task: heartbeats[task] for task in unfinished if task in heartbeats}
        is_whole = len(beats) == len(unfinished) and not self._failed
        stall = find_stall(beats, self._exited_scripts) if is_whole else None
        self._stall = stall
        if stall and stall.has_culprit:
            self._last_blame = now, stall
        limit = self._settings.hang_timeout
        if stall is None or limit == "auto" or stall.seconds < limit:
            return None
        hint = "if it only needs longer, raise recovery.hang_timeout"
        return self._stall_fault(stall, stall.seconds, hint)

    def _stall_fault(self, stall: Stall, seconds: float | None, hint: str) -> Fault:
        hints = [hint] if stall.kind in ("own code", "no steps") else [stall.hint, hint]
        # The culprit is not killed at once, as it may be able to save when it gets SIGTERM.
        return Fault(self._task_error(stall.task, stall.problem(seconds), *hints), is_hang=True)

    def _work_timeout(self, beat: Heartbeat) -> float:
        setting, longest = self._settings.hang_timeout, beat["longest"]
        is_busy = beat["busy"] or _is_stale(beat)
        multiplier = self._timeout_multiplier * (_BUSY_FACTOR if is_busy else 1)
        if longest is None:
            return max(_FIRST_PASS_SECONDS * multiplier, 0 if setting == "auto" else setting)
        if setting == "auto":
            by_pace = _HANG_FACTOR * longest * self._timeout_multiplier
            return max(_MIN_HANG_SECONDS * multiplier, by_pace)
        return setting if beat["phase"] == "step" else max(setting, _HANG_FACTOR * longest)

    def _deadlock_timeout(self, beat: Heartbeat) -> float:
        setting, by_pace = self._settings.hang_timeout, _HANG_FACTOR * beat["longest_wait"]
        if setting == "auto" or beat["longest"] is None:
            return max(_FIRST_PASS_SECONDS * self._timeout_multiplier, by_pace)
        # A network partition looks like a deadlock, so leave time to detect that first.
        return max(setting, by_pace, 3 * self._settings.host_timeout)

    def _find_unexplained_failure(self, now: float) -> Fault | None:
        """Report a secondary failure after all, if no root cause has turned up."""
        since, error = self._secondary_failure or (math.inf, None)
        if error is None:
            return None
        if self.running and now - since < self._settings.host_timeout + ROOT_CAUSE_SECONDS:
            return None
        if self._exited_scripts:
            task, hint = self._exited_scripts[0], "every rank must take the same number of steps"
            problem = "exited with code 0 while its peers still needed it"
            return Fault(self._task_error(task, problem, f"then {error.message}", hint))
        if quiet := sorted(self.running - self.finished - self._failed):
            names = ", ".join(map(self._describe_task, quiet[:5]))
            error.hints.append(f"nothing was heard from {names}; check the network between hosts")
        return Fault(error)

    # Helpers

    def _tasks_on(self, hosts: Collection[str]) -> tuple[str, ...]:
        return tuple(task for task, slot in self.slots.items() if slot.host in hosts)

    def _describe_task(self, task: str) -> str:
        return f"{task} on {self.slots[task].host}"

    def _task_error(self, task: str, problem: str, *hints: str) -> DlctlError:
        message = f"{self._describe_task(task)} {problem}"
        return TrainingError(message, *hints, task=task, host=self.slots[task].host)

    def _error_from_event(self, task: str, event: FailureEvent) -> DlctlError:
        error = error_from_record(event["error"])
        error.task, error.host = task, self.slots[task].host
        if not isinstance(error, SpecError):
            error.message = f"{self._describe_task(task)} failed {event['place']}: {error.message}"
        return error


def describe_exit(event: ExitEvent) -> str:
    """Say how a task ended, in words that can follow the task's name."""
    code, names = event["code"], {number.value: number.name for number in signal.Signals}
    if event.get("reason"):
        return f"ended: {event['reason']}"
    if event.get("out_of_memory"):
        return "ran out of memory, and the kernel killed it"
    if code < 0:
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with code {code}"


def _is_stale(beat: Heartbeat) -> bool:
    """Return whether the heartbeat is out of date, as it is when a thread holds the GIL."""
    return beat["mute"] > _STALE_HEARTBEAT_SECONDS


def _seconds_waiting(beat: Heartbeat) -> float:
    return 0 if _is_stale(beat) else beat.get("waited", 0)


def _seconds_since_progress(beat: Heartbeat) -> float:
    return beat["still"] + beat["mute"]


def _is_blocked(beat: Heartbeat, min_seconds: float) -> bool:
    """Return whether a task has waited for its peers far longer than usual."""
    usual_wait, usual_work = beat.get("longest_wait", 0), beat.get("longest")
    if _seconds_waiting(beat) > max(min_seconds, 3 * usual_wait):
        return True
    if usual_work is None:
        return False
    # A task on a GPU may block in any call, and then it does not know that it is waiting.
    return _seconds_since_progress(beat) > max(2 * min_seconds, 3 * (usual_work + usual_wait))


def _describe_phase(beat: Heartbeat) -> str:
    descriptions = {
        "setup": "setting up",
        "step": f"at step {beat['step'] + 1}",
        "round": f"ending the round of step {beat['step']}",
        "evaluation": "evaluating",
        "epoch": "ending an epoch",
    }
    return descriptions.get(beat["phase"], "finishing")
