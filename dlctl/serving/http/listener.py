"""Starts the HTTP server, and shuts it down gracefully."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from dlctl.serving.http.auth import Endpoint, listen_error
from dlctl.serving.http.connection import HTTPConnection
from dlctl.serving.http.connection_limits import ConnectionLimiter
from dlctl.serving.http.messages import RouteTable

_BACKLOG = 2048


@contextlib.asynccontextmanager
async def listening(
    routes: RouteTable, endpoint: Endpoint, drain_seconds: float, warn: Callable[[str], None]
) -> AsyncIterator[None]:
    """Accept connections during the block. Then wait up to `drain_seconds` for the replies."""
    loop, limiter = asyncio.get_running_loop(), ConnectionLimiter(warn)
    try:
        server = await loop.create_server(
            lambda: HTTPConnection(routes, limiter), sock=endpoint.socket, backlog=_BACKLOG
        )
    except OSError as error:
        raise listen_error(endpoint.url, error) from None
    monitor = asyncio.create_task(limiter.monitor())
    try:
        yield
    finally:
        routes.is_draining, deadline = True, loop.time() + drain_seconds
        await asyncio.sleep(0.05)  # for connections that the kernel has already accepted
        server.close()
        monitor.cancel()
        await asyncio.sleep(0.05)
        # A request that is only half sent is not waited for, because its client may never finish.
        while any(each.owes_reply for each in limiter.connections) and loop.time() < deadline:
            await asyncio.sleep(0.01)
        await routes.fail_pending()
        for connection in [each for each in limiter.connections if each.is_receiving]:
            connection.close_with_error("serving is shutting down", 503)
        await asyncio.sleep(0.05)
        for connection in list(limiter.connections):
            connection.abort()
