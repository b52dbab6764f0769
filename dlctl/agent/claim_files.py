"""The files in which runs say which GPUs they hold or wait for, whichever users they belong to.

Only its owner can change or remove such a file. It counts while the owner's process has it locked.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import pwd
import stat
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..protocol.gpu_usage import Claim, ListedClaim

_PREFIX = "dlctl-claim-"
_MAX_BYTES, _MAX_TEXT = 1 << 16, 200
_STALE_SECONDS = 15
"""A waiter that has not asked for this long, as its laptop sleeps, lets others pass."""


class ClaimFile:
    """One process's claim, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{_PREFIX}{os.urandom(8).hex()}.json"
        self._descriptor: int | None = None
        self._claim: Claim | None = None

    def publish(self, claim: Claim) -> None:
        if claim == self._claim and self._path.exists():
            os.utime(self._path)
            return
        # The file is whole and locked before it gets a name that readers look for.
        partial = self._path.with_name(f".{self._path.name}.{os.urandom(4).hex()}")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, json.dumps(claim).encode())
            os.fchmod(descriptor, 0o444)
            partial.replace(self._path)
        except OSError:
            os.close(descriptor)
            partial.unlink(missing_ok=True)
            raise
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._claim = descriptor, claim

    def withdraw(self) -> None:
        if self._descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
        self._descriptor = self._claim = None


def read_claims(folder: Path) -> list[ListedClaim]:
    """Return the living processes' claims, in order of arrival. Dead ones' files are removed."""
    claims = []
    for name in (name for name in os.listdir(folder) if name.startswith(_PREFIX)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if claim := _read(folder / name):
                claims.append(claim)
    return sorted(claims, key=lambda claim: (claim["since"], claim["id"]))


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _read(path: Path) -> ListedClaim | None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _checked(json.loads(file.read(_MAX_BYTES)), status)
        if path.stat().st_ino != status.st_ino:  # its owner has just replaced it
            return _read(path)
        if status.st_uid == os.getuid():
            path.unlink()
    return None


def _checked(data: Any, status: os.stat_result) -> ListedClaim | None:
    """Validate a claim. Another user may have written it, so nothing in it is taken on trust."""
    is_waiting = abs(time.time() - status.st_mtime) < _STALE_SECONDS
    if not math.isfinite(since := float(data["since"])):
        return None
    return {
        "id": str(data["id"])[:_MAX_TEXT],
        "kind": data["kind"] if data["kind"] in ("server", "queued") else "run",
        "name": str(data["name"])[:_MAX_TEXT],
        "holds": list(map(str, data["holds"])),
        "wants": list(map(str, data["wants"])) if is_waiting else [],
        "since": since,
        "needs": str(data["needs"])[:_MAX_TEXT],
        "user": user_name(status.st_uid),
        "is_mine": status.st_uid == os.getuid(),
    }
