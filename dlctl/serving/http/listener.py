"""The HTTP server's life: it listens, and at the end answers all that it has taken."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dlctl.serving.http.access import Access, cannot_listen
from dlctl.serving.http.routes import Routes

_BACKLOG = 2048
_log = logging.getLogger("dlctl.http")
# aiohttp logs a traceback for what a client got wrong.
_log.addFilter(
    lambda record: (
        not isinstance(
            record.exc_info and record.exc_info[1], HttpProcessingError | web.RequestPayloadError
        )
    )
)


@contextlib.asynccontextmanager
async def listening(routes: Routes, access: Access, drain_seconds: float) -> AsyncIterator[None]:
    server = web.Server(routes.answer, handler_cancellation=True, access_log=None, logger=_log)
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    site = web.SockSite(runner, access.socket, backlog=_BACKLOG)
    try:
        await site.start()
    except OSError as error:
        raise cannot_listen(access.url, error) from None
    try:
        yield
    finally:
        routes.is_draining = True
        await site.stop()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + drain_seconds
        while routes.under_way and loop.time() < deadline:
            await asyncio.sleep(0.01)
        await runner.cleanup()
