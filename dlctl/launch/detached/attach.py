"""Watches a run from its folder, and sees to it that it has a supervisor."""

from __future__ import annotations

import time

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError
from dlctl.launch.detached.spawn import spawn_supervisor
from dlctl.launch.detached.status import run_status
from dlctl.records.event_log import EventReader
from dlctl.records.event_writer import EventListener
from dlctl.records.folder import RunFolder
from dlctl.records.logs import LogReader
from dlctl.records.state import RunState

_POLL_SECONDS = 0.1
_MOST_TAKEOVERS, _TAKEOVER_SECONDS = 3, 10
_STOP_SECONDS, _OFFLINE_SECONDS = 15 * 60, 15


def follow_run(
    folder: RunFolder, watcher: EventListener, dialer: Connector, *, stopping: bool = False
) -> RunState:
    """Until the run has ended and its supervisor has left. The watcher gets what is new."""
    try:
        return _follow(folder, watcher, dialer, stopping)
    except FileNotFoundError:
        hint = "it ended before any task had started, or its folder was moved"
        raise DlctlError(f"{folder.path.name} is no longer there", hint) from None


def _follow(
    folder: RunFolder, watcher: EventListener, dialer: Connector, stopping: bool
) -> RunState:
    began = online = time.monotonic()
    events, logs = EventReader(folder), LogReader(folder)
    for _ in events:
        pass
    logs.skip_to_end()
    watcher({"type": "attached", "time": time.time()}, events.state)
    takeovers: list[float] = []
    while True:
        is_supervised = folder.is_supervised
        # While the run goes on, events get their turn between pieces of a long log.
        pieces = logs.next_pieces() if is_supervised else []
        for task, text in pieces if is_supervised else logs:
            watcher({"type": "output", "task": task, "text": text}, events.state)
        for event in events:
            watcher(event, events.state)
        if not is_supervised:
            if events.state.has_ended:
                return events.state
            takeovers = [at for at in takeovers if time.monotonic() - at < _TAKEOVER_SECONDS]
            if len(takeovers) == _MOST_TAKEOVERS:
                raise DlctlError(
                    "the run's supervisor keeps ending", f"see {folder.supervisor_log}"
                )
            takeovers.append(time.monotonic())
            if dialer.prompter:
                run_status(folder, dialer)  # asks now what the supervisor will not be able to
            spawn_supervisor(folder, dialer)
        online = online if events.state.is_offline else time.monotonic()
        if stopping and events.state.detached and time.monotonic() - online > _OFFLINE_SECONDS:
            hint = "it stops once they do; after recovery.return_timeout it counts as stopped"
            raise HostError(f"{folder.path.name} has not stopped, as its hosts do not answer", hint)
        if stopping and time.monotonic() - began > _STOP_SECONDS:
            hint = f"its supervisor, process {events.state.supervisor_pid}, may be suspended"
            raise HostError(f"{folder.path.name} has not stopped yet", hint)
        time.sleep(0 if pieces else _POLL_SECONDS)
