"""Supervises a run from the launcher's machine, and takes it back after a failover."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import wait

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.agent_client import ReplacedByHostError, ReplacedError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.gpu_claims import new_claimant
from dlctl.launch.detached.peek import open_election
from dlctl.launch.failover import quorum
from dlctl.launch.failover.catch_up import missed_events
from dlctl.launch.failover.election import Election, Statuses
from dlctl.launch.failover.journal import Journal
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.supervisor.driver import Driver, left_running
from dlctl.protocol.events import Event
from dlctl.protocol.failover import JournalHead
from dlctl.protocol.session import Lease
from dlctl.protocol.task_context import DETACHED_TIMEOUT_SECONDS
from dlctl.records.event_writer import EventWriter, spool_offsets
from dlctl.signals import Interrupts
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.units import format_duration

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
"""How long supervision waits for all hosts. Slower ones keep connecting in the background."""
_RETRY_SECONDS, _LONGEST_TRY_SECONDS = 1, 65


class Supervision:
    """One process's supervision of a launch. Close it to end the agents.

    Call `open_fleet`, provision its hosts and call `start`. Or, for a run that is under way, call
    `take_over`. Both return true once the run has succeeded, and false once it has been detached.
    """

    def __init__(
        self,
        config: AnyConfig,
        requirements: HostRequirements,
        connector: Connector,
        writer: EventWriter,
        interrupts: Interrupts,
        claim_id: str | None = None,
    ) -> None:
        self._claimant = new_claimant("run", writer.folder.path.name, claim_id)
        self.on_event: Callable[[Event], None] = lambda event: None
        """Sees each task event before it is recorded, and may amend it."""
        self.can_detach: Callable[[], bool] = lambda: False
        self._config, self._requirements, self._connector = config, requirements, connector
        self._writer, self._state, self._interrupts = writer, writer.state, interrupts
        self._hosts = run_hosts(config)
        self._has_standbys = bool(writer.state.standbys)
        self._fleet: Fleet | None = None
        self._key = (self._has_standbys and writer.folder.read_key()) or secrets.token_hex(32)

    def open_fleet(self) -> Fleet:
        """Record this process as the supervisor of a new launch, and return its hosts."""
        backends = (self._connector.backend_for(*host) for host in self._hosts.items())
        is_remote = not all(backend.is_local for backend in backends)
        self._has_standbys = is_remote and self._config.recovery.failover
        return self._become_supervisor(self._new_lease(self._state.supervisor_epoch + 1))

    def start(self, cluster: PreparedCluster, inputs: RunInputs) -> bool:
        fleet = self._fleet
        assert fleet
        if self._has_standbys:
            self._writer.folder.write_key(self._key)
        try:
            with contextlib.ExitStack() as cleanup:
                head: JournalHead = {"segments": [], "standbys": [], "peers": {}}
                driver = self._make_driver(cluster, inputs, fleet, head, cleanup)
                if driver.standby_setup:
                    fleet.for_each(driver.standby_setup.set_up)
                driver.start()
                return self._drive(driver, fleet)
        except ReplacedByHostError:
            fleet.resign()
        return self.take_over(cluster, inputs)

    def take_over(self, cluster: PreparedCluster, inputs: RunInputs) -> bool:
        self._interrupts.stop_request = self._writer.folder.stop_request
        while True:
            try:
                with contextlib.ExitStack() as cleanup:
                    return self._take_over_once(cluster, inputs, cleanup)
            except ReplacedByHostError:
                assert self._fleet
                self._fleet.resign()

    def close(self) -> None:
        if self._fleet:
            self._fleet.close()

    def leave_agents_running(self) -> None:
        if self._fleet:
            self._fleet.leave_agents_running()

    def _take_over_once(
        self, cluster: PreparedCluster, inputs: RunInputs, cleanup: contextlib.ExitStack
    ) -> bool:
        head: JournalHead = {"segments": [], "standbys": [], "peers": {}}
        lease, votes = self._new_lease(self._state.supervisor_epoch + 1), None
        with contextlib.ExitStack() as electing:
            if self._has_standbys:
                lease, votes = self._win_election(electing)
                head["standbys"] = self._standbys_needed(votes)
                head["peers"] = _peers(votes, cluster)
            fleet = self._become_supervisor(lease)
            driver = self._make_driver(cluster, inputs, fleet, head, cleanup)
            offsets = spool_offsets(self._writer.folder, self._state)
            connecting = {
                name: run_in_thread(fleet.connect_when_reachable, host, offsets.get(name, {}))
                for name, host in fleet.hosts.items()
            }
            wait([connecting[name] for name in votes or connecting], _CONNECT_SECONDS)
        driver.take_over()
        return self._drive(driver, fleet)

    def _drive(self, driver: Driver, fleet: Fleet) -> bool:
        def can_detach() -> bool:
            # The setup may have left a warning in the inbox, which the user should see.
            is_set_up = not driver.standby_setup or driver.standby_setup.is_done
            return self.can_detach() and is_set_up and fleet.inbox.empty()

        if driver.run(until=can_detach):
            return True
        logger.info("detaching from the run")
        fleet.for_each(lambda host: host.client.detach(), fleet.reachable())
        fleet.leave_agents_running()
        self._writer.write({"type": "detached"})
        driver.commit_journal()
        return False

    def _make_driver(
        self,
        cluster: PreparedCluster,
        inputs: RunInputs,
        fleet: Fleet,
        head: JournalHead,
        cleanup: contextlib.ExitStack,
    ) -> Driver:
        writer, journal = self._writer, None
        if self._has_standbys:
            journal = Journal(fleet, writer, writer.folder.journal, head)
            cleanup.callback(journal.close)
        return Driver(cluster, inputs, fleet, writer, self._interrupts, self.on_event, journal)

    def _new_lease(self, term: int) -> Lease:
        config = self._config
        lease: Lease = {
            "supervisor": secrets.token_hex(8),
            "term": term,
            "detached": self._state.detached,
            "patience": config.recovery.launcher_seconds,
            "key": self._key,
            "claimant": self._claimant,
            "has_standbys": self._has_standbys,
        }
        if isinstance(config, RunConfig):
            lease["keep"] = config.checkpoint.keep
        return lease

    def _become_supervisor(self, lease: Lease) -> Fleet:
        self._writer.write({"type": "supervisor", "term": lease["term"], "pid": os.getpid()})
        self._fleet = Fleet(
            self._hosts,
            self._requirements,
            self._connector,
            self._interrupts,
            self._state.launches[-1],
            lease=lease,
        )
        return self._fleet

    # Taking the run back from the hosts

    def _win_election(self, cleanup: contextlib.ExitStack) -> tuple[Lease, Statuses]:
        """Keep trying to get a quorum's votes, and record all that the launcher has missed."""
        state, recovery = self._state, self._config.recovery
        waited, stop_at = 0.0, None
        while True:
            began, election = time.monotonic(), open_election(state, self._config, self._connector)
            with contextlib.ExitStack() as attempt:
                attempt.callback(election.close)
                if won := self._hold_election(election):
                    cleanup.push(attempt.pop_all())
                    return won
            if stop := self._interrupts.error:
                # A detached run would train on for ever if the request did not reach its hosts.
                stop_at = stop_at or waited + recovery.return_timeout * state.detached
                if waited >= stop_at:
                    self._writer.write({"type": "left_running"})
                    raise stop
            time.sleep(_RETRY_SECONDS)
            waited += min(time.monotonic() - began, _LONGEST_TRY_SECONDS)  # without any sleep
            if waited > (DETACHED_TIMEOUT_SECONDS if state.detached else recovery.launcher_seconds):
                problem = f"too few hosts have answered for {format_duration(waited)}"
                hint = "check this machine's network, and that the hosts are up"
                raise left_running(HostError(problem, hint), self._writer)

    def _hold_election(self, election: Election) -> tuple[Lease, Statuses] | None:
        def is_enough(statuses: Statuses) -> bool:
            return quorum.has_quorum(self._standbys_needed(statuses), statuses, is_launcher=True)

        def can_stop_polling(statuses: Statuses) -> bool:
            if is_enough(statuses) or time.monotonic() < slow_at:
                return is_enough(statuses)
            self._record_outage(statuses)
            return bool(self._interrupts.error) and not self._state.detached

        slow_at = time.monotonic() + self._config.recovery.host_timeout
        polled = election.poll(self._hosts, can_stop_polling)
        if not is_enough(polled):
            self._record_outage(polled)
            return None
        if self._state.is_offline:
            self._writer.write({"type": "outage", "over": True})
        try:
            self._catch_up(election, polled)  # the hosts go on supervising while most is read
            lease = self._new_lease(quorum.next_term(polled, self._state.supervisor_epoch))
            votes = election.collect_votes(polled, lease, is_enough)
            if not is_enough(votes):
                return None
            self._catch_up(election, votes)
        except ReplacedError:
            raise
        except HostError as error:
            logger.info("catching up was interrupted: %s", error.message)
            return None
        return lease, votes

    def _standbys_needed(self, statuses: Statuses) -> list[list[str]]:
        state = self._state
        return quorum.standbys_for_launcher(statuses, state.standbys, state.launcher_epoch)

    def _catch_up(self, election: Election, statuses: Statuses) -> None:
        newest = quorum.newest_journal(statuses)
        if newest and newest[1]["segments"][0][0] > self._state.launcher_epoch:
            problem = f"a copy of this run folder has taken the run over on {newest[0]}"
            raise ReplacedError(problem, "watch it from there", host=newest[0])
        offsets = spool_offsets(self._writer.folder, self._state)
        for event in missed_events(election, statuses, self._state, offsets):
            self.on_event(event)
            self._writer.write_as_is(event)

    def _record_outage(self, statuses: Statuses) -> None:
        if not self._state.is_offline:
            self._writer.write({"type": "outage", "over": False})
        needed = dict.fromkeys(host for each in self._standbys_needed(statuses) for host in each)
        if statuses and (missing := [host for host in needed if host not in statuses]):
            text = f"the launcher cannot take the run over without more of {', '.join(missing)}"
            self._writer.write({"type": "warning", "text": f"{text}, which may be running it"})


def _peers(votes: Statuses, cluster: PreparedCluster) -> dict[str, tuple[str, int]]:
    newest = quorum.newest_journal(votes)
    ports = {host: status["port"] for host, status in votes.items() if status["port"]}
    peers = newest[1]["peers"] if newest else {}
    return peers | {host: (cluster.addresses[host], port) for host, port in ports.items()}
