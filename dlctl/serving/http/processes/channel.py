"""The messages between the server's main process and another HTTP process, and their channel.

Messages are pickled, which is safe as only these two processes have the socket. They are plain
tuples, because named ones are slower to pickle, and each request sends two.
"""

from __future__ import annotations

import asyncio
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from dlctl.protocol.serving import ErrorReply, ModelSignature, OutputStructure
from dlctl.serving.http.auth import AccessRules
from dlctl.serving.http.messages import Response
from dlctl.serving.tensors import RawTensor, RawTensors

_LENGTH = struct.Struct("<Q")


class ProcessSetup(NamedTuple):
    """What a new HTTP process needs to know about the server."""

    name: str
    signature: ModelSignature
    access: AccessRules
    max_request_bytes: int


PackedTensors = list[tuple[str, str, tuple[int, ...], bytes, Sequence[bytes]]]

# The number after the tag pairs a request with its answer.
ToMain = (
    tuple[Literal["submit"], int, PackedTensors, float]  # the inputs, and their length ratio
    | tuple[Literal["forward"], int, str, str, dict[str, str], bytearray]  # a whole HTTP request
    | tuple[Literal["cancel"], int]
    | tuple[Literal["ready"]]
    | tuple[Literal["warn"], str]
)
FromMain = (
    tuple[Literal["output"], int, PackedTensors, OutputStructure, int]  # the model's version last
    | tuple[Literal["response"], int, Response]
    | tuple[Literal["error"], int, ErrorReply]
    | tuple[Literal["drain"], float]  # the most seconds to wait for replies
)
Sent = TypeVar("Sent")
Received = TypeVar("Received")


def pack(tensors: RawTensors) -> PackedTensors:
    return [(name, t.dtype, t.shape, bytes(t.data), t.texts) for name, t in tensors.items()]


def unpack(packed: PackedTensors) -> RawTensors:
    return {
        name: RawTensor(dtype, shape, data, texts) for name, dtype, shape, data, texts in packed
    }


class Channel(asyncio.Protocol, Generic[Sent, Received]):
    """One end of the socket. All messages of one event loop iteration go out in one write.

    It needs no limit of its own, as each message belongs to a request that the size limits count.
    """

    def __init__(self, on_message: Callable[[Received], None]) -> None:
        self._on_message, self._loop = on_message, asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._outgoing: list[Sent] = []
        self._incoming = bytearray()

    def send(self, message: Sent) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _LENGTH.size:
            if len(incoming) < (end := _LENGTH.size + _LENGTH.unpack_from(incoming)[0]):
                return
            with memoryview(incoming) as view:
                messages = pickle.loads(view[_LENGTH.size : end])
            del incoming[:end]
            for message in messages:
                self._on_message(message)

    def _flush(self) -> None:
        data, self._outgoing = pickle.dumps(self._outgoing, pickle.HIGHEST_PROTOCOL), []
        if not self._transport.is_closing():
            self._transport.writelines([_LENGTH.pack(len(data)), data])
