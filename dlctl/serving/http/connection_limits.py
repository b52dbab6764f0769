"""The open connections: how many there may be, and how long each may be silent."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import resource
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlctl.serving.http.connection import Connection

MOST_CONNECTIONS = 10_000
_SPARE_DESCRIPTORS = 256
"""They are kept free for starting replicas and loading weights."""
_IDLE_SECONDS = 600  # a client's pool should close first, or its next request may be lost
_STALLED_SECONDS, _EVICTABLE_SECONDS, _WARNING_SECONDS = 30, 1, 60
_REMEDY = "raise the limit with `ulimit -n`, or have clients reuse their connections"


class Clients:
    """Holds the open connections, and keeps them within the process's file descriptors."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.connections: set[Connection] = set()
        self._warn, self._warned_at = warn, -math.inf
        self._own_descriptors = len(os.listdir("/dev/fd"))
        self._evictable: list[Connection] = []

    def admit(self, connection: Connection) -> bool:
        """Add a connection, closing a silent one if need be. Returns False if there is no room."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        free = limit - self._own_descriptors if limit > 0 else 2 * MOST_CONNECTIONS
        most = min(MOST_CONNECTIONS, max(free - _SPARE_DESCRIPTORS, free // 2))
        if len(self.connections) >= most:
            problem = f"{most:,} connections are open, so idle ones are closed or new ones refused"
            if most < MOST_CONNECTIONS:
                problem = f"running out of file descriptors ({limit:,}): {problem}; {_REMEDY}"
            self._warn_now_and_then(problem)
            if not self._evict():
                return False
        self.connections.add(connection)
        return True

    async def watch(self) -> None:
        """Close silent connections, and report a lack of descriptors, until cancelled."""
        while True:
            await asyncio.sleep(1)
            for each in list(self.connections):
                each.silent_seconds += not each.is_answering
                if each.is_receiving and each.silent_seconds > _STALLED_SECONDS:
                    each.turn_away(
                        f"the rest of the request did not come in {_STALLED_SECONDS} s", 408
                    )
                elif each.silent_seconds > _IDLE_SECONDS:
                    each.abort()
            silent = [each for each in self.connections if _is_evictable(each)]
            self._evictable = sorted(silent, key=lambda each: each.silent_seconds)
            # With no descriptor at all, libuv drops new connections and tells no one.
            if _is_out_of_descriptors():
                problem = "out of file descriptors, so new connections are dropped"
                self._warn_now_and_then(f"{problem}; {_REMEDY}")
                self._evict()

    def _evict(self) -> bool:
        while self._evictable:
            if (each := self._evictable.pop()) in self.connections and _is_evictable(each):
                self.connections.discard(each)
                each.abort()
                return True
        return False

    def _warn_now_and_then(self, text: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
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
