"""Locks by which runs keep off each other's GPUs, whichever users they belong to."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

_FOLDER = Path("/tmp")  # the one place that all users share


class GpuLocks:
    """A claim lasts as long as this process. A GPU is known by its UUID."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def acquire(self, gpu: str) -> bool:
        if gpu not in self._held:
            descriptor = _open_lock(gpu)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._held[gpu] = descriptor
        return True

    def is_held_elsewhere(self, gpu: str) -> bool:
        if gpu in self._held:
            return False
        with contextlib.suppress(OSError):
            if not self.acquire(gpu):
                return True
            os.close(self._held.pop(gpu))
        return False


def _open_lock(gpu: str) -> int:
    path = _FOLDER / f"dlctl-{gpu.replace('/', '-')}.lock"
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        # In a sticky folder, O_CREAT is refused on another user's file.
        return os.open(path, flags)
    except FileNotFoundError:
        descriptor = os.open(path, flags | os.O_CREAT)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o444)
        return descriptor
