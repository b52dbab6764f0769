"""The main process's handle on one further HTTP process. It carries out what that one asks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dlctl
from dlctl.errors import DlctlError
from dlctl.serving.batcher import Batcher
from dlctl.serving.errors import error_reply
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.processes.channel import (
    Channel,
    FromMain,
    ProcessSetup,
    ToMain,
    pack,
    unpack,
)
from dlctl.serving.http.routes import Routes

logger = logging.getLogger(__name__)

# The working directory is removed from sys.path, or a user's random.py would hide Python's.
_START_CODE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from dlctl.serving.http.processes.entry import main; main()"
)


class HTTPProcess:
    """Starts one HTTP process, queues its inference requests, and answers its other requests."""

    def __init__(self, routes: Routes, batcher: Batcher, warn: Callable[[str], None]) -> None:
        self._routes, self._batcher, self._warn = routes, batcher, warn
        self.channel: Channel[FromMain, ToMain] = Channel(self._on_message)
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._work: dict[int, asyncio.Future[Any]] = {}
        self._cleanup = contextlib.ExitStack()

    async def start(self, setup: ProcessSetup, counts: int) -> None:
        """Start the process, and wait until it takes clients. Raises OSError if it cannot."""
        with contextlib.ExitStack() as theirs:
            channel, its_channel = socket.socketpair()
            clients, its_clients = socket.socketpair()
            descriptors = [theirs.enter_context(end).fileno() for end in (its_channel, its_clients)]
            self._clients = self._cleanup.enter_context(clients)
            clients.setblocking(False)
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self.channel, channel
            )
            self._cleanup.callback(transport.abort)
            settings = theirs.enter_context(tempfile.TemporaryFile())
            pickle.dump(setup, settings)
            settings.seek(0)
            library = Path(dlctl.__file__).parents[1]
            process = subprocess.Popen(
                [sys.executable, "-c", _START_CODE, *map(str, [library, *descriptors, counts])],
                stdin=settings,
                pass_fds=[*descriptors, counts],
                start_new_session=True,  # Ctrl-C is for the main process, which then ends this one.
            )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        await asyncio.wait([self._ready, self.channel.closed], return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            raise OSError("it exited at once")
        logger.debug("HTTP process %d is ready", process.pid)

    def send_client(self, descriptor: int) -> None:
        """Give the process a client's connection. Raises OSError if it is dead or far behind."""
        socket.send_fds(self._clients, [b"."], [descriptor])

    def close(self) -> None:
        """Kill the process, and drop the work of its clients."""
        self._cleanup.close()
        for work in self._work.values():
            work.cancel()

    def _on_message(self, message: ToMain) -> None:
        if message[0] == "submit":
            try:
                self._track(message[1], self._batcher.submit(unpack(message[2]), message[3]))
            except DlctlError as error:
                self.channel.send(("error", message[1], error_reply(error)))
        elif message[0] == "forward":
            request = Request(message[2], message[3], message[4], self._routes.limits)
            request.raw_body = message[5]
            self._track(message[1], asyncio.create_task(self._respond(request)))
        elif message[0] == "cancel":
            if work := self._work.get(message[1]):
                work.cancel()
        elif message[0] == "warn":
            self._warn(message[1])
        else:
            self._ready.set_result(None)

    async def _respond(self, request: Request) -> Response:
        try:
            # The process that has the client counts the request.
            return await self._routes.handle(request, is_counted=False)
        finally:
            self._routes.limits.release(request)

    def _track(self, number: int, work: asyncio.Future[Any]) -> None:
        self._work[number] = work
        work.add_done_callback(functools.partial(self._send_answer, number))

    def _send_answer(self, number: int, work: asyncio.Future[Any]) -> None:
        del self._work[number]
        if work.cancelled():
            return
        if error := work.exception():
            if not isinstance(error, DlctlError):
                logger.error("a request could not be answered", exc_info=error)
                error = DlctlError("dlctl failed on this request; see its output")
            self.channel.send(("error", number, error_reply(error)))
        elif isinstance(result := work.result(), Response):
            self.channel.send(("response", number, result))
        else:
            tensors = pack(result.tensors)
            self.channel.send(("output", number, tensors, result.structure, result.version))
