"""The agent's end of a channel, over which frames come and go."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..protocol.frames import encode_frame, read_frame
from .log_buffer import LogBuffer

if TYPE_CHECKING:
    from ..protocol.failover import JournalStatus
    from ..protocol.keyed_socket import KeyedSocket
    from ..protocol.session import AgentFrame


class Channel:
    """One connection to the agent, from a relay or from another host. Any thread may send on it."""

    def __init__(self, connection: socket.socket | KeyedSocket) -> None:
        self.logs: LogBuffer | None = None
        """On a supervisor's channel, the log lines that go out with each frame."""
        self._connection = connection
        self._send_lock = threading.Lock()

    def read(self, on_bytes: Callable[[], None] = lambda: None) -> tuple[Any, bytes]:
        """Read a frame. `on_bytes` is called for each piece, as a large frame may take long."""

        def receive(limit: int) -> bytes:
            data = self._connection.recv(limit)
            on_bytes()
            return data

        return read_frame(receive)

    def send(self, frame: AgentFrame, blob: bytes = b"") -> None:
        with self._send_lock:
            if self.logs and "replaced" not in frame and (lines := self.logs.drain()):
                frame["logs"] = lines
            self._connection.sendall(encode_frame(frame, blob))

    def send_status(self, status: JournalStatus, blob: bytes) -> None:
        with self._send_lock:
            self._connection.sendall(encode_frame(status, blob))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        with self._send_lock:
            self.logs = None
            self._connection.close()
