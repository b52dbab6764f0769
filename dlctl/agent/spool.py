"""The agent's file of task events and output, from which a new channel can catch up."""

from __future__ import annotations

import json
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..protocol.task_events import TaskEvent

WINDOW_BYTES = 1 << 18
"""How far the tasks and the channel may run ahead of what the launcher has acknowledged."""
_LAUNCHER_AWAY_SECONDS = 3
_MAX_UNSAVED_BYTES = 4 << 20
_KEPT_BYTES = 1 << 20  # more than the longest line, which a new channel may ask for again
_DROPPED_NOTICE = "\n[dlctl: this host's disk is full, so output is being dropped]\n"


class Spool:
    """A file of JSON lines, with flow control between the tasks and the launcher.

    When the disk is full, events are held in memory, so that failures are still reported. Once
    that buffer is full too, printed output is dropped.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._file_start = 0
        """The offset of the file's first byte. Earlier bytes have been discarded."""
        self._file_end = 0
        self._unsaved = bytearray()
        self._is_dropping = False
        self._acknowledged = 0
        self._launcher_last_seen = float("-inf")
        self._changed = threading.Condition()

    @property
    def size(self) -> int:
        with self._changed:
            return self._file_end + len(self._unsaved)

    @property
    def has_room(self) -> bool:
        """False while tasks should wait for the launcher. They never wait for an absent one."""
        is_away = time.monotonic() - self._launcher_last_seen > _LAUNCHER_AWAY_SECONDS
        return is_away or self.size - self._acknowledged < WINDOW_BYTES

    def note_launcher_alive(self) -> None:
        self._launcher_last_seen = time.monotonic()

    def acknowledge(self, offset: int) -> None:
        """Note that the launcher has handled everything before `offset`."""
        with self._changed:
            self._acknowledged = offset
            self._changed.notify_all()

    def discard_acknowledged(self) -> None:
        """Remove most acknowledged events from the disk. Offsets do not change."""
        with self._changed:
            start = min(self._acknowledged, self._file_end) - _KEPT_BYTES
            if start - self._file_start > 2 * _KEPT_BYTES:
                kept = os.pread(self._file, self._file_end - start, start - self._file_start)
                self._unsaved[:0] = kept
                os.ftruncate(self._file, 0)
                self._file_end = self._file_start = start
                self._save()

    def append(self, event: TaskEvent) -> None:
        with self._changed:
            if event["type"] == "output":
                self._save()
                was_dropping = self._is_dropping
                self._is_dropping = len(self._unsaved) > _MAX_UNSAVED_BYTES
                if self._is_dropping:
                    if was_dropping:
                        return
                    event = event.copy()
                    event["text"] = _DROPPED_NOTICE
            self._unsaved += json.dumps(event, separators=(",", ":")).encode() + b"\n"
            self._save()
            self._changed.notify_all()

    def read(self, offset: int) -> bytes:
        """Return some bytes from `offset` on. They may end in the middle of a line."""
        with self._changed:
            if offset < self._file_end:
                size = min(WINDOW_BYTES, self._file_end - offset)
                return os.pread(self._file, size, offset - self._file_start)
            start = offset - self._file_end
            return bytes(self._unsaved[start : start + WINDOW_BYTES])

    def read_within_window(self, offset: int, timeout: float) -> bytes:
        """Wait for bytes that the launcher has room for, and read them. A timeout returns none."""
        with self._changed:
            is_ready = self._changed.wait_for(
                lambda: offset < min(self.size, self._acknowledged + WINDOW_BYTES), timeout
            )
            return self.read(offset) if is_ready else b""

    def _save(self) -> None:
        try:
            written = os.write(self._file, self._unsaved) if self._unsaved else 0
        except OSError:
            return
        self._file_end += written
        del self._unsaved[:written]
