"""How a run stands now, even one whose events have stopped because it has no supervisor."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time

from dlctl.agent.frames import Message, encode, read_frame
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.connection import SpoolReader
from dlctl.hosts.host import Host
from dlctl.hosts.outfit import Outfit
from dlctl.records.events import state_of
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.kinds import stored_config
from dlctl.spec.roles import AnyConfig, run_hosts
from dlctl.transport.background import in_background
from dlctl.transport.dialer import Dialer

NEVER_BEGAN = "its launcher was killed before any task started"
_PEEK_SECONDS = 60


def standing_of(folder: RunFolder, dialer: Dialer | None) -> RunState:
    """It writes nothing, and takes nothing over. With no dialer, it asks no host."""
    is_supervised, state = folder.is_supervised, state_of(folder)
    if is_supervised and state.is_offline:
        state.status, state.phase = "waiting", "no host answers"
    if is_supervised or state.has_ended:
        return state
    state.phase = "it has no supervisor"
    if folder.never_began:
        state.status, state.phase = "stopped", NEVER_BEGAN
    elif not (state.tasks and state.launches):
        state.status = "stopped"
    elif dialer:
        _ask_hosts(state, stored_config(folder.read_run_file()), dialer)
    else:
        state.status = "waiting" if state.detached else "stopped"
    return state


def _ask_hosts(state: RunState, config: AnyConfig, dialer: Dialer) -> None:
    launch = state.launches[-1]
    hosts = [Host(name, each, launch, Outfit(), dialer) for name, each in run_hosts(config).items()]
    asked = [in_background(_peek, host, state.offsets.get(host.name, {})) for host in hosts]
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


def _peek(host: Host, offsets: dict[str, int]) -> tuple[list[Message], list[Message]]:
    records: list[Message] = []
    spool = SpoolReader(offsets)
    with contextlib.closing(host.dial()) as stream:
        try:
            stream.send(encode({"peek": True, "offsets": offsets}))
            while True:
                frame, data = read_frame(stream.receive)
                records += (r for r in spool.records_in(frame, data) if r["type"] != "output")
                if not data:
                    return records, frame["pulses"]
        except (EOFError, OSError):
            raise HostError(f"lost the connection to {host.name}", host=host.name) from None
