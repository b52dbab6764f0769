"""Prints the log lines of `-v` on stderr, without garbling a live display or a question."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Iterator

from rich.console import Console

from dlctl.cli.render.console import make_console, plain

_MAX_HELD_LINES = 10_000


class LogPrinter:
    """Prints log lines from any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stderr_console = make_console(stderr=True, survive_broken_pipe=True)
        self._live_console: Console | None = None
        self._pauses = 0
        self._held: deque[str] = deque(maxlen=_MAX_HELD_LINES)

    def print(self, line: str) -> None:
        with self._lock:
            if self._pauses:
                self._held.append(line)
                return
            console = self._stderr_console
            if self._live_console and sys.stderr.isatty():
                console = self._live_console  # no other console can print above its live display
            console.print(plain(line, "dim"), soft_wrap=True)

    @contextlib.contextmanager
    def above_live_display(self, console: Console) -> Iterator[None]:
        """Print through `console` during the block, because it is drawing a live display."""
        self._live_console = console
        try:
            yield
        finally:
            self._live_console = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold lines back until the block ends. The threads that log them do not wait."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                while self._held and not self._pauses:
                    self.print(self._held.popleft())


log_printer = LogPrinter()
"""A process has one terminal, so all commands share this printer."""
