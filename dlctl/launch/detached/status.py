"""Finds the current status of a run, even if it has no supervisor to record its events."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from typing import cast

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.agent_client import SpoolReader
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.protocol.events import Heartbeat, TaskEvent
from dlctl.protocol.frames import encode_frame, read_frame
from dlctl.protocol.session import Peek, SpoolFrame, SpoolOffsets
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.script import AnyConfig

NEVER_STARTED = "its launcher was killed before any task started"
_PEEK_SECONDS = 60


def run_status(folder: RunFolder, connector: Connector | None) -> RunState:
    """Return the run's state, and change nothing. Without a connector, no host is contacted."""
    is_supervised, state = folder.is_supervised, read_state(folder)
    if is_supervised and state.is_offline:
        state.status, state.phase = "waiting", "no host answers"
    if is_supervised or state.has_ended:
        return state
    state.phase = "it has no supervisor"
    if folder.never_started:
        state.status, state.phase = "stopped", NEVER_STARTED
    elif not (state.tasks and state.launches):
        state.status = "stopped"
    elif connector:
        _update_from_hosts(state, parse_stored_config(folder.read_run_file()), connector)
    else:
        state.status = "waiting" if state.detached else "stopped"
    return state


def _update_from_hosts(state: RunState, config: AnyConfig, connector: Connector) -> None:
    """Apply the events that the agents have spooled since the last supervisor exited."""
    hosts = [
        Host(name, settings, state.launches[-1], HostRequirements(), connector)
        for name, settings in run_hosts(config).items()
    ]
    replies = [run_in_thread(_peek, host, state.offsets.get(host.name, {})) for host in hosts]
    active_tasks, agents_gone, phase = set(), 0, state.phase
    for host, reply in zip(hosts, replies, strict=True):
        try:
            events, heartbeats = reply.result(_PEEK_SECONDS)
        except AgentGoneError:
            agents_gone += 1
        except (DlctlError, concurrent.futures.TimeoutError):
            state.warnings.append(f"{host.name} does not answer")
        else:
            for event in events:
                event["time"], event["host"] = time.time(), host.name
                state.apply(event)
            active_tasks |= {beat["task"] for beat in heartbeats if not beat["frozen"]}
    state.status = "running" if active_tasks >= state.tasks.keys() else "waiting"
    state.phase = phase
    if agents_gone == len(hosts) and not state.detached:
        state.status = "stopped"


def _peek(host: Host, offsets: SpoolOffsets) -> tuple[list[TaskEvent], list[Heartbeat]]:
    """Read an agent's new events and its heartbeats, without becoming its supervisor."""
    events: list[TaskEvent] = []
    spool = SpoolReader(offsets)
    with contextlib.closing(host.open_agent_stream()) as stream:
        try:
            stream.send(encode_frame(Peek(peek=True, offsets=offsets)))
            while True:
                message, data = read_frame(stream.receive)
                frame = cast(SpoolFrame, message)
                events += (e for e in spool.parse_records(frame, data) if e["type"] != "output")
                if not data:
                    return events, frame["pulses"]
        except (EOFError, OSError):
            raise HostError(f"lost the connection to {host.name}", host=host.name) from None
