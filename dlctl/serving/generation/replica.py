"""Talks to a replica that runs a generation engine, on this machine or on a host.

All requests share the replica's one socket, because a channel to a host is slow to open. The
replica passes each request's bytes on to the engine's HTTP server, and the reply's bytes back.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections import deque
from collections.abc import Callable
from typing import Any

import httptools

from dlctl.errors import UnavailableError
from dlctl.protocol.frames import LENGTHS, encode_frame
from dlctl.protocol.serving import EngineInfo, ReplyFrame, StreamFrame
from dlctl.serving.replicas.socket_replica import SocketReplica
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.units import format_duration

_MOST_UNREAD_BYTES = 16 << 20
_PROBE = b'{"prompt":"a","max_tokens":1}'
_PROBE_TIMEOUTS = 4
"""An engine that does not batch answers the probe only after the generation that it is in."""


class EngineReply:
    """An engine's HTTP response, as it arrives. `close` stops an unfinished generation."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.status = 0
        self._parser, self._on_close = httptools.HttpResponseParser(self), on_close
        self._parts: deque[bytes] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._failure: str | None = None
        self._is_closed = False

    async def wait_for_status(self) -> int:
        while not self.status:
            await self._wait()
        return self.status

    async def read(self) -> bytes:
        """Return what has arrived of the body, or nothing at its end."""
        while not self._parts and not (self._is_closed and not self._failure):
            await self._wait()
        data, self._unread_bytes = b"".join(self._parts), 0
        self._parts.clear()
        return data

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close("the engine's reply is not HTTP")

    def close(self, failure: str | None = "the request was cancelled") -> None:
        if not self._is_closed:
            self._is_closed, self._failure = True, failure
            self._changed.set()
            self._on_close()

    async def _wait(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure, "try again")
        self._changed.clear()
        await self._changed.wait()

    # The parser calls these.

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._changed.set()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._unread_bytes += len(part)
        self._changed.set()
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self.close("the reply is not being read")

    def on_message_complete(self) -> None:
        self.close(failure=None)


class EngineReplica(SocketReplica):
    """The server's handle to one engine, which generates for many requests at once.

    An engine that has requests, and sends nothing for `timeout` seconds, is asked for one token.
    It is closed as hung if it still sends nothing.
    """

    engine: EngineInfo
    """What the replica has reported about its engine, once it is ready."""

    def __init__(
        self, slot: PlacedTask, version: int, timeout: float, kill: Callable[[], None]
    ) -> None:
        super().__init__(slot, version, timeout, kill)
        self._replies: dict[int, EngineReply] = {}
        self._stream_ids = itertools.count()
        self._last_heard = 0.0
        self._watchdog = asyncio.create_task(self._close_if_hung())

    def post(self, path: str, body: bytes, on_done: Callable[[], None]) -> EngineReply:
        """Send a request to the engine. `on_done` is called once the engine is free of it."""
        stream = next(self._stream_ids)

        def on_close() -> None:
            del self._replies[stream]
            self._write({"stream": stream, "is_last": True})
            on_done()

        if not self._replies:
            self._last_heard = self._loop.time()
        reply = self._replies[stream] = EngineReply(on_close)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self._write({"stream": stream, "is_last": False}, head.encode() + body)
        return reply

    def _write(self, frame: StreamFrame, data: bytes = b"") -> None:
        assert self._writer
        with contextlib.suppress(OSError, RuntimeError):  # the reader will see the closed socket
            if not self.ended.done():
                self._writer.write(encode_frame(frame, data))

    def _stop(self) -> None:
        self._watchdog.cancel()
        for reply in list(self._replies.values()):
            reply.close(f"the engine on {self.slot.host} {self.ended.result()}")
        super()._stop()

    async def _read_frames(self, reader: asyncio.StreamReader) -> None:
        first: ReplyFrame = (await _read_frame(reader))[0]
        if first["reply"]["type"] == "ready":
            self.engine = first["reply"]["engine"]
        self.on_reply(first["reply"], {})
        while True:
            frame: StreamFrame
            frame, data = await _read_frame(reader)
            self._last_heard = self._loop.time()
            if reply := self._replies.get(frame["stream"]):
                reply.feed(data)
                if frame["is_last"]:
                    reply.close("the engine broke off its reply")

    async def _close_if_hung(self) -> None:
        probe: EngineReply | None = None
        while True:
            await asyncio.sleep(self._timeout / 8)
            silence = self._loop.time() - self._last_heard if self._replies else 0
            if silence > self._timeout * (1 + _PROBE_TIMEOUTS):
                self.close(f"gave no answer in {format_duration(silence)}")
            elif silence > self._timeout and probe not in self._replies.values():
                probe = self.post("/v1/completions", _PROBE, lambda: None)


async def _read_frame(reader: asyncio.StreamReader) -> tuple[Any, bytes]:
    text_length, data_length = LENGTHS.unpack(await reader.readexactly(LENGTHS.size))
    return json.loads(await reader.readexactly(text_length)), await reader.readexactly(data_length)
