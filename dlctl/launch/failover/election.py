"""Asks a run's agents for their journals and their votes, without yet being their supervisor."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.protocol.failover import JournalStatus
from dlctl.protocol.files import CHUNK_BYTES
from dlctl.protocol.frames import encode_frame, read_frame
from dlctl.protocol.session import JournalRequest, Lease
from dlctl.signals import POLL_SECONDS
from dlctl.transport.stream import Stream

logger = logging.getLogger(__name__)

Statuses = dict[str, JournalStatus]

_ANSWER_SECONDS = 60


class Election:
    """The channels of one attempt to become the supervisor. `dial` opens one to a host's agent.

    Once the answers are enough, slower hosts get `extra_seconds`. An agent that has voted starts
    no supervisor of its own for a while, unless its channel is closed first.
    """

    def __init__(self, dial: Callable[[str], Stream], extra_seconds: float) -> None:
        self.errors: dict[str, HostError] = {}
        """Why each host that failed gave no answer."""
        self._dial, self._extra_seconds = dial, extra_seconds
        self._streams: dict[str, Stream] = {}
        self._closed = threading.Event()

    def poll(self, hosts: Iterable[str], is_enough: Callable[[Statuses], bool]) -> Statuses:
        """Return the status of each host that answers. This changes nothing there."""
        return self._ask_all(hosts, {"journal": True}, is_enough)

    def collect_votes(
        self, hosts: Iterable[str], lease: Lease, is_enough: Callable[[Statuses], bool]
    ) -> Statuses:
        """Return the status of each of these polled hosts that votes for the lease's supervisor."""

        def in_favour(statuses: Mapping[str, JournalStatus]) -> Statuses:
            return {
                host: status
                for host, status in statuses.items()
                if status["vote"] and status["vote"]["supervisor"] == lease["supervisor"]
            }

        request: JournalRequest = {"journal": True, "vote_for": lease}
        votes = in_favour(self._ask_all(hosts, request, lambda each: is_enough(in_favour(each))))
        logger.info("epoch %d has the votes of %s", lease["term"], ", ".join(votes) or "no host")
        return votes

    def read_segment(self, host: str, term: int, start: int, end: int) -> Iterator[bytes]:
        """Yield a part of a polled host's journal, in chunks."""
        while start < end:
            read = term, start, min(CHUNK_BYTES, end - start)
            reply = run_in_thread(self._ask, host, {"journal": True, "read": read})
            if not concurrent.futures.wait([reply], _ANSWER_SECONDS).done:
                raise HostError(f"{host} gave no answer in {_ANSWER_SECONDS} s", host=host)
            if not (chunk := reply.result()[1]):
                raise HostError(f"{host} has lost a part of the run's journal", host=host)
            start += len(chunk)
            yield chunk

    def close(self) -> None:
        self._closed.set()
        for stream in list(self._streams.values()):
            stream.close()

    def _ask_all(
        self, hosts: Iterable[str], request: JournalRequest, is_enough: Callable[[Statuses], bool]
    ) -> Statuses:
        waiting = {run_in_thread(self._ask, host, request): host for host in hosts}
        statuses: Statuses = {}
        deadline = time.monotonic() + _ANSWER_SECONDS
        while waiting and time.monotonic() < deadline:
            for reply in concurrent.futures.wait(waiting, POLL_SECONDS).done:
                host = waiting.pop(reply)
                try:
                    statuses[host] = reply.result()[0]
                except HostError as error:
                    self.errors[host] = error
            if is_enough(statuses):
                deadline = min(deadline, time.monotonic() + self._extra_seconds)
        return statuses

    def _ask(self, host: str, request: JournalRequest) -> tuple[JournalStatus, bytes]:
        if host not in self._streams:
            self._streams[host] = self._dial(host)
        if self._closed.is_set():  # during the login
            self._streams[host].close()
        with contextlib.suppress(EOFError, OSError):
            self._streams[host].send(encode_frame(request))
            return read_frame(self._streams[host].receive)
        raise HostError(f"lost the connection to {host}", host=host)
