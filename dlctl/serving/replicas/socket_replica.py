"""A replica at the far end of a byte stream."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable

from dlctl.protocol.frames import LENGTHS
from dlctl.serving.replicas.base import Replica
from dlctl.serving.tensors import RawTensor, RawTensors, on_the_wire
from dlctl.spec.placement.tasks import PlacedTask

_BUFFER_BYTES = 1 << 20
_CAUSE_SECONDS = 0.05


class SocketReplica(Replica):
    """`on_end` is to end its process."""

    def __init__(
        self, seat: PlacedTask, version: int, timeout: float, on_end: Callable[[], None]
    ) -> None:
        super().__init__(seat, version, timeout)
        self._on_end = on_end
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_connection(sock=connection, limit=_BUFFER_BYTES)
        self._listening = asyncio.create_task(self._listen(reader))
        if self.ended.done():
            self._writer.transport.abort()

    def _send(self, inputs: RawTensors) -> None:
        assert self._writer
        with contextlib.suppress(OSError, RuntimeError):  # its end is on its way to the reader
            self._writer.writelines(on_the_wire({}, inputs))

    def _end(self) -> None:
        if self._writer:
            self._writer.transport.abort()
        self._on_end()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError):
            while True:
                length, _ = LENGTHS.unpack(await reader.readexactly(LENGTHS.size))
                message = json.loads(await reader.readexactly(length))
                tensors = {
                    name: RawTensor.from_bytes(dtype, tuple(shape), await reader.readexactly(size))
                    for name, dtype, shape, size in message["tensors"]
                }
                self.on_reply(message, tensors)
        await asyncio.sleep(_CAUSE_SECONDS)  # its agent is about to say how it ended
        self.close("lost its connection")
