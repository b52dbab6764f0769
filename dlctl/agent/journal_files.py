"""A host's copy of the run's journal, and its vote. Both outlast the agent."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..protocol.failover import segment_path
from ..protocol.files import read_chunk, remove_tree, write_atomically
from ..protocol.paths import JOURNAL, JOURNAL_HEAD, JOURNAL_VOTE

if TYPE_CHECKING:
    from ..protocol.failover import JournalHead, Vote


class JournalFiles:
    """The journal in one agent's folder. protocol/failover.py explains its parts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self.vote: Vote | None = self._load(JOURNAL_VOTE)
        self.head: JournalHead | None = self._load(JOURNAL_HEAD)
        if self.head:  # a power cut may have lost the bytes that were not synced
            sizes = self.head["segments"]
            self.head["segments"] = [(term, min(size, self._size(term))) for term, size in sizes]

    def record_vote(self, vote: Vote) -> None:
        with self._lock:
            if vote != self.vote:
                self.vote = vote
                with contextlib.suppress(OSError):  # a full disk must not lock the launcher out
                    (self._folder / JOURNAL).mkdir(exist_ok=True)
                    write_atomically(self._folder / JOURNAL_VOTE, json.dumps(vote).encode())

    def write_head(self, head: JournalHead, sync: bool) -> None:
        """Carry out `WriteJournalHead`."""
        terms = [term for term, _ in head["segments"]]
        for term in terms if sync else ():
            with (self._folder / segment_path(term)).open("ab") as file:
                os.fsync(file.fileno())
        with self._lock:
            if not self.vote or terms[-1] != self.vote["term"]:
                raise RuntimeError("the host has a newer supervisor")
            # A call that was given up may arrive after the one that followed it.
            if self.head and _position(head) < _position(self.head):
                return
            write_atomically(self._folder / JOURNAL_HEAD, json.dumps(head).encode(), sync=sync)
            earlier, self.head = self.head, head
            for term, _ in earlier["segments"] if earlier else ():
                if term not in terms:
                    (self._folder / segment_path(term)).unlink(missing_ok=True)

    def read(self, term: int, offset: int, size: int) -> bytes:
        return read_chunk(self._folder / segment_path(term), offset, size)

    def remove(self) -> None:
        remove_tree(self._folder / JOURNAL)

    def _load(self, name: str) -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self._folder / name).read_bytes())
        return None

    def _size(self, term: int) -> int:
        path = self._folder / segment_path(term)
        return path.stat().st_size if path.exists() else 0


def _position(head: JournalHead) -> list[int]:
    return list(head["segments"][-1])
