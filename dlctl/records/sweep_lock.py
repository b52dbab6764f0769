"""Says which running sweep will start a run.

A sweep's scheduler locks one file beside the run folders. Each variant that it has yet to finish
names that file in its own folder. The last sweep to write the name owns the variant.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import time
from pathlib import Path

from dlctl.records.folder import RunFolder, is_held

_POLL_SECONDS = 0.1


def owner_of(folder: RunFolder) -> Path | None:
    """Return the lock of the sweep that last took this run, even if that sweep has died."""
    with contextlib.suppress(OSError):
        return folder.path.with_name(folder.sweep.read_text())
    return None


def waits_for_its_sweep(folder: RunFolder) -> bool:
    owner = owner_of(folder)
    return owner is not None and is_held(owner) and not folder.is_supervised


def running_sweeps(tag: str) -> list[Path]:
    """Return the locks of the sweeps with this tag, which is under runs/ unless it is a path."""
    path = Path(tag)
    parent = path.parent if path.name != tag else Path("runs")
    return [lock for lock in parent.glob(f".{glob.escape(path.name)}.*") if is_held(lock)]


def stop_sweeps(locks: list[Path]) -> None:
    """Ask the sweeps to stop, by removing their locks' files, and wait until they have."""
    with contextlib.ExitStack() as opened:
        files = []
        for lock in locks:
            with contextlib.suppress(FileNotFoundError):  # it has ended by itself
                files.append(opened.enter_context(lock.open("rb")))
                lock.unlink()
        for file in files:
            fcntl.flock(file, fcntl.LOCK_SH)


def wait_until_held(lock: Path, seconds: float) -> None:
    """Wait until a scheduler in another process has begun. It removes the file when it ends."""
    deadline = time.monotonic() + seconds
    while lock.exists() and not is_held(lock) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
