"""The folders of other agents on this host: those of ended runs, and of this run's past."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from ..protocol.files import remove_tree
from ..protocol.frames import JsonObject, encode_frame
from ..protocol.paths import (
    LOCK,
    PERSISTENT_DIRS,
    SAVED_WORKDIR,
    SOCKET,
    agents_folder,
    blob_store_folder,
)
from .storage import build_cache, stable_path
from .storage.script_workdir import inherit_workdir, preserve_workdir

_END_SECONDS = 8
_JUST_MADE_SECONDS = 10


def is_in_use(folder: Path) -> bool:
    try:
        with (folder / LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def clear(folder: Path, spared: Collection[str]) -> None:
    for entry in os.scandir(folder):
        if entry.name not in spared:
            with contextlib.suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                remove_tree(Path(entry)) if is_folder else os.unlink(entry)


def inherit(own: Path, names: Sequence[str], seconds: float) -> bool:
    """Take up what these agents left. False if one of them still runs after that long.

    Their folders stay until `forget`, as this launch may come to nothing.
    """
    deadline = time.monotonic() + seconds
    earlier = [each for each in agents_folder().iterdir() if each.name in names]
    earlier.sort(key=lambda folder: names.index(folder.name))
    for folder in earlier:
        while is_in_use(folder):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        preserve_workdir(folder)  # of one that went down with its host
        for path in [
            p
            for name in PERSISTENT_DIRS
            if name != SAVED_WORKDIR
            for p in (folder / name).rglob("*")
        ]:
            if path.is_file() and not path.name.endswith(".partial"):
                target = own / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                try:
                    os.link(path, target)
                except OSError:  # some file systems have no links
                    shutil.copyfile(path, target)
    inherit_workdir(own, earlier)
    return True


def free_work_paths(names: Collection[str] | None = None) -> None:
    """Takes these working directories' paths, or all, from agents that died holding them."""
    for name, owner in stable_path.owners().items():
        if (names is None or name in names) and not is_in_use(owner):
            preserve_workdir(owner)


def forget(names: Collection[str]) -> None:
    for folder in agents_folder().iterdir():
        if folder.name in names and not is_in_use(folder):
            stable_path.move_back(folder)
            _remove(folder)


def clean(own: Path, spared: Collection[str]) -> JsonObject:
    """`spared` names agents whose runs have not ended, though they may have."""
    found = {"removed": 0, "running": 0, "bytes": 0}
    free_work_paths()
    launch = own.name.partition("-")[0]  # hosts that share this home are being cleaned too
    for folder in sorted(f for f in agents_folder().iterdir() if not f.name.startswith(launch)):
        is_starting = not (folder / LOCK).exists() and _age(folder) < _JUST_MADE_SECONDS
        if (
            folder.name in spared
            or is_in_use(folder)
            or (is_starting and not any(folder.glob("*")))
        ):
            found["running"] += 1
        else:
            found["removed"] += 1
            found["bytes"] += _remove(folder)
    if not found["running"]:
        found["bytes"] += _remove(blob_store_folder()) + sum(map(_remove, build_cache.unused(0)))
    return found


def dismiss(names: Collection[str]) -> None:
    """End the agents of runs that are over, which were cut off then and never told."""
    for folder in agents_folder().iterdir():
        if folder.name in names:
            _dismiss(folder)


def _dismiss(folder: Path) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"../{folder.name}/{SOCKET}")
        agent.sendall(encode_frame({"dismiss": True}))
        deadline = time.monotonic() + _END_SECONDS
        while is_in_use(folder) and time.monotonic() < deadline:
            time.sleep(0.05)


def _age(folder: Path) -> float:
    return time.time() - folder.stat().st_mtime if folder.exists() else _JUST_MADE_SECONDS


def _remove(folder: Path) -> int:
    size = 0
    with contextlib.suppress(OSError):
        size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
    remove_tree(folder)
    return size
