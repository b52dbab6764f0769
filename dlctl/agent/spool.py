"""What tasks have said, kept on disk so that a new channel can catch up from an offset."""

from __future__ import annotations

import json
import os
import threading
import time
from pathlib import Path

from ..protocol.frames import JsonObject

WINDOW_BYTES = 1 << 18
"""How far the tasks, and the channel, may run ahead of what the launcher has handled."""
_AWAY_SECONDS = 3
_MOST_UNSAVED_BYTES = 4 << 20
_KEPT_BYTES = 1 << 20  # more than a line, which a new channel may ask for again
_DROPPED = "\n[dlctl: this host's disk is full, so output is being dropped]\n"


class Spool:
    """A file of JSON lines, with flow control between the tasks and the launcher.

    What a full disk refuses is held in memory, so that failures are still told. Once that is
    too much, printed output is dropped.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._saved = 0
        self._discarded = 0
        """The offset at which the file starts."""
        self._unsaved = bytearray()
        self._is_dropping = False
        self._acknowledged = 0
        self._launcher_heard = float("-inf")
        self._changed = threading.Condition()

    @property
    def size(self) -> int:
        with self._changed:
            return self._saved + len(self._unsaved)

    @property
    def has_room(self) -> bool:
        """False while tasks should wait. A launcher that is away holds no task up."""
        is_away = time.monotonic() - self._launcher_heard > _AWAY_SECONDS
        return is_away or self.size - self._acknowledged < WINDOW_BYTES

    def note_launcher_alive(self) -> None:
        self._launcher_heard = time.monotonic()

    def acknowledge(self, offset: int) -> None:
        """The launcher has handled everything before `offset`."""
        with self._changed:
            self._acknowledged = offset
            self._changed.notify_all()

    def discard_handled(self) -> None:
        """Free the disk of most records that the launcher has handled. Offsets stay as they are."""
        with self._changed:
            start = min(self._acknowledged, self._saved) - _KEPT_BYTES
            if start - self._discarded > 2 * _KEPT_BYTES:
                self._unsaved[:0] = os.pread(
                    self._file, self._saved - start, start - self._discarded
                )
                os.ftruncate(self._file, 0)
                self._saved = self._discarded = start
                self._save()

    def append(self, record: JsonObject) -> None:
        with self._changed:
            if record["type"] == "output":
                self._save()
                was_dropping = self._is_dropping
                self._is_dropping = len(self._unsaved) > _MOST_UNSAVED_BYTES
                if self._is_dropping:
                    if was_dropping:
                        return
                    record = record | {"text": _DROPPED}
            self._unsaved += json.dumps(record, separators=(",", ":")).encode() + b"\n"
            self._save()
            self._changed.notify_all()

    def read(self, offset: int) -> bytes:
        """Returns some bytes from `offset` on, which need not be whole lines."""
        with self._changed:
            if offset < self._saved:
                size = min(WINDOW_BYTES, self._saved - offset)
                return os.pread(self._file, size, offset - self._discarded)
            start = offset - self._saved
            return bytes(self._unsaved[start : start + WINDOW_BYTES])

    def read_when_wanted(self, offset: int, seconds: float) -> bytes:
        """Like `read`, once the launcher has room. Returns nothing if that takes too long."""
        with self._changed:
            is_wanted = self._changed.wait_for(
                lambda: offset < min(self.size, self._acknowledged + WINDOW_BYTES), seconds
            )
            return self.read(offset) if is_wanted else b""

    def _save(self) -> None:
        try:
            written = os.write(self._file, self._unsaved) if self._unsaved else 0
        except OSError:
            return
        self._saved += written
        del self._unsaved[:written]
