"""This module keeps a host's own snapshots of a script's outputs, as they were when they settled.

A restart goes back to one if the script died in the middle of a save, or if a lost host's part of
the newer checkpoints is gone. Files are hard links, except for those that are written in place.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ...protocol import file_tree
from ...protocol.file_tree import FILE, FOLDER, Stats, kind_of
from ...protocol.files import link_or_copy, remove_tree, write_atomically
from ...protocol.output_names import is_log
from ...protocol.paths import OUTPUT_COPIES
from .settled_outputs import Change
from .torn_files import find_torn

if TYPE_CHECKING:
    from ...protocol.script_rpc import CopyTimes, ScriptAttempt

_FOLDER, _INDEX = f"{OUTPUT_COPIES}/own", "index.json"
_LATE_SECONDS = 2
"""A host may finish its part of a save this long after another host's part has settled."""
_SAME_SAVE_SECONDS = 120


class Snapshot(TypedDict):
    """One snapshot. Times are the host's wall clock."""

    folder: str
    """It is relative to the agent's folder."""
    generation: int
    began_at: float
    saved_at: float
    """The times of the first and the last change that it holds."""
    until: float
    """When the outputs next changed."""
    stamps: dict[str, list[int]]
    """The size and time of each file. A hard link changes with its file, and this shows it."""


class Snapshots:
    """The snapshots of one start of a script. Creating this removes those of earlier starts."""

    def __init__(self, agent_folder: Path, root: Path, attempt: ScriptAttempt) -> None:
        self._agent_folder, self._root, self._generation = agent_folder, root, attempt["generation"]
        self._snapshots: list[Snapshot] = []
        self._count = 0
        self._began_at: float | None = None
        remove_tree(agent_folder / _FOLDER)

    @property
    def latest(self) -> Snapshot | None:
        return self._snapshots[-1] if self._snapshots else None

    def note_unsettled(self, is_unsettled: bool) -> None:
        """Take note of whether the outputs now differ from the latest snapshot."""
        if is_unsettled != (self._began_at is not None):
            self._began_at = time.time() if is_unsettled else None
            if self.latest:
                self.latest["until"] = self._began_at or math.inf
                self._write_index()

    def take(self, stats: Stats, change: Change, unchanged: Collection[str]) -> Snapshot:
        """Add a snapshot with the change, and the `unchanged` files. `stats` lists the outputs."""
        self._count += 1
        name, last = f"{_FOLDER}/{self._count}", self.latest
        folder = self._agent_folder / name
        sources = dict.fromkeys(unchanged, self._root)
        if last:
            earlier = self._agent_folder / last["folder"]
            kept = (n for n, each in file_tree.scan(earlier).items() if kind_of(each) != FOLDER)
            sources |= {n: earlier for n in kept if n in stats or not change.may_delete}
        sources |= dict.fromkeys(change.names, self._root)
        try:
            self._fill(folder, sources, set(change.in_place))
            stamps = _stamps(file_tree.scan(folder))
            if any(stamps[n] != _stamp(stats[n]) for n in stamps.keys() & set(change.names)):
                raise ValueError("a file changed while it was being copied")
        except (OSError, ValueError):
            remove_tree(folder)
            raise
        changed = [stats[n].st_ctime for n in change.names if not is_log(n)]
        snapshot: Snapshot = {
            "folder": name,
            "generation": self._generation,
            "began_at": self._began_at or (last["began_at"] if last else 0),
            "saved_at": max(changed, default=last["saved_at"] if last else 0),
            "until": math.inf,
            "stamps": stamps,
        }
        if last:
            last["until"] = min(last["until"], time.time())
        self._snapshots.append(snapshot)
        self._began_at = None
        self._write_index()
        return snapshot

    def prune(self, times: Collection[float], in_use: Snapshot | None) -> None:
        """Keep the last two snapshots, the one in use, and those that were current at `times`."""
        wanted = [*self._snapshots[-2:], in_use, *(_current_at(self._snapshots, t) for t in times)]
        obsolete = [each for each in self._snapshots if not any(each is w for w in wanted)]
        if obsolete:
            self._snapshots = [each for each in self._snapshots if each not in obsolete]
            self._write_index()
            for each in obsolete:
                remove_tree(self._agent_folder / each["folder"])

    def _fill(self, folder: Path, sources: dict[str, Path], in_place: Collection[str]) -> None:
        folder.mkdir(parents=True)
        for name in sorted(sources):
            source, target = sources[name] / name, folder / name
            if any(os.path.islink(folder / each) for each in file_tree.parents_of(name)):
                continue  # a link has replaced its folder
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in in_place or source.is_symlink():
                shutil.copy2(source, target, follow_symlinks=False)
            else:
                link_or_copy(source, target)

    def _write_index(self) -> None:
        index = self._agent_folder / _FOLDER / _INDEX
        write_atomically(index, json.dumps(self._snapshots).encode())


def find_snapshot(
    agent_folder: Path, root: Path, outputs: Stats, generation: int, lost: CopyTimes | None
) -> tuple[Path, str] | None:
    """Return the snapshot to use in place of the `outputs` in `root`, and why, if there is one.

    `lost` has the times of a lost host's copy.
    """
    snapshots: list[Snapshot] = []
    with contextlib.suppress(FileNotFoundError):
        snapshots = json.loads((agent_folder / _FOLDER / _INDEX).read_text())
    snapshots = [each for each in snapshots if each["generation"] == generation]
    if not snapshots:
        return None
    chosen, why = snapshots[-1], None
    if lost and (current := _current_at(snapshots, lost["current_at"])):
        saved_together = lost["saved_at"] >= current["began_at"] - _SAME_SAVE_SECONDS
        if saved_together and _stamps(outputs) != current["stamps"]:
            chosen, why = current, "later checkpoints lack the lost host's part"
    folder = agent_folder / chosen["folder"]
    if why is None and (torn := find_torn(root, outputs, file_tree.scan(folder))):
        why = f"{torn} is incomplete"
    is_intact = _stamps(file_tree.scan(folder)) == chosen["stamps"]
    return (folder, why) if why and is_intact else None


def _current_at(snapshots: list[Snapshot], moment: float) -> Snapshot | None:
    found = next((each for each in snapshots if each["until"] > moment), None)
    return found if found and found["saved_at"] <= moment + _LATE_SECONDS else None


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _stamps(stats: Stats) -> dict[str, list[int]]:
    return {n: _stamp(each) for n, each in stats.items() if kind_of(each) == FILE and not is_log(n)}
