"""The entry point of a further HTTP process. It exits when its channel to the main one closes."""

from __future__ import annotations

import asyncio
import gc
import itertools
import mmap
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable
from typing import Any

import uvloop

from dlctl.errors import UnavailableError
from dlctl.serving.errors import error_from_reply
from dlctl.serving.http.base_routes import BaseRoutes, Route
from dlctl.serving.http.listener import Connections
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.processes.channel import (
    Channel,
    FromMain,
    ProcessSetup,
    ToMain,
    pack,
    unpack,
)
from dlctl.serving.http.request_counts import MEMORY_BYTES, RequestCounts
from dlctl.serving.http.size_limits import UNCOUNTED_BYTES, SizeLimits
from dlctl.serving.tensors import ModelOutput, RawTensors


def main() -> None:
    """Serve. The arguments are the descriptors for the channel, new clients and the counts."""
    # A service manager signals every process, and the main one must decide when this one ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.set_threshold(50_000)  # as in the main process
    channel, clients, counts = map(int, sys.argv[2:])
    setup: ProcessSetup = pickle.load(sys.stdin.buffer)
    shared = RequestCounts(mmap.mmap(counts, MEMORY_BYTES))
    uvloop.run(_serve(setup, socket.socket(fileno=channel), socket.socket(fileno=clients), shared))


async def _serve(
    setup: ProcessSetup, channel: socket.socket, clients: socket.socket, counts: RequestCounts
) -> None:
    loop, routes = asyncio.get_running_loop(), ForwardingRoutes(setup, counts)
    await loop.connect_accepted_socket(lambda: routes.channel, channel)
    connections = Connections(routes, lambda text: routes.channel.send(("warn", text)))
    starting: set[asyncio.Task[Any]] = set()

    def take_client() -> None:
        data, descriptors, _, _ = socket.recv_fds(clients, 1, 1)
        if not data:  # The main process has ended.
            loop.remove_reader(clients)
        for descriptor in descriptors:
            client = socket.socket(fileno=descriptor)
            task = loop.create_task(loop.connect_accepted_socket(connections.new, client))
            starting.add(task)
            task.add_done_callback(starting.discard)

    loop.add_reader(clients, take_client)
    routes.channel.send(("ready",))
    ends: list[asyncio.Future[Any]] = [routes.drain_seconds, routes.channel.closed]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    if routes.drain_seconds.done():
        ends[0] = asyncio.create_task(connections.wait_for_replies(routes.drain_seconds.result()))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await connections.close()


class ForwardingRoutes(BaseRoutes):
    """Decodes and encodes plain inference requests, and has the main process do all else."""

    def __init__(self, setup: ProcessSetup, counts: RequestCounts) -> None:
        limits = SizeLimits(setup.max_request_bytes)
        super().__init__(setup.name, setup.signature, setup.access, limits, self._submit, counts)
        self.channel: Channel[ToMain, FromMain] = Channel(self._on_message)
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self.drain_seconds: asyncio.Future[float] = self._loop.create_future()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def fail_pending(self) -> None:
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(UnavailableError("serving is shutting down"))

    def _find_route(self, method: str, path: str) -> tuple[Route, str | None]:
        is_inference = path == self._infer_path and method == "POST"
        return self._infer if is_inference else self._forward, None

    def _submit(self, inputs: RawTensors, length_ratio: float) -> Awaitable[ModelOutput]:
        self.channel.send(("submit", number := next(self._numbers), pack(inputs), length_ratio))
        return self._answer_to(number)

    async def _forward(self, request: Request, _: str | None) -> Response:
        number, method, path = next(self._numbers), request.method, request.path
        self.channel.send(("forward", number, method, path, request.headers, request.raw_body))
        response: Response = await self._answer_to(number)
        if len(response.body) > UNCOUNTED_BYTES:  # It stays here until the client has read it.
            self.limits.replies.reserve(request, len(response.body))
        return response

    async def _answer_to(self, number: int) -> Any:
        answer = self._pending[number] = self._loop.create_future()
        try:
            return await answer
        except asyncio.CancelledError:  # The client has left.
            self.channel.send(("cancel", number))
            raise
        finally:
            del self._pending[number], answer  # An error's traceback must not lead back to it.

    def _on_message(self, message: FromMain) -> None:
        if message[0] == "drain":
            self.drain_seconds.set_result(message[1])
        elif (answer := self._pending.get(message[1])) and not answer.done():
            if message[0] == "output":
                answer.set_result(ModelOutput(unpack(message[2]), message[3], message[4]))
            elif message[0] == "response":
                answer.set_result(message[2])
            else:
                answer.set_exception(error_from_reply(message[2]))
