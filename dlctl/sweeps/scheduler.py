"""Starts a sweep's staged variants as slots come free, and follows them through their folders."""

from __future__ import annotations

import contextlib
import fcntl
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypedDict

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError, StoppedError
from dlctl.launch.launcher import LaunchOptions
from dlctl.launch.outcome import record_failure_to_start
from dlctl.launch.staged import StagedJob, spawn_staged
from dlctl.protocol.files import write_atomically
from dlctl.records.event_log import EventReader
from dlctl.records.event_writer import AlreadySupervisedError
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.records.sweep_lock import owner_of
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import Address
from dlctl.spec.units import pluralize
from dlctl.sweeps.slots import Slot

_POLL_SECONDS = 0.1
_STOPPED = "the sweep was stopped"


class Schedule(TypedDict):
    """All that the scheduler needs, so that a detached sweep can pass it to another process."""

    runs: dict[str, int]
    """Each variant's folder, with the bytes that it needs on a GPU."""
    slots: list[Slot]
    options: LaunchOptions
    lock: str
    """The path of this scheduler's file, for records/sweep_lock.py."""


def has_finished(state: RunState) -> bool:
    """Return whether a variant is done. One that failed is, unless a host was to blame."""
    blames_host = state.failure and state.failure["exit_code"] == HostError.exit_code
    return state.has_ended and state.status != "stopped" and not blames_host


class _Run:
    def __init__(self, path: str, required_bytes: int) -> None:
        self.folder, self.required_bytes = RunFolder(Path(path)), required_bytes
        self._events = EventReader(self.folder)
        self.state = self._events.state
        self.slot: Slot | None = None
        self.starting: Future[None] | None = None
        self.is_active = self.folder.is_supervised  # it may have outlived an earlier sweep
        self.is_taken = False
        self.read_events()
        self.is_pending = not self.is_active and not has_finished(self.state)

    def read_events(self) -> None:
        for _ in self._events:
            pass

    def update(self) -> None:
        if self.starting and not self.starting.done():
            return
        self.is_active = self.folder.is_supervised
        self.read_events()
        if not self.is_active and not self.state.has_ended:
            hint = f"see {self.folder.supervisor_log}"
            record_failure_to_start(self.folder, HostError("its launcher was killed", hint), None)
            self.read_events()


class Scheduler:
    """Runs a schedule. A later scheduler takes over the variants that it shares with this one."""

    def __init__(self, schedule: Schedule, connector: Connector) -> None:
        self._schedule, self._connector = schedule, connector
        self._lock = Path(schedule["lock"])
        self._runs = [_Run(*each) for each in schedule["runs"].items()]
        hosts = {id(slot): _hosts_of(slot) for slot in schedule["slots"]}
        for run in (run for run in self._runs if run.is_active):
            free = sorted(
                self._free_slots(), key=lambda s: hosts[id(s)].isdisjoint(run.state.hosts)
            )
            run.slot = next(iter(free), None)

    def run(self, on_update: Callable[[list[RunState | None]], None]) -> StoppedError | None:
        """Return once all variants have ended, with the error that stopped them if one did.

        `on_update` gets each variant's state, or None for one that waits for a slot.
        """
        for run in (run for run in self._runs if run.is_pending or run.is_active):
            write_atomically(run.folder.sweep, self._lock.name.encode())
        with self._lock.open("ab") as lock, Interrupts() as interrupts:
            fcntl.flock(lock, fcntl.LOCK_EX)
            while True:
                stop = interrupts.error or (None if self._lock.exists() else StoppedError(_STOPPED))
                for run in (run for run in self._runs if run.is_pending or run.is_active):
                    self._follow(run, is_stopping=stop is not None)
                pending = [run for run in self._runs if run.is_pending]
                for run, slot in zip(pending, self._free_slots(), strict=False):
                    self._start(run, slot)
                on_update([None if r.is_pending or r.is_taken else r.state for r in self._runs])
                if not any(run.is_pending or run.is_active for run in self._runs):
                    break
                time.sleep(_POLL_SECONDS)
            self._lock.unlink(missing_ok=True)
        if taken := sum(run.is_taken for run in self._runs):
            variants = pluralize(taken, "variant")
            return stop or StoppedError(f"another `dlctl sweep` has taken over {variants}")
        return stop

    def _follow(self, run: _Run, is_stopping: bool) -> None:
        owner = owner_of(run.folder)  # `dlctl stop` leaves a variant with none
        if run.is_active:
            run.update()
            if run.is_active and is_stopping:
                run.folder.stop_request.write_text(_STOPPED)
            elif run.is_active and not owner:
                run.folder.stop_request.touch()
        elif owner not in (self._lock, None):
            run.is_pending, run.is_taken = False, True
        elif is_stopping or not owner:
            run.is_pending = False
            run.read_events()
            if not run.state.has_ended:
                with contextlib.suppress(AlreadySupervisedError):
                    reason = _STOPPED if is_stopping else "stopped before its turn"
                    record_failure_to_start(run.folder, StoppedError(reason), None)
                run.read_events()
        if owner == self._lock and not (run.is_active or run.is_pending):
            run.folder.sweep.unlink(missing_ok=True)

    def _free_slots(self) -> list[Slot]:
        free = list(self._schedule["slots"])
        for run in self._runs:
            if run.is_active and run.slot:
                free.remove(run.slot)
        return free

    def _start(self, run: _Run, slot: Slot) -> None:
        job: StagedJob = {
            "options": self._schedule["options"],
            "cluster": slot["cluster"],
            "request": slot["request"],
            "required_bytes": run.required_bytes,
        }
        run.slot, run.is_pending, run.is_active = slot, False, True
        run.state.status, run.state.phase = "running", "starting"
        run.starting = run_in_thread(spawn_staged, run.folder, self._connector, job)


def _hosts_of(slot: Slot) -> set[str]:
    jobs = json.loads(slot["cluster"])["jobs"].values()
    return {Address.parse(text).host for tasks in jobs for text in tasks.values()}


def main(path: str, given: str) -> None:
    """Run a detached sweep's schedule. launch/detached/spawn.py starts this process."""
    fields = json.loads(given)
    Scheduler(fields["schedule"], Connector(**fields["login"])).run(lambda states: None)
