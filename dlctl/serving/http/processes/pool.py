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

_EXIT_SECONDS, _RESTART_SECONDS, _MAX_RESTART_SECONDS = 2, 1, 60


class HTTPProcessPool:
    """The server's HTTP processes other than the main one. One that dies is replaced."""

    def __init__(
        self, setup: ProcessSetup, routes: Routes, batcher: Batcher, warn: Callable[[str], None]
    ) -> None:
        self._setup, self._routes, self._batcher, self._warn = setup, routes, batcher, warn
        self._ready: list[HTTPProcess] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._turn, self._files = 0, contextlib.ExitStack()

    async def start(self, count: int) -> None:
        """Start this many processes, and wait until each is ready or has failed."""
        starts = [asyncio.Event() for _ in range(count)]
        for has_started in starts:
            keeper = self._keep_one_running(self._share_counts(), has_started)
            self._keepers.append(asyncio.create_task(keeper))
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
        self._files.close()

    def _share_counts(self) -> int:
        """Return the descriptor of new counts, which outlive a process that dies."""
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.truncate(MEMORY_BYTES)
        memory = mmap.mmap(file.fileno(), MEMORY_BYTES)
        self._routes.metrics.other_counts.append(RequestCounts(memory))
        return file.fileno()

    async def _keep_one_running(self, counts: int, has_started: asyncio.Event) -> None:
        pause = _RESTART_SECONDS
        while True:
            try:
                await self._run_process(counts, has_started)
                problem, pause = "died with its connections", _RESTART_SECONDS
            except OSError as error:
                problem, pause = f"cannot start ({error})", min(2 * pause, _MAX_RESTART_SECONDS)
            has_started.set()
            if self._routes.is_draining:
                return
            self._warn(f"an HTTP process {problem}; starting another in {pause} s")
            await asyncio.sleep(pause)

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
