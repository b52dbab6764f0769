"""One stream to an agent, with a thread for each direction."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from dlctl.protocol.frames import JsonObject, encode_frame, read_frame
from dlctl.transport.stream import Stream


class Channel:
    def __init__(self, stream: Stream, on_frame: Callable[[JsonObject, bytes], None]) -> None:
        self.unheard_beats = 0
        self.ended = threading.Event()
        self._stream, self._on_frame = stream, on_frame
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: JsonObject, blob: bytes = b"") -> None:
        self._outgoing.put(encode_frame(message, blob))

    def close(self) -> None:
        """Once this returns, no more frames are handed over."""
        self._stream.close()
        self.ended.wait()

    def _receive(self, limit: int) -> bytes:
        data = self._stream.receive(limit)
        if data:
            self.unheard_beats = 0
        return data

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._on_frame(*read_frame(self._receive))
        finally:
            self._outgoing.put(None)
            self.ended.set()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outgoing.get():
                self._stream.send(data)
