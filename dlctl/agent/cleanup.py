"""Deals with the other agents on this host: inherits their files, stops them, and removes them.

They belong to ended runs, or to earlier launches of this run.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.files import link_or_copy, remove_tree
from ..protocol.frames import encode_frame
from ..protocol.paths import (
    JOURNAL,
    LOCK,
    PERSISTENT_DIRS,
    SAVED_WORKDIR,
    SOCKET,
    agents_folder,
    blob_store_folder,
    bytecode_folder,
)
from .journal_files import JournalFiles
from .storage import build_cache, stable_workdir
from .storage.script_workdir import inherit_workdir, preserve_workdir

if TYPE_CHECKING:
    from ..protocol.rpc import CleanResult
    from ..protocol.session import Dismiss

_STOP_SECONDS = 8
_STARTING_SECONDS = 10
"""An empty folder that is younger than this belongs to an agent that has yet to take its lock."""


def is_running(folder: Path) -> bool:
    """Return whether the agent of this folder is running."""
    try:
        with (folder / LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def clear_folder(folder: Path, keep: Collection[str]) -> None:
    for entry in os.scandir(folder):
        if entry.name not in keep:
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    remove_tree(Path(entry))
                else:
                    os.unlink(entry)


def inherit_files(destination: Path, names: Sequence[str], seconds: float) -> bool:
    """Link what these agents left into `destination`. Returns false if one keeps running.

    Their folders stay until `remove_agent_folders`, because this launch may still fail.
    """
    deadline = time.monotonic() + seconds
    earlier = [each for each in agents_folder().iterdir() if each.name in names]
    earlier.sort(key=lambda folder: names.index(folder.name))
    inherited = [name for name in PERSISTENT_DIRS if name not in (JOURNAL, SAVED_WORKDIR)]
    for folder in earlier:
        while is_running(folder):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        preserve_workdir(folder)  # an agent that went down with its host has not done this
        for path in [each for name in inherited for each in (folder / name).rglob("*")]:
            if path.is_file() and not path.name.endswith(".partial"):
                target = destination / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                link_or_copy(path, target)
    inherit_workdir(destination, earlier)
    return True


def free_stable_paths(names: Collection[str] | None = None) -> None:
    """Free the working directory paths with these names, or all, that dead agents still hold."""
    for name, owner in stable_workdir.owners().items():
        if (names is None or name in names) and not is_running(owner):
            preserve_workdir(owner)


def remove_agent_folders(names: Collection[str]) -> None:
    for folder in agents_folder().iterdir():
        if folder.name in names and not is_running(folder):
            stable_workdir.release(folder)
            _remove(folder)


def clean_host(
    current: Path, spared: Collection[str], unfetched: Collection[str] = ()
) -> CleanResult:
    """Carry out `rpc.CleanHost` for the agent whose folder is `current`."""
    result: CleanResult = {"removed": 0, "running": 0, "bytes": 0}
    free_stable_paths()
    # Other hosts may share this home folder, and their agents of this launch are cleaning too.
    launch = current.name.partition("-")[0]
    spared_launches = {name.partition("-")[0] for name in spared}
    for folder in sorted(f for f in agents_folder().iterdir() if not f.name.startswith(launch)):
        is_new = not (folder / LOCK).exists() and _age(folder) < _STARTING_SECONDS
        is_spared = folder.name.partition("-")[0] in spared_launches
        if folder.name in unfetched and (vote := JournalFiles(folder).vote):
            is_spared |= vote["host"] is not None
        if is_spared or is_running(folder) or (is_new and not any(folder.glob("*"))):
            result["running"] += 1
        else:
            result["removed"] += 1
            result["bytes"] += _remove(folder)
    if not result["running"]:
        result["bytes"] += _remove(blob_store_folder()) + _remove(bytecode_folder())
        result["bytes"] += sum(map(_remove, build_cache.evict_unused(0)))
    return result


def stop_agents(names: Collection[str]) -> None:
    for folder in agents_folder().iterdir():
        if folder.name in names:
            _stop_agent(folder)


def _stop_agent(folder: Path) -> None:
    dismiss: Dismiss = {"dismiss": True}
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"../{folder.name}/{SOCKET}")
        agent.sendall(encode_frame(dismiss))
        deadline = time.monotonic() + _STOP_SECONDS
        while is_running(folder) and time.monotonic() < deadline:
            time.sleep(0.05)


def _age(folder: Path) -> float:
    return time.time() - folder.stat().st_mtime if folder.exists() else _STARTING_SECONDS


def _remove(folder: Path) -> int:
    """Remove a folder, and return the size of its files."""
    size = 0
    with contextlib.suppress(OSError):
        size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
    remove_tree(folder)
    return size
