"""Keeps runs off each other's GPUs, whichever users the runs belong to.

A GPU's holder has a lock on the GPU's file, and a claim that names the GPU. The lock decides
between two takers. The claim still counts if the user who made the lock's file removes it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .claim_files import ClaimFile, read_claims

if TYPE_CHECKING:
    from ..protocol.gpu_usage import Claim, Claimant, ClaimListing, ListedClaim

_FOLDER = Path("/tmp")  # the only folder that all users share
_LOCK_TRIES, _RETRY_SECONDS = 10, 0.005  # a process that only checks holds the lock for a moment


class GpuLocks:
    """The GPUs that this process holds, by UUID. Its exit releases them all."""

    def __init__(self, claimant: Claimant | None = None) -> None:
        self.claimant = claimant or {"id": os.urandom(8).hex(), "kind": "run", "name": ""}
        self._descriptors: dict[str, int | None] = {}
        self._file, self._since = ClaimFile(_FOLDER), time.time()
        self._lock = threading.RLock()

    def acquire(self, uuid: str, *, skips_queue: bool = False) -> bool:
        """Take a GPU without waiting. Returns false if another run holds it or waits for it."""
        with self._lock:
            if uuid in self._descriptors:
                return True
            try:
                self._descriptors[uuid] = _lock(uuid)
            except BlockingIOError:
                return False
            self.announce()  # before reading, so that of two takers at least one sees the other
            if self._is_claimed(uuid, read_claims(_FOLDER), skips_queue):
                self.release(uuid)
            return uuid in self._descriptors

    def release(self, uuid: str) -> None:
        """Give up a GPU, if this object holds it."""
        with self._lock:
            if uuid in self._descriptors:
                if (descriptor := self._descriptors.pop(uuid)) is not None:
                    os.close(descriptor)
                self.announce()

    def is_held_elsewhere(self, uuid: str) -> bool:
        """Return whether another run holds a GPU or waits for it."""
        if uuid in self._descriptors:
            return False
        return _is_locked(uuid) or self._is_claimed(uuid, read_claims(_FOLDER), skips_queue=False)

    def announce(self) -> None:
        """Publish this process's claim, so that `dlctl ps` shows it even without a GPU."""
        holds = list(self._descriptors)
        claim: Claim = {
            **self.claimant,
            "holds": holds,
            "wants": [],
            "since": self._since,
            "needs": "",
        }
        with self._lock, contextlib.suppress(OSError):  # on a full disk, the lock alone must do
            self._file.publish(claim)

    def post(self, claim: Claim | None, uuids: list[str]) -> ClaimListing:
        """Carry out `PostClaim`."""
        with self._lock:
            if claim:
                self._file.publish(claim)
        locked = [uuid for uuid in uuids if _is_locked(uuid)]
        return {"claims": read_claims(_FOLDER), "locked": locked, "now": time.time()}

    def close(self) -> None:
        with self._lock:
            for uuid in list(self._descriptors):
                self.release(uuid)
            self._file.withdraw()

    def _is_claimed(self, uuid: str, claims: list[ListedClaim], skips_queue: bool) -> bool:
        own = [each for each in claims if each["is_mine"] and each["id"] == self.claimant["id"]]
        has_had_its_turn = any(each["kind"] == "queued" and uuid in each["holds"] for each in own)
        return any(
            uuid in each["holds"]
            or (uuid in each["wants"] and not (skips_queue or has_had_its_turn))
            for each in claims
            if each not in own
        )


def _lock(uuid: str) -> int | None:
    """Return the locked file, or None if its owner has made it useless. Raises BlockingIOError."""
    try:
        descriptor = _open_lock_file(uuid)
    except OSError:
        return None
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(_RETRY_SECONDS)
    os.close(descriptor)
    raise BlockingIOError


def _is_locked(uuid: str) -> bool:
    try:
        with open(_open_lock_file(uuid), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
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
