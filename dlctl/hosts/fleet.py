"""All hosts of one launch, with parallel work on them and one inbox for their messages."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.agent_client import LinkDownError, ReplacedError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.hosts.inbox import Inbox
from dlctl.protocol.events import InboxMessage
from dlctl.protocol.failover import ReadJournalStatus
from dlctl.protocol.session import Lease, SpoolOffsets
from dlctl.records.debug_log import add_secrets
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SHUTDOWN_SECONDS, _RESIGN_SECONDS = 6, 1


def new_launch_id() -> str:
    """Return a random ID for a launch. The launch's agents are named after it."""
    return secrets.token_hex(6)


def first_lease(patience: float = 600) -> Lease:
    """Return the lease of a supervisor that no other will follow, with a new key."""
    return {
        "supervisor": secrets.token_hex(8),
        "term": 0,
        "detached": False,
        "patience": patience,
        "key": secrets.token_hex(32),
    }


class Fleet:
    """The hosts of one launch. Closing the fleet ends their agents and releases the hosts.

    `lease` tells an agent who its supervisor is, and what to do while that supervisor is away.
    """

    def __init__(
        self,
        settings: Mapping[str, HostSettings],
        requirements: HostRequirements,
        connector: Connector,
        interrupts: Interrupts,
        launch_id: str | None = None,
        *,
        lease: Lease | None = None,
    ) -> None:
        self.launch_id = launch_id or new_launch_id()
        self.hosts = {
            name: Host(name, host_settings, self.launch_id, requirements, connector)
            for name, host_settings in settings.items()
        }
        self.inbox = Inbox()
        """The events and heartbeats of all hosts, and an error for each agent that is lost."""
        self.safe_to_delete: set[str] = set()
        """The hosts that hold nothing that the run folder lacks. Others keep their checkpoints."""
        self.closed = threading.Event()
        self._settings, self._connector, self._interrupts = settings, connector, interrupts
        self._leaves_agents_running = False
        self._close_lock = threading.Lock()

        self.lease = lease or first_lease()
        add_secrets(requirements.secret_values())

    def allocate(self) -> None:
        """Wait until the backends have made all hosts available."""
        self.result_of(run_in_thread(self._connector.allocate, self.launch_id, self._settings))

    def connect(
        self, host: Host, *, create: bool = True, offsets: SpoolOffsets | None = None
    ) -> None:
        """Connect to a host's agent, and send the agent's messages to the inbox."""
        when_taken = functools.partial(self.inbox.when_taken, host.name)
        host.connect(
            self.lease, offsets or {}, self.inbox.put, create=create, when_handled=when_taken
        )
        if self.closed.is_set():  # the fleet was closed during the login, and missed this agent
            self.close()

    def connect_when_reachable(self, host: Host, offsets: SpoolOffsets) -> None:
        """Keep trying to reach a running run's agent. If it is gone, tell the supervisor."""
        # The launcher starts an agent where there is none, as the run's results may wait there.
        create = self.lease.get("has_standbys", False) and "host" not in self.lease
        while not self.closed.is_set():
            try:
                if not host.is_connected:
                    self.connect(host, create=create, offsets=offsets)
                if create and host.client.call(ReadJournalStatus())["port"] is None:
                    raise AgentGoneError(host.name)
                return None
            except AgentGoneError as error:
                return self.inbox.put(error)
            except HostError as error:
                if host.is_connected and not isinstance(error, LinkDownError):
                    return None  # the inbox has this error too
                self.closed.wait(1)
        return None

    def raise_if_replaced(self) -> None:
        """Raise ReplacedError if any agent has turned out to have a newer supervisor."""
        for host in self.hosts.values():
            if host.is_connected and isinstance(error := host.client.error, ReplacedError):
                self.leave_agents_running()
                raise error

    def reachable(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.is_reachable]

    def drain_messages(self) -> Iterator[InboxMessage | HostError]:
        """Yield all that is left in the inbox and on the reachable hosts, once tasks have ended."""
        while any(host.client.has_backlog for host in self.reachable()) or not self.inbox.empty():
            with contextlib.suppress(queue.Empty):
                yield self.inbox.get(timeout=0.1)

    def try_each(
        self, work: Callable[[Host], Result], hosts: Iterable[Host] | None = None
    ) -> tuple[dict[str, Result], list[DlctlError]]:
        """Call `work` for each host in parallel. Return the results by host, and the errors."""
        chosen = self.hosts.values() if hosts is None else hosts
        futures = {host.name: run_in_thread(work, host) for host in chosen}
        self._interrupts.wait_for(futures.values())
        results, errors = {}, []
        for name, future in futures.items():
            try:
                results[name] = future.result()
            except DlctlError as error:
                logger.info("failed on %s: %s", name, error.message)
                errors.append(error)
        return results, errors

    def for_each(
        self, work: Callable[[Host], Result], hosts: Iterable[Host] | None = None
    ) -> dict[str, Result]:
        """Like `try_each`, but raise one error that names every host where `work` failed."""
        results, errors = self.try_each(work, hosts)
        if errors:
            raise combine_errors(errors)
        return results

    def result_of(self, work: Future[Result]) -> Result:
        """Wait for a future, unless a signal or `dlctl stop` comes first."""
        return self._interrupts.result_of(work)

    def leave_agents_running(self) -> None:
        """Make `close` only disconnect, so that another supervisor can take the agents over."""
        self._leaves_agents_running = True

    def resign(self) -> None:
        """Disconnect, and have the agents wait for their next supervisor."""
        wait([host.client.resign() for host in self.reachable()], _RESIGN_SECONDS)
        self.leave_agents_running()
        self.close()

    def close(self, last: str | None = None) -> None:
        """End the agents, so that no process of the run is left on any host that can be reached.

        The agent of the host `last` ends after all others have.
        """
        with self._close_lock:
            was_closed = self.closed.is_set()
            self.closed.set()
            connected = [host for host in self.hosts.values() if host.is_connected]
            self._disconnect([host for host in connected if host.name != last])
            self._disconnect([host for host in connected if host.name == last])
            if not (was_closed or self._leaves_agents_running):
                self._connector.release(self.launch_id, self._settings)

    def _disconnect(self, hosts: list[Host]) -> None:
        for host in hosts:
            host.is_connected = False
            if not self._leaves_agents_running:
                host.client.shut_down(keep=host.name not in self.safe_to_delete)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for host in hosts:
            host.client.close(deadline)
