"""The interface of every transport: a byte stream to a command that runs on a host."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

_STDERR_TAIL_BYTES = 2000


class Stream(ABC):
    """A blocking connection to the stdin and stdout of a command. The end of its stderr is kept."""

    is_tunnelled = False
    """Whether the stream passes through a jump host or a proxy, whose failure would close it."""

    def __init__(self, receive_stderr: Callable[[int], bytes]) -> None:
        self._stderr_tail = b""
        # Unread stderr would fill the channel and block stdout too, so a thread always reads it.
        self._stderr_reader = threading.Thread(
            target=self._read_stderr, args=(receive_stderr,), daemon=True
        )
        self._stderr_reader.start()

    @abstractmethod
    def receive(self, limit: int) -> bytes:
        """Wait for data, and return up to `limit` bytes. An empty result means end of stream."""

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Send all of `data`, or raise OSError."""

    @abstractmethod
    def close(self) -> None:
        """Close the stream, and wake any thread that is blocked in `receive` or `send`.

        Any thread may call this, any number of times.
        """

    def stderr_tail(self) -> str:
        """Return the end of the command's stderr, to explain why the command exited early."""
        self._stderr_reader.join(0.5)
        return self._stderr_tail.decode(errors="replace").strip()

    def last_error_line(self) -> str:
        return self.stderr_tail().rpartition("\n")[2]

    def _read_stderr(self, receive_stderr: Callable[[int], bytes]) -> None:
        with contextlib.suppress(OSError, ValueError):
            while data := receive_stderr(1 << 16):
                self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
