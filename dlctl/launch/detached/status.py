"""How a run stands now, even one whose events have stopped because it has no supervisor."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.agent_client import SpoolReader
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.protocol.frames import JsonObject, encode_frame, read_frame
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.placement.api import parse_stored_config
from dlctl.spec.placement.roles import AnyConfig, run_hosts

NEVER_STARTED = "its launcher was killed before any task started"
_PEEK_SECONDS = 60


def run_status(folder: RunFolder, dialer: Connector | None) -> RunState:
    """It writes nothing, and takes nothing over. With no dialer, it asks no host."""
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
    elif dialer:
        _ask_hosts(state, parse_stored_config(folder.read_run_file()), dialer)
    else:
        state.status = "waiting" if state.detached else "stopped"
    return state


def _ask_hosts(state: RunState, config: AnyConfig, dialer: Connector) -> None:
    launch = state.launches[-1]
    hosts = [
        Host(name, each, launch, HostRequirements(), dialer)
        for name, each in run_hosts(config).items()
    ]
    asked = [run_in_thread(_peek, host, state.offsets.get(host.name, {})) for host in hosts]
    moving, gone, phase = set(), 0, state.phase
    for host, answer in zip(hosts, asked, strict=True):
        try:
            records, pulses = answer.result(_PEEK_SECONDS)
        except AgentGoneError:
            gone += 1
        except (DlctlError, concurrent.futures.TimeoutError):
            state.warnings.append(f"{host.name} does not answer")
        else:
            for record in records:
                state.apply(record | {"time": time.time(), "host": host.name})
            moving |= {pulse["task"] for pulse in pulses if not pulse["frozen"]}
    state.status, state.phase = "running" if moving >= state.tasks.keys() else "waiting", phase
    if gone == len(hosts) and not state.detached:
        state.status = "stopped"


def _peek(host: Host, offsets: dict[str, int]) -> tuple[list[JsonObject], list[JsonObject]]:
    records: list[JsonObject] = []
    spool = SpoolReader(offsets)
    with contextlib.closing(host.open_agent_stream()) as stream:
        try:
            stream.send(encode_frame({"peek": True, "offsets": offsets}))
            while True:
                frame, data = read_frame(stream.receive)
                records += (r for r in spool.parse_records(frame, data) if r["type"] != "output")
                if not data:
                    return records, frame["pulses"]
        except (EOFError, OSError):
            raise HostError(f"lost the connection to {host.name}", host=host.name) from None
