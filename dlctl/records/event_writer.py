"""This module writes a run's events and task logs, and passes each event on to listeners."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable
from typing import cast
from urllib.parse import quote, unquote

from dlctl.errors import HostError
from dlctl.protocol.events import Event
from dlctl.protocol.files import remove_tree
from dlctl.protocol.task_events import OutputEvent
from dlctl.records.event_history import EventHistory
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.records.result import strict_json
from dlctl.records.state import RunState

EventListener = Callable[[Event, RunState], None]
"""A function that is called with each event, and with the run's state after that event."""

_LOCK_SECONDS = 0.5  # A command that only checks for a supervisor holds the lock for a moment.
_OUTPUT_OFFSET_PREFIX = ".logged-"


class AlreadySupervisedError(HostError):
    """The run already has a supervisor, and can have only one."""


class EventWriter:
    """This appends to events.jsonl, and holds its lock. The holder is the run's supervisor.

    With `provisional`, events are kept in memory until a generation starts, so that a `--resume`
    that fails before then leaves the run as it was.
    """

    def __init__(
        self, folder: RunFolder, *listeners: EventListener, provisional: bool = False
    ) -> None:
        self.folder = folder
        self.host: str | None = None
        """The host that this supervisor runs on, unless it is the launcher."""
        self.on_record: Callable[[list[Event]], None] | None = None
        """Gets the events that a supervisor on a host would need."""
        self.has_started_generation = False
        self._listeners = listeners
        self._pending: list[bytes] | None = [] if provisional else None
        self._file = folder.events.open("ab", buffering=0)
        try:
            self._lock()
        except BaseException:
            self._file.close()
            raise
        reader = EventReader(folder)
        self.history = EventHistory()
        for event in reader:
            self.history.add(event)
        self._file.truncate(reader.offset)  # Drop a last line that a crash cut short.
        self.state = reader.state

    def now(self) -> float:
        """Return the launcher's time."""
        return time.time()

    def write(self, event: Event) -> None:
        """Record an event that is new. As hosts' clocks differ, theirs becomes `host_time`."""
        fields = dict(event)
        if "time" in fields:
            fields["host_time"] = fields.pop("time")
        self.write_as_is(cast(Event, {"time": self.now(), **fields}))

    def write_as_is(self, event: Event) -> None:
        """Write an event, apply it to `state`, and call the listeners.

        A task's output goes to its log instead. A warning that was already recorded is dropped.
        """
        if event["type"] == "warning" and event["text"] in self.state.warnings:
            return
        if logged := text_for_log(event):
            self.log(*logged)
        self._store(event)
        for listener in self._listeners:
            listener(event, self.state)

    def log(self, task: str, text: str) -> None:
        """Append text to a task's log."""
        self.folder.logs.mkdir(exist_ok=True)
        with self.folder.log(task).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def close(self) -> None:
        """Release the lock. If the run has ended, remove the files that only a supervisor needs."""
        if self.state.has_ended:
            offset_files = self.folder.path.glob(f"{_OUTPUT_OFFSET_PREFIX}*")
            for path in [*offset_files, self.folder.stop_request]:
                path.unlink(missing_ok=True)
            remove_tree(self.folder.journal)
        self._file.close()

    def _store(self, event: Event) -> None:
        if event["type"] == "output":
            self._save_output_offset(event)
        else:
            self.has_started_generation |= event["type"] == "generation"
            self._append(json.dumps(strict_json(event)).encode() + b"\n")
            self.state.apply(event)
        if (kept := self.history.add(event)) and self.on_record:
            self.on_record(kept)

    def _append(self, line: bytes) -> None:
        if self._pending is not None:
            self._pending.append(line)
            if not self.has_started_generation:
                return
            line, self._pending = b"".join(self._pending), None
        while line:
            line = line[self._file.write(line) :]

    def _save_output_offset(self, event: OutputEvent) -> None:
        """Output is not in events.jsonl, so its offset in the spool goes in a file of its own."""
        path = self.folder.path / f"{_OUTPUT_OFFSET_PREFIX}{quote(event['host'], safe='')}"
        # The text has a fixed width and is overwritten in place, so a crash never leaves it empty.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
            file.write("{} {:<20}".format(*event["spool"]).encode())

    def _lock(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    problem = f"{self.folder.path.name} is running"
                    hint = "watch it with `dlctl attach`, or end it with `dlctl stop`"
                    raise AlreadySupervisedError(problem, hint) from None
                time.sleep(0.02)
            except OSError:
                return None  # Some network file systems have no locks.


def spool_offsets(folder: RunFolder, state: RunState) -> dict[str, dict[str, int]]:
    """Return how far the events and logs have got in each spool, by host and spool ID."""
    offsets = {host: dict(spools) for host, spools in state.offsets.items()}
    for path in folder.path.glob(f"{_OUTPUT_OFFSET_PREFIX}*"):
        with contextlib.suppress(ValueError):
            spool_id, offset = path.read_text().split()
            host = unquote(path.name.removeprefix(_OUTPUT_OFFSET_PREFIX))
            spools = offsets.setdefault(host, {})
            spools[spool_id] = max(spools.get(spool_id, 0), int(offset))
    return offsets


def text_for_log(event: Event) -> tuple[str, str] | None:
    """Return a task and what this event adds to its log: its output, a traceback or its stack."""
    if event["type"] == "output":
        return event["task"], event["text"]
    # A script has printed its traceback itself, and a secondary failure's would only mislead.
    if event["type"] == "failure" and not (event["echo"] or event.get("is_script")):
        return event["task"], event["error"]["traceback"] or f"{event['error']['message']}\n"
    if event["type"] == "fault" and event["is_hang"] and (task := event["error"]["task"]):
        return task, event["error"]["traceback"] or ""
    return None
