"""File locks that keep runs off each other's GPUs, whichever users the runs belong to."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

_FOLDER = Path("/tmp")  # the only folder that all users share


class GpuLocks:
    """The GPUs that this process has locked, by UUID. Its exit releases them all."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    def acquire(self, uuid: str) -> bool:
        """Lock a GPU without waiting. Returns false if another run holds it."""
        if uuid not in self._descriptors:
            descriptor = _open_lock_file(uuid)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._descriptors[uuid] = descriptor
        return True

    def release(self, uuid: str) -> None:
        """Unlock a GPU, if this object holds it."""
        if (descriptor := self._descriptors.pop(uuid, None)) is not None:
            os.close(descriptor)

    def is_held_elsewhere(self, uuid: str) -> bool:
        if uuid in self._descriptors:
            return False
        with contextlib.suppress(OSError):
            if not self.acquire(uuid):
                return True
            self.release(uuid)
        return False


def _open_lock_file(uuid: str) -> int:
    path = _FOLDER / f"dlctl-{uuid.replace('/', '-')}.lock"
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        # In a sticky folder, O_CREAT is refused on another user's file, so try without it first.
        return os.open(path, flags)
    except FileNotFoundError:
        descriptor = os.open(path, flags | os.O_CREAT)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o444)
        return descriptor
