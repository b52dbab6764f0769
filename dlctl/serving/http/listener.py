"""The HTTP server's life: it listens, and at the end answers all that it has taken."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from dlctl.serving.http.auth import Endpoint, cannot_listen
from dlctl.serving.http.connection import Connection
from dlctl.serving.http.connection_limits import Clients
from dlctl.serving.http.routes import Routes

_BACKLOG = 2048


@contextlib.asynccontextmanager
async def listening(
    routes: Routes, access: Endpoint, drain_seconds: float, warn: Callable[[str], None]
) -> AsyncIterator[None]:
    loop, clients = asyncio.get_running_loop(), Clients(warn)
    try:
        server = await loop.create_server(
            lambda: Connection(routes, clients), sock=access.socket, backlog=_BACKLOG
        )
    except OSError as error:
        raise cannot_listen(access.url, error) from None
    watching = asyncio.create_task(clients.watch())
    try:
        yield
    finally:
        routes.is_draining, deadline = True, loop.time() + drain_seconds
        await asyncio.sleep(0.05)  # for connections that the kernel has already accepted
        server.close()
        watching.cancel()
        await asyncio.sleep(0.05)
        # A request that is only half sent is not waited for: its client may never go on.
        while any(each.owes_reply for each in clients.connections) and loop.time() < deadline:
            await asyncio.sleep(0.01)
        await routes.give_up()
        for connection in [each for each in clients.connections if each.is_receiving]:
            connection.turn_away("it is shutting down", 503)
        await asyncio.sleep(0.05)
        for connection in list(clients.connections):
            connection.abort()
