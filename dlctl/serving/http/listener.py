"""The HTTP server's life: it listens, and at the end answers all that it has taken."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from dlctl.serving.http.access import Access, cannot_listen
from dlctl.serving.http.connection import Connection
from dlctl.serving.http.routes import Routes

_BACKLOG = 2048
_TURN_SECONDS, _MOST_QUIET_TURNS = 10, 60
"""A client's pool should close an idle connection first, or its next request may be lost."""


@contextlib.asynccontextmanager
async def listening(
    routes: Routes, access: Access, most_bytes: int, drain_seconds: float
) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    everyone: set[Connection] = set()
    try:
        server = await loop.create_server(
            lambda: Connection(routes, most_bytes, everyone), sock=access.socket, backlog=_BACKLOG
        )
    except OSError as error:
        raise cannot_listen(access.url, error) from None
    sweeping = asyncio.create_task(_close_quiet_ones(everyone))
    try:
        yield
    finally:
        routes.is_draining, deadline = True, loop.time() + drain_seconds
        await asyncio.sleep(0.05)  # for connections that the kernel has already accepted
        server.close()
        sweeping.cancel()
        await asyncio.sleep(0.05)
        while not all(each.is_idle for each in everyone) and loop.time() < deadline:
            await asyncio.sleep(0.01)
        await routes.give_up()
        await asyncio.sleep(0.05)
        for connection in list(everyone):
            connection.abort()


async def _close_quiet_ones(everyone: set[Connection]) -> None:
    while True:
        await asyncio.sleep(_TURN_SECONDS)
        for connection in list(everyone):
            connection.quiet_turns += not connection.is_answering
            if connection.quiet_turns > _MOST_QUIET_TURNS:
                connection.abort()
