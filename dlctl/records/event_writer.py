"""Writes a run's events and logs, and passes them on to whoever watches."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from dlctl.errors import HostError
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.records.result import strict_json
from dlctl.records.state import Event, RunState

EventListener = Callable[[Event, RunState], None]

_LOCK_SECONDS = 0.5  # one who only looks holds the lock for a moment
_LOGGED = ".logged-"


class AlreadySupervisedError(HostError):
    """The run has a supervisor, and can have only one."""


class EventWriter:
    """Whoever has it is the run's supervisor.

    With `provisional`, nothing is written until a generation begins, so that a resumption that
    comes to nothing leaves the run as it was.
    """

    def __init__(
        self, folder: RunFolder, *watchers: EventListener, provisional: bool = False
    ) -> None:
        self.folder = folder
        self.has_started_generation = False
        """It has recorded the start of a generation."""
        self._watchers = watchers
        self._held: list[bytes] | None = [] if provisional else None
        self._events = folder.events.open("ab", buffering=0)
        try:
            self._lock()
        except BaseException:
            self._events.close()
            raise
        reader = EventReader(folder)
        self.last_generation_events: list[Event] = []
        """What earlier supervisors recorded of the last generation, its figures aside."""
        for event in reader:
            if event["type"] == "generation":
                self.last_generation_events = []
            if event["type"] not in ("progress", "spans", "metrics") and not _is_routine(event):
                self.last_generation_events.append(event)
        self._events.truncate(reader.offset)  # a line that a crash tore
        self.state = reader.state

    def record(self, type: str, **fields: Any) -> None:
        self.write({"type": type, **fields})

    def write(self, event: Event) -> None:
        """`time` is always the launcher's, as hosts' clocks differ; theirs is `host_time`."""
        event = dict(event)
        if "time" in event:
            event["host_time"] = event.pop("time")
        event = {"time": time.time(), **event}
        if event["type"] == "warning" and event["text"] in self.state.warnings:
            return
        if event["type"] == "output":
            self.log(event["task"], event["text"])
            self._note_logged(event)
        else:
            self.has_started_generation |= event["type"] == "generation"
            self._write(json.dumps(strict_json(event)).encode() + b"\n")
            self.state.apply(event)
        for watcher in self._watchers:
            watcher(event, self.state)

    def log(self, task: str, text: str) -> None:
        self.folder.logs.mkdir(exist_ok=True)
        with self.folder.log(task).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def offsets(self) -> dict[str, dict[str, int]]:
        """How much of each host's spool is in the events and the logs."""
        offsets = {host: dict(own) for host, own in self.state.offsets.items()}
        for path in self.folder.path.glob(f"{_LOGGED}*"):
            with contextlib.suppress(ValueError):
                birth, offset = path.read_text().split()
                own = offsets.setdefault(unquote(path.name.removeprefix(_LOGGED)), {})
                own[birth] = max(own.get(birth, 0), int(offset))
        return offsets

    def close(self) -> None:
        if self.state.has_ended:
            for path in [*self.folder.path.glob(f"{_LOGGED}*"), self.folder.stop_request]:
                path.unlink(missing_ok=True)
        self._events.close()

    def _write(self, line: bytes) -> None:
        if self._held is not None:
            self._held.append(line)
            if not self.has_started_generation:
                return
            line, self._held = b"".join(self._held), None
        while line:
            line = line[self._events.write(line) :]

    def _note_logged(self, event: Event) -> None:
        """Output is no event, so its place in the spool is kept apart."""
        path = self.folder.path / f"{_LOGGED}{quote(event['host'], safe='')}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
            file.write("{} {:<20}".format(*event["spool"]).encode())

    def _lock(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.flock(self._events, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    hint = "watch it with `dlctl attach`, or end it with `dlctl stop`"
                    raise AlreadySupervisedError(
                        f"{self.folder.path.name} is running", hint
                    ) from None
                time.sleep(0.02)
            except OSError:
                return None  # some network file systems have no locks


def _is_routine(event: Event) -> bool:
    return event["type"] == "saved" or (
        event["type"] == "status" and event["activity"] != "finished"
    )
