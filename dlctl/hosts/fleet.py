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
from concurrent.futures import Future
from typing import TypeVar

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.hosts.inbox import Inbox
from dlctl.protocol.events import InboxMessage
from dlctl.protocol.session import Lease, SpoolOffsets
from dlctl.records.debug_log import add_secrets
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SHUTDOWN_SECONDS = 6


def new_launch_id() -> str:
    """Return a random ID for a launch. The launch's agents are named after it."""
    return secrets.token_hex(6)


class Fleet:
    """The hosts of one launch. Closing the fleet ends their agents and releases the hosts.

    The keyword arguments make up the agents' `Lease`, which protocol/session.py describes. It tells
    an agent who its supervisor is, and what to do while that supervisor is away.
    """

    def __init__(
        self,
        settings: Mapping[str, HostSettings],
        requirements: HostRequirements,
        connector: Connector,
        interrupts: Interrupts,
        launch_id: str | None = None,
        *,
        supervisor_epoch: int = 0,
        detached: bool = False,
        launcher_timeout: float = 600,
        keep_checkpoints: int | None = None,
        reconnect_timeout: float | None = None,
        discard_output: bool = False,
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

        self._lease: Lease = {
            "key": secrets.token_hex(32),
            "supervisor": secrets.token_hex(8),
            "term": supervisor_epoch,
            "detached": detached,
            "patience": launcher_timeout,
        }
        if keep_checkpoints is not None:
            self._lease["keep"] = keep_checkpoints
        if reconnect_timeout is not None:
            self._lease["reconnect"] = reconnect_timeout
        if discard_output:
            self._lease["discards_output"] = True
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
            self._lease, offsets or {}, self.inbox.put, create=create, when_handled=when_taken
        )
        if self.closed.is_set():  # the fleet was closed during the login, and missed this agent
            self.close()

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

    def close(self) -> None:
        """End the agents, so that no process of the run is left on any host that can be reached."""
        with self._close_lock:
            was_closed = self.closed.is_set()
            self.closed.set()
            connected = [host for host in self.hosts.values() if host.is_connected]
            for host in connected:
                host.is_connected = False
                if not self._leaves_agents_running:
                    host.client.shut_down(keep=host.name not in self.safe_to_delete)
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            for host in connected:
                host.client.close(deadline)
            if not (was_closed or self._leaves_agents_running):
                self._connector.release(self.launch_id, self._settings)
