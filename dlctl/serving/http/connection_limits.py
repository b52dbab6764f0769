"""Limits how many connections may be open, and how long each may be silent."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import resource
import time
from collections.abc import Callable
from typing import Protocol

_MAX_CONNECTIONS = 10_000
_SPARE_DESCRIPTORS = 256
"""This many file descriptors are kept free for starting replicas and loading weights."""
_IDLE_SECONDS = 600  # a client's pool should close first, or its next request may be lost
_STALLED_SECONDS = 30
"""A client that is silent this long in the middle of a request gets a 408."""
_EVICTABLE_SECONDS, _WARNING_INTERVAL_SECONDS = 1, 60
_REMEDY = "raise the limit with `ulimit -n`, or have clients reuse their connections"


class Connection(Protocol):
    """What the limiter and the listener need of an open connection."""

    silent_seconds: int
    """The time since the client last sent data or got a reply. The limiter counts it up."""

    @property
    def is_answering(self) -> bool:
        """Whether a request is being handled."""

    @property
    def owes_reply(self) -> bool:
        """Whether a request is being handled, or a reply has not been fully sent."""

    @property
    def is_receiving(self) -> bool:
        """Whether the connection is only waiting for the rest of a request."""

    def close_with_error(self, problem: str, status: int) -> None:
        """Send an error without waiting for a complete request, and close."""

    def abort(self) -> None:
        """Close at once, and drop any unsent data."""


class ConnectionLimiter:
    """Tracks the open connections, and keeps them within the process's file descriptor limit."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.connections: set[Connection] = set()
        self._warn, self._warned_at = warn, -math.inf
        self._baseline_descriptors = len(os.listdir("/dev/fd"))
        self._evictable: list[Connection] = []

    def admit(self, connection: Connection) -> bool:
        """Add a connection, closing an idle one if necessary. Returns False if there is no room."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        free = limit - self._baseline_descriptors if limit > 0 else 2 * _MAX_CONNECTIONS
        allowed = min(_MAX_CONNECTIONS, max(free - _SPARE_DESCRIPTORS, free // 2))
        if len(self.connections) >= allowed:
            problem = (
                f"{allowed:,} connections are open, so idle ones are closed or new ones refused"
            )
            if allowed < _MAX_CONNECTIONS:
                problem = f"running out of file descriptors ({limit:,}): {problem}; {_REMEDY}"
            self._warn_rate_limited(problem)
            if not self._evict():
                return False
        self.connections.add(connection)
        return True

    async def monitor(self) -> None:
        """Close silent connections, and report a lack of descriptors, until cancelled."""
        while True:
            await asyncio.sleep(1)
            for each in list(self.connections):
                each.silent_seconds += not each.is_answering
                if each.is_receiving and each.silent_seconds > _STALLED_SECONDS:
                    each.close_with_error(
                        f"the rest of the request did not come in {_STALLED_SECONDS} s", 408
                    )
                elif each.silent_seconds > _IDLE_SECONDS:
                    each.abort()
            silent = [each for each in self.connections if _is_evictable(each)]
            self._evictable = sorted(silent, key=lambda each: each.silent_seconds)
            # With no descriptor at all, libuv drops new connections without reporting it.
            if _is_out_of_descriptors():
                problem = "out of file descriptors, so new connections are dropped"
                self._warn_rate_limited(f"{problem}; {_REMEDY}")
                self._evict()

    def _evict(self) -> bool:
        """Close the connection that has been idle longest. Returns False if none is idle."""
        while self._evictable:
            if (each := self._evictable.pop()) in self.connections and _is_evictable(each):
                self.connections.discard(each)
                each.abort()
                return True
        return False

    def _warn_rate_limited(self, text: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_SECONDS:
            self._warned_at = time.monotonic()
            with contextlib.suppress(OSError):  # printing may need to import a module
                self._warn(text)


def _is_evictable(connection: Connection) -> bool:
    return connection.silent_seconds > _EVICTABLE_SECONDS and not connection.owes_reply


def _is_out_of_descriptors() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
