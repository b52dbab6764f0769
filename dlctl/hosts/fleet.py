"""All hosts of a run: work on them in parallel, and one inbox for all that they say."""

from __future__ import annotations

import contextlib
import functools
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
from dlctl.protocol.frames import JsonObject
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings

Result = TypeVar("Result")

_GOODBYE_SECONDS = 6


class Fleet:
    """`launch` names its agents. `terms` say how they are to act when left alone."""

    def __init__(
        self,
        settings: Mapping[str, HostSettings],
        outfit: HostRequirements,
        dialer: Connector,
        interrupts: Interrupts,
        launch: str | None = None,
        **terms: object,
    ) -> None:
        self.launch_id = launch or new_launch_id()
        self.hosts = {
            name: Host(name, each, self.launch_id, outfit, dialer)
            for name, each in settings.items()
        }
        self.inbox = Inbox()
        """Spooled records and pulses, each with its `host`, and an error for each lost agent."""
        self.safe_to_delete: set[str] = set()
        """Hosts with nothing that the run folder lacks. The others keep their checkpoints."""
        self.closed = threading.Event()
        self._terms = {"term": 0, "detached": False, "patience": 600, **terms}
        self._terms["supervisor"] = secrets.token_hex(8)
        self._interrupts = interrupts
        self._ends_agents = True
        self._joining = threading.Lock()

    def connect(
        self, host: Host, *, create: bool = True, offsets: dict[str, int] | None = None
    ) -> None:
        when_taken = functools.partial(self.inbox.when_taken, host.name)
        host.connect(
            self._terms, offsets or {}, self.inbox.put, create=create, when_handled=when_taken
        )
        if self.closed.is_set():
            self.close()

    def reachable(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.is_reachable]

    def drain_messages(self) -> Iterator[JsonObject | HostError]:
        """Empties the inbox and the reachable hosts' spools, once the tasks have ended."""
        while any(host.client.has_backlog for host in self.reachable()) or not self.inbox.empty():
            with contextlib.suppress(queue.Empty):
                yield self.inbox.get(timeout=0.1)

    def try_each(
        self, work: Callable[[Host], Result], hosts: Iterable[Host] | None = None
    ) -> tuple[dict[str, Result], list[DlctlError]]:
        """The results of the hosts where it worked, and the errors of the others."""
        chosen = self.hosts.values() if hosts is None else hosts
        futures = {host.name: run_in_thread(work, host) for host in chosen}
        self._interrupts.wait_for(futures.values())
        results, errors = {}, []
        for name, future in futures.items():
            try:
                results[name] = future.result()
            except DlctlError as error:
                errors.append(error)
        return results, errors

    def for_each(
        self, work: Callable[[Host], Result], hosts: Iterable[Host] | None = None
    ) -> dict[str, Result]:
        results, errors = self.try_each(work, hosts)
        if errors:
            raise combine_errors(errors)
        return results

    def result_of(self, work: Future[Result]) -> Result:
        return self._interrupts.result_of(work)

    def leave_agents_running(self) -> None:
        """Closing will leave the agents running, for another supervisor."""
        self._ends_agents = False

    def close(self) -> None:
        """Once this returns, no process of the run is left on any host that can be reached."""
        with self._joining:
            self.closed.set()
            leaving = [host for host in self.hosts.values() if host.is_connected]
            for host in leaving:
                host.is_connected = False
                if self._ends_agents:
                    host.client.shut_down(keep=host.name not in self.safe_to_delete)
            deadline = time.monotonic() + _GOODBYE_SECONDS
            for host in leaving:
                host.client.close(deadline)


def new_launch_id() -> str:
    return secrets.token_hex(6)
