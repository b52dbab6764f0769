"""Starts the HTTP server, and shuts it down gracefully."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from dlctl.serving.http.auth import Endpoint, listen_error
from dlctl.serving.http.connection import HTTPConnection
from dlctl.serving.http.connection_limits import ConnectionLimiter
from dlctl.serving.http.messages import RouteTable

_BACKLOG = 2048
_SETTLE_SECONDS = 0.05


class OtherProcesses(Protocol):
    """The server's other HTTP processes. `HTTPProcessPool` documents each member."""

    def take_turn(self, keep: Callable[[], asyncio.Protocol]) -> asyncio.Protocol: ...
    async def drain(self, seconds: float) -> None: ...


class Connections:
    """The client connections of one HTTP process."""

    def __init__(self, routes: RouteTable, warn: Callable[[str], None]) -> None:
        self._routes, self._limiter = routes, ConnectionLimiter(warn)
        self._monitor = asyncio.create_task(self._limiter.monitor())

    def new(self) -> HTTPConnection:
        return HTTPConnection(self._routes, self._limiter)

    async def wait_for_replies(self, seconds: float) -> None:
        """Wait until no reply is owed. Connections close after their next reply from now on."""
        loop, connections = asyncio.get_running_loop(), self._limiter.connections
        self._routes.is_draining, deadline = True, loop.time() + seconds
        self._monitor.cancel()
        await asyncio.sleep(_SETTLE_SECONDS)
        # A request that is only half sent is not waited for, because its client may never finish.
        while any(each.owes_reply for each in connections) and loop.time() < deadline:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        """Answer all requests that are left with a 503, and close every connection."""
        await self._routes.fail_pending()
        for connection in [each for each in self._limiter.connections if each.is_receiving]:
            connection.close_with_error("serving is shutting down", 503)
        await asyncio.sleep(_SETTLE_SECONDS)
        for connection in list(self._limiter.connections):
            connection.abort()


@contextlib.asynccontextmanager
async def listening(
    routes: RouteTable,
    endpoint: Endpoint,
    drain_seconds: float,
    warn: Callable[[str], None],
    others: OtherProcesses | None = None,
) -> AsyncIterator[None]:
    """Accept connections during the block. Then wait up to `drain_seconds` for the replies."""
    connections = Connections(routes, warn)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: others.take_turn(connections.new) if others else connections.new(),
            sock=endpoint.socket,
            backlog=_BACKLOG,
        )
    except OSError as error:
        raise listen_error(endpoint.url, error) from None
    try:
        yield
    finally:
        routes.is_draining = True
        await asyncio.sleep(_SETTLE_SECONDS)  # for connections that the kernel has already accepted
        server.close()
        await asyncio.gather(
            connections.wait_for_replies(drain_seconds),
            *([others.drain(drain_seconds)] if others else []),
        )
        await connections.close()
