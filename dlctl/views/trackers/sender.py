"""This is the process that follows a run's events and sends them to one tracker.

It is a process of its own, so that a tracker that is slow or down never holds the run up. It keeps
its place in the run folder, so that after a resume another such process goes on from there.
"""

from __future__ import annotations

import fcntl
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlctl.records.debug_log import mask_secrets
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.records.stored_settings import flat_settings
from dlctl.views.tensorboard import scalars_of
from dlctl.views.trackers.clients import TRACKERS, Reading
from dlctl.views.trackers.progress import TrackerProgress

_POLL_SECONDS, _RETRY_SECONDS = 1, 5
_MAX_BATCH = 500
_PATIENCE_SECONDS = 300
"""How long this keeps trying after the run has ended."""
_HANDOVER_SECONDS = 20
"""How long the run may be without a supervisor, as when it is being detached."""
_PRIVATE = ("environment.variables.", "cluster.defaults.", "cluster.hosts.")
"""These settings may hold tokens and paths, which a tracker's other users should not see."""


def main(path: str, name: str) -> None:
    os.nice(10)
    folder = RunFolder(Path(path))
    with TrackerProgress.log_path(folder, name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the sender of an earlier supervisor may still be there
        _Sender(folder, name).run()
    os._exit(0)  # a client's exit handler would mark a run that goes on as finished


def public_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the settings that a tracker may have. URLs and arguments may hold passwords."""
    settings = flat_settings(folder)
    if isinstance(requirements := settings["environment.requirements"], list):
        settings["environment.requirements"] = list(map(mask_secrets, requirements))
    if isinstance(arguments := settings.get("script.args"), list):
        settings["script.args"] = list(map(_masked_argument, ["", *arguments], arguments))
    return {key: value for key, value in settings.items() if not key.startswith(_PRIVATE)}


def _masked_argument(previous: str, argument: str) -> str:
    is_secret = previous.startswith("-") and mask_secrets(f"{previous}=x") == f"{previous}=***"
    return "***" if is_secret and "=" not in previous else mask_secrets(argument)


class _Sender:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder, self._name, self._tracker = folder, name, TRACKERS[name]()
        self._progress = TrackerProgress.load(folder, name)
        self._events = EventReader(folder)
        self._is_open = False
        self._supervised_at = time.monotonic()

    def run(self) -> None:
        while not self._send_new_events() and self._idle_seconds() < _HANDOVER_SECONDS:
            time.sleep(_POLL_SECONDS)
        if self._is_open:
            end = self._events.state.last_end if self._events.state.has_ended else None
            self._retry(lambda: self._tracker.close(end["status"] if end else None))
        self._save(self._events.offset)

    def _send_new_events(self) -> bool:
        """Return whether the run has ended."""
        state, readings = self._events.state, []
        for event in self._events:
            if event["type"] == "run" and state.local_launches[0] != self._progress.launch:
                is_past = self._events.offset <= self._progress.offset and not event.get("is_copy")
                if not is_past:  # a copy of a run folder is another run
                    self._progress = TrackerProgress(
                        state.local_launches[0], offset=self._events.offset
                    )
            if self._events.offset <= self._progress.offset:
                continue
            if event["type"] == "plan" or (event["type"] == "running" and state.script):
                self._describe()
            elif event["type"] == "progress" or event["type"] == "metrics":
                values = {name: v for name, v in scalars_of(event, state) if v is not None}
                readings += [Reading(event["time"], event["step"], values)] if values else []
            if len(readings) == _MAX_BATCH:
                self._log(readings)
        self._log(readings)
        if state.has_ended and self._events.offset > self._progress.offset:
            self._retry(lambda: None)  # so that the end is sent, even if nothing else is new
        return state.has_ended

    def _describe(self) -> None:
        settings = public_settings(self._folder)
        self._retry(lambda: self._tracker.describe(settings, self._events.state.tags))

    def _log(self, readings: list[Reading]) -> None:
        if readings:
            self._retry(lambda: self._tracker.log(readings))
            readings.clear()
            self._save(self._events.offset - self._events.state.has_ended)

    def _retry(self, send: Callable[[], None]) -> None:
        while True:
            try:
                if not self._is_open:
                    run_id = self._tracker.open(self._progress.run_id, self._folder.path)
                    self._is_open, self._progress.run_id = True, run_id
                    self._save(self._progress.offset)
                return send()
            except Exception as error:
                problem = f"{type(error).__name__}: {error}".splitlines()[0][:300]
                if problem != self._progress.error:
                    print(time.ctime(), problem, file=sys.stderr, flush=True)
                self._save(self._progress.offset, problem)
            if self._idle_seconds() > _PATIENCE_SECONDS or not self._folder.events.exists():
                os._exit(1)
            time.sleep(_RETRY_SECONDS)

    def _save(self, offset: int, error: str | None = None) -> None:
        self._progress.offset, self._progress.error = offset, error
        self._progress.save(self._folder, self._name)

    def _idle_seconds(self) -> float:
        """Return for how long the run has had no supervisor on this machine."""
        if self._folder.is_supervised:
            self._supervised_at = time.monotonic()
        return time.monotonic() - self._supervised_at
