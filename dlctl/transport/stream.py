"""What every transport gives: the stdin and stdout of a command on a host."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable


class Stream(ABC):
    is_tunnelled = False
    """It passes through a jump host or a proxy, whose failure closes it too."""

    def __init__(self, receive_errors: Callable[[int], bytes]) -> None:
        self._errors = b""
        # Always drained: unread stderr would fill the channel, and stop stdout with it.
        self._draining = threading.Thread(target=self._drain, args=(receive_errors,), daemon=True)
        self._draining.start()

    @abstractmethod
    def receive(self, limit: int) -> bytes:
        """Wait for up to `limit` bytes. None at all means the end."""

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Send it all, or raise OSError."""

    @abstractmethod
    def close(self) -> None:
        """From any thread, any number of times. Wakes those waiting in receive or send."""

    def stderr_tail(self) -> str:
        """What the command last wrote to stderr, for when it has ended too soon."""
        self._draining.join(0.5)
        return self._errors.decode(errors="replace").strip()

    def last_error_line(self) -> str:
        return self.stderr_tail().rpartition("\n")[2]

    def _drain(self, receive_errors: Callable[[int], bytes]) -> None:
        with contextlib.suppress(OSError, ValueError):
            while data := receive_errors(1 << 16):
                self._errors = (self._errors + data)[-2000:]
