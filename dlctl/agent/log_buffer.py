"""Holds the lines that the agent logs until they can be sent to the launcher."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from typing import TYPE_CHECKING

from .redaction import Redactor

if TYPE_CHECKING:
    from ..protocol.session import LogLine

MAX_LINES = 500
MAX_LINE_LENGTH = 1000


class LogBuffer(logging.Handler):
    """A logging handler that keeps the newest lines, with secrets redacted.

    The lines travel with the agent's next frame. They bypass the spool, so that they neither wait
    behind the tasks' output nor fill the disk while a run is detached.
    """

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor
        self._lines: deque[tuple[int, str, float]] = deque(maxlen=MAX_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        text = self._redactor(self.format(record))[:MAX_LINE_LENGTH]
        self._lines.append((record.levelno, text, time.monotonic()))

    def drain(self) -> list[LogLine]:
        """Remove and return the waiting lines."""
        lines: list[LogLine] = []
        with contextlib.suppress(IndexError):
            while True:
                level, text, logged_at = self._lines.popleft()
                lines.append({"level": level, "text": text, "age": time.monotonic() - logged_at})
        return lines
