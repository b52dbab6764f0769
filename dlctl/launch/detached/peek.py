"""Reads from a run's agents without becoming their supervisor."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.agent_client import SpoolReader
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.launch.failover.catch_up import missed_events
from dlctl.launch.failover.election import Election
from dlctl.protocol.frames import encode_frame, read_frame
from dlctl.protocol.session import Peek, SpoolFrame, SpoolOffsets
from dlctl.protocol.task_events import Heartbeat, TaskEvent
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import EventWriter, spool_offsets
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.script import AnyConfig
from dlctl.transport.stream import Stream

_PEEK_SECONDS, _EXTRA_SECONDS = 60, 1


class AgentSnapshot(NamedTuple):
    """An agent's events that the run folder lacks, and the state of its tasks."""

    events: list[TaskEvent]
    heartbeats: list[Heartbeat]
    stacks: dict[str, str]


def open_election(state: RunState, config: AnyConfig, connector: Connector) -> Election:
    """Return an election among the run's hosts.

    Where a run's agent has exited, this starts a short-lived one, which reads its journal.
    """
    hosts = run_hosts(config)

    def dial(name: str) -> Stream:
        host = Host(name, hosts[name], state.launches[-1], HostRequirements(), connector)
        return host.open_agent_stream(create=True)

    return Election(dial, _EXTRA_SECONDS)


def record_missed_events(folder: RunFolder, config: AnyConfig, connector: Connector) -> None:
    """Before a resume with these settings, record what its hosts did since the launcher left."""
    before = read_state(folder)
    hosts = before.hosts.keys() & run_hosts(config).keys()
    if not (before.standbys and hosts) or (before.has_ended and not before.is_left_running):
        return
    with (
        contextlib.closing(EventWriter(folder)) as writer,
        contextlib.closing(open_election(before, config, connector)) as election,
    ):
        state, statuses = writer.state, election.poll(hosts, bool)
        with contextlib.suppress(HostError):  # the resume itself reports a host that is down
            for event in missed_events(election, statuses, state, spool_offsets(folder, state)):
                writer.write_as_is(event)
        if before.has_ended and before.last_end and not state.has_ended:
            end = before.last_end
            writer.write({"type": "end", "status": end["status"], "error": end["error"]})


def peek_at_hosts(
    state: RunState,
    config: AnyConfig,
    connector: Connector,
    offsets: Mapping[str, SpoolOffsets],
    *,
    stacks: bool = False,
    output: bool = False,
) -> Iterator[tuple[str, AgentSnapshot | DlctlError]]:
    """Ask the hosts in `offsets` side by side. Yield each one's name, with its answer or error.

    The events include the tasks' printed text only with `output`.
    """
    replies, hosts = {}, run_hosts(config)
    for name, spools in offsets.items():
        host = Host(name, hosts[name], state.launches[-1], HostRequirements(), connector)
        request = Peek(peek=True, offsets=spools, stacks=stacks)
        replies[name] = run_in_thread(_peek, host, request, output)
    concurrent.futures.wait(replies.values(), _PEEK_SECONDS)
    for name, reply in replies.items():
        try:
            yield name, reply.result(0)
        except DlctlError as error:
            yield name, error
        except concurrent.futures.TimeoutError:
            yield name, HostError(f"{name} gave no answer in {_PEEK_SECONDS} s", host=name)


def _peek(host: Host, request: Peek, output: bool) -> AgentSnapshot:
    events: list[TaskEvent] = []
    spool = SpoolReader(request["offsets"])
    with contextlib.closing(host.open_agent_stream()) as stream:
        try:
            stream.send(encode_frame(request))
            while True:
                message, data = read_frame(stream.receive)
                frame = cast(SpoolFrame, message)
                records = spool.parse_records(frame, data)
                events += (each for each in records if output or each["type"] != "output")
                if not data:
                    return AgentSnapshot(events, frame["pulses"], frame.get("stacks", {}))
        except (EOFError, OSError):
            raise HostError(f"lost the connection to {host.name}", host=host.name) from None
