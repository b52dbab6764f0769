"""Keeps the further HTTP processes running, and hands new connections to them in turn."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import tempfile
from collections.abc import Callable

from dlctl.serving.batcher import Batcher
from dlctl.serving.http.processes.channel import ProcessSetup
from dlctl.serving.http.processes.process import HTTPProcess
from dlctl.serving.http.request_counts import MEMORY_BYTES, RequestCounts
from dlctl.serving.http.routes import Routes

_EXIT_SECONDS, _RESTART_SECONDS = 2, 1


class HTTPProcessPool:
    """The server's HTTP processes other than the main one. One that dies is replaced."""

    def __init__(
        self, setup: ProcessSetup, routes: Routes, batcher: Batcher, warn: Callable[[str], None]
    ) -> None:
        self._setup, self._routes, self._batcher, self._warn = setup, routes, batcher, warn
        self._ready: list[HTTPProcess] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._turn = 0

    async def start(self, count: int) -> None:
        """Start this many processes, and wait until each is ready or has failed."""
        starts = [asyncio.Event() for _ in range(count)]
        self._keepers = [asyncio.create_task(self._keep_one_running(each)) for each in starts]
        for each in starts:
            await each.wait()

    def take_turn(self, keep: Callable[[], asyncio.Protocol]) -> asyncio.Protocol:
        """Return the protocol for a new connection. `keep` makes one that stays in this process."""
        self._turn = (self._turn + 1) % (len(self._ready) + 1)
        return _Handover(self._ready[self._turn - 1], keep) if self._turn else keep()

    async def drain(self, seconds: float) -> None:
        """Have the processes answer their clients for up to `seconds`, and end them."""
        for process in self._ready:
            process.channel.send(("drain", seconds))
        if closings := [process.channel.closed for process in self._ready]:
            await asyncio.wait(closings, timeout=seconds + _EXIT_SECONDS)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep_one_running(self, has_started: asyncio.Event) -> None:
        try:
            with tempfile.TemporaryFile() as counts:  # They outlive a process that dies.
                counts.truncate(MEMORY_BYTES)
                memory = mmap.mmap(counts.fileno(), MEMORY_BYTES)
                self._routes.metrics.other_counts.append(RequestCounts(memory))
                while not self._routes.is_draining:
                    await self._run_process(counts.fileno(), has_started)
                    if not self._routes.is_draining:
                        self._warn("an HTTP process died with its connections; starting another")
                    await asyncio.sleep(_RESTART_SECONDS)
        except OSError as error:
            self._warn(f"an HTTP process cannot start ({error}), so the others take its clients")
        finally:
            has_started.set()

    async def _run_process(self, counts: int, has_started: asyncio.Event) -> None:
        with contextlib.closing(HTTPProcess(self._routes, self._batcher, self._warn)) as process:
            await process.start(self._setup, counts)
            self._ready.append(process)
            has_started.set()
            try:
                await process.channel.closed
            finally:
                self._ready.remove(process)


class _Handover(asyncio.Protocol):
    """Passes a new connection to another process, or keeps it if that process cannot take it."""

    def __init__(self, process: HTTPProcess, keep: Callable[[], asyncio.Protocol]) -> None:
        self._process, self._keep = process, keep

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        try:
            self._process.send_client(transport.get_extra_info("socket").fileno())
        except OSError:
            transport.set_protocol(protocol := self._keep())
            protocol.connection_made(transport)
        else:
            transport.close()  # This closes only this process's descriptor.
