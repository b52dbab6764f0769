"""The process that an agent starts when its run has no supervisor. It imports no torch.

It asks the standby hosts for their votes, and then runs the launcher's own state machine. It exits
when it loses its quorum, when another supervisor takes over, or when the run has ended.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import random
import secrets
import sys
import time
from collections.abc import Iterator
from concurrent.futures import wait
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.bootstrap import AgentGoneError, open_channel
from dlctl.hosts.environment.requirements import SCRIPT_MODULES, TRAINING_MODULES, HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.launch.failover import quorum
from dlctl.launch.failover.catch_up import parse_line
from dlctl.launch.failover.election import Election, Statuses
from dlctl.launch.failover.host_driver import HostDriver, HostEventWriter
from dlctl.launch.failover.journal import ROUTINE_PREFIX, Journal
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.protocol.events import Event
from dlctl.protocol.failover import JournalHead, segment_path
from dlctl.protocol.files import remove_tree, write_chunk
from dlctl.protocol.frames import encode_frame
from dlctl.protocol.paths import JOURNAL_HEAD
from dlctl.protocol.session import Dismiss, HostSupervisorSpec, Lease
from dlctl.records.folder import RunFolder
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.config import RunConfig
from dlctl.transport.stream import Stream

logger = logging.getLogger(__name__)

_EXTRA_SECONDS, _CONNECT_SECONDS = 0.3, 1
_GONE_SECONDS = 30
"""This host ends its agent, and so frees its GPUs, once most others' have been gone this long."""
_TAIL_BYTES = 4 << 20
"""Routine events are read only from the end of the journal, which may hold days of them."""


def main() -> None:
    """Run in the agent's folder, with a `HostSupervisorSpec` on stdin."""
    spec: HostSupervisorSpec = json.loads(sys.stdin.buffer.readline())
    run_in_thread(os.read, 0, 1).add_done_callback(lambda _: os._exit(0))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        _HostSupervisor(spec).run()
    except HostError as error:
        logger.info("this host does not supervise the run: %s", error.message)
    os._exit(0)


class _HostSupervisor:
    """Holds an election among the standby hosts, and supervises the run if it wins."""

    def __init__(self, spec: HostSupervisorSpec) -> None:
        self._spec, self._host = spec, spec["host"]
        self._config = parse_stored_config(spec["run_file"])
        self._head: JournalHead = json.loads(Path(JOURNAL_HEAD).read_bytes())
        """The newest head that is known."""
        self._peers = dict(self._head["peers"])
        self._connector = Connector()
        self._connector.use_peers(self._peers, spec["key"])

    def run(self) -> None:
        others_seen_at = time.monotonic()
        while time.monotonic() < others_seen_at + _GONE_SECONDS:
            with contextlib.closing(Election(self._dial, _EXTRA_SECONDS)) as election:
                hosts = {self._host}.union(*self._head["standbys"])
                statuses = election.poll(
                    hosts, lambda each: quorum.host_can_win(_unsupervised(each))
                )
                if self._host not in _unsupervised(statuses):
                    return None
                self._adopt_newest_head(statuses)
                if quorum.has_quorum(
                    self._head["standbys"], _unsupervised(statuses), is_launcher=False
                ):
                    return self._take_over(election, statuses)
            gone = [
                host for host, why in election.errors.items() if isinstance(why, AgentGoneError)
            ]
            if not quorum.has_quorum(self._head["standbys"][-1:], gone, is_launcher=False):
                others_seen_at = time.monotonic()
            time.sleep(random.uniform(0.3, 1))
        # The others have ended the run while this host was cut off, or they have rebooted.
        dismiss: Dismiss = {"dismiss": True}
        return self._dial(self._host).send(encode_frame(dismiss))

    def _take_over(self, election: Election, polled: Statuses) -> None:
        lease: Lease = self._spec["lease"].copy()
        lease.pop("key", None)  # the agents have it, and this channel is not encrypted
        lease["term"], lease["host"] = quorum.next_term(polled), self._host
        lease["supervisor"] = secrets.token_hex(8)
        votes = election.collect_votes(polled, lease, quorum.host_can_win)
        if self._host not in votes or not quorum.host_can_win(votes):
            raise HostError("too few hosts have voted for it")
        source = self._adopt_newest_head(votes)
        own = votes[self._host]["head"]
        sizes = dict(own["segments"]) if own else {}
        for term, size in self._head["segments"]:
            offset = sizes.get(term, 0)
            for chunk in election.read_segment(source, term, offset, size):
                write_chunk(Path(segment_path(term)), offset, chunk)
                offset += len(chunk)
        self._supervise(lease, list(votes))

    def _supervise(self, lease: Lease, voters: list[str]) -> None:
        folder = RunFolder(Path("supervisor").absolute())
        remove_tree(folder.path)
        folder.path.mkdir()
        writer = HostEventWriter(folder, self._host, _journal_events(self._head))
        state, config = writer.state, self._config
        lease["detached"] |= state.detached
        modules = TRAINING_MODULES if isinstance(config, RunConfig) else SCRIPT_MODULES
        fleet = Fleet(
            run_hosts(config),
            HostRequirements(preload_modules=modules),
            self._connector,
            interrupts := Interrupts(),
            state.launches[-1],
            lease=lease,
        )
        journal = Journal(fleet, writer, Path.cwd(), self._head)
        writer.write(
            {"type": "supervisor", "term": lease["term"], "pid": os.getpid(), "on": self._host}
        )
        cluster = PreparedCluster.from_state(config, state)
        driver = HostDriver(cluster, None, fleet, writer, interrupts, journal=journal)
        connecting = {
            name: run_in_thread(fleet.connect_when_reachable, host, state.offsets.get(name, {}))
            for name, host in fleet.hosts.items()
        }
        wait([connecting[name] for name in voters], 10 * _CONNECT_SECONDS)
        wait(connecting.values(), _CONNECT_SECONDS)
        driver.supervise()

    def _adopt_newest_head(self, statuses: Statuses) -> str:
        """Return the host that has the newest journal."""
        newest = quorum.newest_journal(statuses)
        assert newest, "this host has one"
        source, self._head = newest
        self._peers |= self._head["peers"]
        return source

    def _dial(self, host: str) -> Stream:
        return open_channel(self._connector, host, HostSettings(), "", create=False)


def _unsupervised(statuses: Statuses) -> Statuses:
    """Return the hosts that have no supervisor. Asking others for votes would unseat theirs."""
    return {host: status for host, status in statuses.items() if not status["is_supervised"]}


def _journal_events(head: JournalHead) -> Iterator[Event]:
    unread = sum(size for _, size in head["segments"])
    for term, size in head["segments"]:
        end = unread - size
        with open(segment_path(term), "rb") as file:
            while unread > end and (line := file.readline(unread - end)):
                unread -= len(line)
                is_skipped = unread > _TAIL_BYTES and line.startswith(ROUTINE_PREFIX)
                if not is_skipped and (event := parse_line(line)):
                    yield event
        unread = end
