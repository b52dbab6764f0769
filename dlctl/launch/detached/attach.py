"""Follows a run through its folder, for `dlctl attach` and `dlctl stop`."""

from __future__ import annotations

import time

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError
from dlctl.launch.detached.spawn import spawn_supervisor
from dlctl.launch.detached.status import run_status
from dlctl.launch.slurm.follow import follower_of
from dlctl.records.event_log import EventReader
from dlctl.records.event_writer import EventListener
from dlctl.records.folder import RunFolder
from dlctl.records.logs import LogReader
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState

_POLL_SECONDS = 0.1
_MAX_TAKEOVERS, _TAKEOVER_SECONDS = 3, 10
"""Following gives up if this many new supervisors exit within this time."""
_STOP_SECONDS, _OFFLINE_SECONDS = 15 * 60, 15
"""How long `dlctl stop` waits in all, and how long it waits while no host answers."""


def follow_run(
    folder: RunFolder, listener: EventListener, connector: Connector, *, stopping: bool = False
) -> RunState:
    """Pass new events and output to `listener`, until the run has ended and has no supervisor.

    Whenever a run that has not ended lacks a supervisor, this starts one. With `stopping`, it
    raises if the run takes too long to end.
    """
    try:
        if job := SlurmJob.of(folder):
            with follower_of(folder, job, connector) as follower:
                return follower.follow(listener, lambda: stopping)
        return _follow(folder, listener, connector, stopping)
    except FileNotFoundError:
        hint = "it ended before any task had started, or its folder was moved"
        raise DlctlError(f"{folder.path.name} is no longer there", hint) from None


def _follow(
    folder: RunFolder, listener: EventListener, connector: Connector, stopping: bool
) -> RunState:
    began = last_online = time.monotonic()
    events, logs = EventReader(folder), LogReader(folder)
    for _ in events:  # catch up, without showing old events
        pass
    logs.skip_to_end()
    listener({"type": "attached", "time": time.time()}, events.state)
    takeovers: list[float] = []
    while True:
        is_supervised = folder.is_supervised
        # During the run, read a long log in pieces so that it does not delay the events.
        pieces = logs.next_pieces() if is_supervised else []
        for task, text in pieces if is_supervised else logs:
            listener({"type": "output", "task": task, "text": text}, events.state)
        for event in events:
            listener(event, events.state)
        if not is_supervised:
            if events.state.has_ended:
                return events.state
            takeovers = [at for at in takeovers if time.monotonic() - at < _TAKEOVER_SECONDS]
            if len(takeovers) == _MAX_TAKEOVERS:
                raise DlctlError(
                    "the run's supervisor keeps ending", f"see {folder.supervisor_log}"
                )
            takeovers.append(time.monotonic())
            if connector.prompter:
                # Log in now, as the supervisor has no terminal to ask for a passphrase.
                run_status(folder, connector)
            spawn_supervisor(folder, connector)
        last_online = last_online if events.state.is_offline else time.monotonic()
        if stopping and events.state.detached and time.monotonic() - last_online > _OFFLINE_SECONDS:
            hint = "it stops once they do; after recovery.return_timeout it counts as stopped"
            raise HostError(f"{folder.path.name} has not stopped, as its hosts do not answer", hint)
        if stopping and time.monotonic() - began > _STOP_SECONDS:
            hint = f"its supervisor, process {events.state.supervisor_pid}, may be suspended"
            raise HostError(f"{folder.path.name} has not stopped yet", hint)
        time.sleep(0 if pieces else _POLL_SECONDS)
