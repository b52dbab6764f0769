"""A cache of folders that are built once and shared by runs: environments, and shipped code."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ...protocol.files import safe_join
from ...protocol.paths import build_cache_folder


class BuildCache:
    """Hands out cached folders, and protects them from eviction until this process exits.

    An entry holds its `content`, a `ready` marker, and the lock files `making` and `using`.
    """

    def __init__(self) -> None:
        self._use_locks: dict[str, IO[str]] = {}

    def get_or_build(self, name: str, build: Callable[[Path], None]) -> Path:
        """Return a cached folder. If it is not in the cache, `build` fills an empty one."""
        entry = safe_join(build_cache_folder(), name)
        build_cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.mkdir(exist_ok=True)
        if name not in self._use_locks:
            self._use_locks[name] = _lock(entry / "using", fcntl.LOCK_SH)
        content, ready = entry / "content", entry / "ready"
        with _lock(entry / "making", fcntl.LOCK_EX):
            if not ready.exists():
                shutil.rmtree(content, ignore_errors=True)
                content.mkdir()
                try:
                    build(content)
                except BaseException:
                    shutil.rmtree(content, ignore_errors=True)
                    raise
            ready.touch()
        os.utime(entry)
        return content


def evict_unused(seconds: float) -> list[Path]:
    """Invalidate the entries that no run has used for this long. Returns them, to be removed."""
    evicted = []
    for entry in build_cache_folder().glob("*"):
        with contextlib.suppress(OSError), (entry / "using").open("r+") as use_lock:
            fcntl.flock(use_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if entry.stat().st_mtime <= time.time() - seconds:
                (entry / "ready").unlink(missing_ok=True)
                evicted.append(entry)
    return evicted


def _lock(path: Path, kind: int) -> IO[str]:
    path.parent.mkdir(exist_ok=True)
    file = path.open("a+")
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, kind)
    return file
