"""Talks to a replica in another process, on this machine or on a host, over a socket."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable

from dlctl.protocol.frames import LENGTHS
from dlctl.protocol.serving import ReplyFrame
from dlctl.serving.replicas.base import Replica
from dlctl.serving.tensors import RawTensor, RawTensors, encode_batch
from dlctl.spec.placement.tasks import PlacedTask

_BUFFER_BYTES = 1 << 20
_EXIT_REPORT_SECONDS = 0.05


class SocketReplica(Replica):
    """A replica at the other end of a socket. `kill` must end the replica's process."""

    def __init__(
        self, slot: PlacedTask, version: int, timeout: float, kill: Callable[[], None]
    ) -> None:
        super().__init__(slot, version, timeout)
        self._kill = kill
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self, connection: socket.socket) -> None:
        """Take over a socket that is connected to the replica, and start reading replies."""
        reader, self._writer = await asyncio.open_connection(sock=connection, limit=_BUFFER_BYTES)
        self._reader_task = asyncio.create_task(self._read_replies(reader))
        if self.ended.done():
            self._writer.transport.abort()

    def _send(self, inputs: RawTensors) -> None:
        assert self._writer
        with contextlib.suppress(OSError, RuntimeError):  # the reader will see the closed socket
            self._writer.writelines(encode_batch(inputs))

    def _stop(self) -> None:
        if self._writer:
            self._writer.transport.abort()
        self._kill()

    async def _read_replies(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError):
            await self._read_frames(reader)
        # The agent is about to report how the process ended, and that is the better reason.
        await asyncio.sleep(_EXIT_REPORT_SECONDS)
        self.close("lost its connection")

    async def _read_frames(self, reader: asyncio.StreamReader) -> None:
        while True:
            length, _ = LENGTHS.unpack(await reader.readexactly(LENGTHS.size))
            frame: ReplyFrame = json.loads(await reader.readexactly(length))
            tensors = {
                name: RawTensor.from_bytes(dtype, tuple(shape), await reader.readexactly(size))
                for name, dtype, shape, size in frame["tensors"]
            }
            self.on_reply(frame["reply"], tensors)
