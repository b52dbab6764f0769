"""Folders that are made once and shared by runs: environments, and dlctl's own code."""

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
    """What it has handed out is not removed for as long as this process lives."""

    def __init__(self) -> None:
        self._using: dict[str, IO[str]] = {}

    def take(self, name: str, make: Callable[[Path], None]) -> Path:
        """`make` is called unless it has once returned. It is given an empty folder."""
        place = safe_join(build_cache_folder(), name)
        build_cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        place.mkdir(exist_ok=True)
        if name not in self._using:
            self._using[name] = _locked(place / "using", fcntl.LOCK_SH)
        content, ready = place / "content", place / "ready"
        with _locked(place / "making", fcntl.LOCK_EX):
            if not ready.exists():
                shutil.rmtree(content, ignore_errors=True)
                content.mkdir()
                try:
                    make(content)
                except BaseException:
                    shutil.rmtree(content, ignore_errors=True)
                    raise
            ready.touch()
        os.utime(place)
        return content


def unused(seconds: float) -> list[Path]:
    """Those that no run holds, and none has taken for so long. They no longer count as ready."""
    found = []
    for place in build_cache_folder().glob("*"):
        with contextlib.suppress(OSError), (place / "using").open("r+") as using:
            fcntl.flock(using, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if place.stat().st_mtime <= time.time() - seconds:
                (place / "ready").unlink(missing_ok=True)
                found.append(place)
    return found


def _locked(path: Path, kind: int) -> IO[str]:
    path.parent.mkdir(exist_ok=True)
    file = path.open("a+")
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, kind)
    return file
