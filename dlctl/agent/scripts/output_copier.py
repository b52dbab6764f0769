"""This module has the threads that copy a running script's outputs: here, and to the next host."""

from __future__ import annotations

import contextlib
import functools
import glob
import logging
import math
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol import file_tree
from ...protocol.file_tree import FILE, FOLDER, FileEntries, FileEntry, Stats, kind_of, parents_of
from ..storage.script_workdir import ScriptWorkdir
from ..tasks.monitor import TaskMonitor
from .copy_transfer import TRANSFER_ERRORS, held_copies, send_copy
from .settled_outputs import SettledOutputs
from .snapshots import Snapshot, Snapshots
from .torn_files import find_torn

if TYPE_CHECKING:
    from ...protocol.script_rpc import OutputCopy

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
_CONFIRM_SECONDS = 3
"""How often the next host is told that its copy is still current."""
# Copying shares the cores and the link with training, so it is active for 1.5% of the time.
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 65, 1800
_BURST_SECONDS = 0.2
"""This much copying may be saved up, so that small checkpoints never wait."""
_CHEAP_SNAPSHOT_BYTES = 16 << 20
_WARNING_SECONDS = 600


class OutputCopier:
    """Takes a snapshot of a script's outputs whenever they settle, and sends the latest one on.

    Create it just before the script starts. `tasks` returns the script's running tasks.
    """

    def __init__(
        self,
        folder: Path,
        workdir: ScriptWorkdir,
        paths: list[str],
        peer: tuple[str, int],
        key: str,
        tasks: Callable[[], list[TaskMonitor]],
    ) -> None:
        self._folder, self._workdir, self._paths, self._tasks = folder, workdir, paths, tasks
        self._peer, self._key = peer, key
        self._attempt, self._given = workdir.current_attempt()
        self._at_start = workdir.scan_outputs(paths)
        self._settled = SettledOutputs(self._at_start, time.monotonic())
        self._snapshots = Snapshots(folder, workdir.root, self._attempt)
        self._described: dict[tuple[str, int, int], FileEntry] = {}
        self._sending: Snapshot | None = None
        self._sent: tuple[Snapshot, OutputCopy] | None = None
        self._next_copy_at = self._snapshot_seconds = 0.0
        self._listed_at = time.time()
        """When the outputs were last listed. Any change since then is unknown."""
        self._failing_since = math.inf
        self._problem = ""
        self._has_warned = False
        self._choosing = threading.Lock()
        self._closed = threading.Event()
        for loop in (self._take_snapshots, self._send_snapshots):
            threading.Thread(target=loop, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _take_snapshots(self) -> None:
        pause, was_running = _POLL_SECONDS, False
        while not self._closed.wait(pause):
            # Look once more after the script has ended, or its last save would go unnoticed.
            if not ((tasks := self._tasks()) or was_running):
                continue
            was_running = bool(tasks)
            began, listed_at = time.thread_time(), time.time()
            try:
                stats, now = self._workdir.scan_outputs(self._paths), time.monotonic()
                last_step_at = _last_step_at(tasks)
                is_torn = functools.partial(self._is_torn, stats)
                change = self._settled.poll(stats, now, last_step_at, self._open_files, is_torn)
                self._snapshots.note_unsettled(bool(self._settled.unsettled))
                if not tasks:
                    continue
                self._listed_at = listed_at
                pause = max(_POLL_SECONDS, 2 * _PAUSE_FACTOR * (time.thread_time() - began))
                self._warn_if_late(tasks[0], now)
                size = sum(stats[name].st_size for name in change.in_place) if change else 0
                if change and (size <= _CHEAP_SNAPSHOT_BYTES or now >= self._next_copy_at):
                    self._snapshots.take(stats, change, self._untouched(stats))
                    self._settled.note_copied(change, time.monotonic())
                    self._prune()
                    self._snapshot_seconds += time.monotonic() - now
            except TRANSFER_ERRORS as error:
                self._note_failure(error)

    def _send_snapshots(self) -> None:
        confirm_at = 0.0
        while not self._closed.wait(_POLL_SECONDS / 2):
            began, listed_at = time.monotonic(), self._listed_at
            with self._choosing:
                self._sending = latest = self._snapshots.latest
            if latest is None:
                continue
            try:
                if not (self._sent and self._sent[0] is latest):
                    if began >= self._next_copy_at:
                        self._send(latest)
                elif latest["until"] == math.inf and began >= confirm_at and self._tasks():
                    self._sent[1]["times"]["current_at"] = listed_at
                    send_copy(self._peer, self._key, self._sent[1], {})
                    took = time.monotonic() - began
                    confirm_at = began + max(_CONFIRM_SECONDS, 4 * _PAUSE_FACTOR * took)
            except TRANSFER_ERRORS as error:
                self._note_failure(error)

    def _send(self, snapshot: Snapshot) -> None:
        began, root = time.monotonic(), self._folder / snapshot["folder"]
        try:
            stats = file_tree.scan(root)
            entries = self._describe_changes(root, stats)
            current_at = min(self._listed_at, snapshot["until"] - _POLL_SECONDS)
            copy: OutputCopy = {
                "attempt": self._attempt,
                "entries": entries,
                "removed": [n for n in self._given if n not in stats and not self._is_live(n)],
                "times": {"saved_at": snapshot["saved_at"], "current_at": current_at},
            }
            files = {e.content: root / name for name, e in entries.items() if e.kind == FILE}
            sent = send_copy(self._peer, self._key, copy, files)
        finally:
            self._back_off(began)
        logger.info("copied %d outputs to the next host, sending %d bytes", len(entries), sent)
        self._sent, self._failing_since = (snapshot, copy), math.inf

    def _describe_changes(self, root: Path, stats: Stats) -> FileEntries:
        """Describe what the script has written, and hash each version of a file only once."""
        untouched = set(self._untouched(stats))
        keys = {
            name: (name, status.st_size, status.st_mtime_ns)
            for name, status in stats.items()
            if kind_of(status) != FOLDER and name not in untouched
        }
        new = {name: stats[name] for name, key in keys.items() if key not in self._described}
        new |= {folder: stats[folder] for name in keys for folder in parents_of(name)}
        entries = file_tree.describe(root, new, file_tree.DigestCache(), str(self._workdir.root))
        entries |= {name: self._described[key] for name, key in keys.items() if name not in new}
        self._described = {key: entries[name] for name, key in keys.items()}
        return dict(sorted(entries.items()))

    def _untouched(self, stats: Stats) -> list[str]:
        """Return the files that are as they were when the script started."""
        before = {n: (each.st_size, each.st_mtime_ns) for n, each in self._at_start.items()}
        files = (name for name, status in stats.items() if kind_of(status) != FOLDER)
        return [n for n in files if before.get(n) == (stats[n].st_size, stats[n].st_mtime_ns)]

    def _is_torn(self, stats: Stats, names: list[str]) -> bool:
        latest = self._snapshots.latest
        whole = file_tree.scan(self._folder / latest["folder"]) if latest else self._at_start
        return find_torn(self._workdir.root, {n: stats[n] for n in names}, whole) is not None

    def _is_live(self, name: str) -> bool:
        return os.path.lexists(self._workdir.root / name)

    def _prune(self) -> None:
        """Keep the snapshots that match a copy: this host's own, or one that it holds."""
        copies = [*held_copies(self._folder), *([self._sent[1]] if self._sent else [])]
        times = [each["times"]["current_at"] for each in copies if each["attempt"] == self._attempt]
        with self._choosing:
            self._snapshots.prune(times, self._sending)

    def _back_off(self, began: float) -> None:
        """Put the next copy off, for the time that this one and the snapshots before it took."""
        now = time.monotonic()
        pause, self._snapshot_seconds = (
            (_PAUSE_FACTOR + 1) * (self._snapshot_seconds + now - began),
            0.0,
        )
        earliest = max(self._next_copy_at, began - _PAUSE_FACTOR * _BURST_SECONDS)
        self._next_copy_at = min(earliest + pause, now + _MAX_PAUSE_SECONDS)

    def _note_failure(self, error: BaseException) -> None:
        logger.debug("the outputs were not copied: %r", error)
        self._problem = getattr(error, "strerror", None) or str(error) or repr(error)
        self._failing_since = min(self._failing_since, time.monotonic())

    def _warn_if_late(self, task: TaskMonitor, now: float) -> None:
        name, waited = self._settled.longest_pending(now)
        why = f"{name} keeps changing, stays open, or lacks files that earlier checkpoints had"
        if now - self._failing_since > _WARNING_SECONDS:
            why = self._problem
        elif min(waited, now - self._next_copy_at) <= _WARNING_SECONDS:
            return
        if not self._has_warned:
            self._has_warned = True
            task.warn(f"the outputs of {task.name} have not been copied to another host: {why}")

    def _open_files(self) -> set[str]:
        """Return the outputs that any process has open for writing. Only Linux can tell."""
        prefix, found = f"{self._workdir.root}/", set()
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                target = os.readlink(link)
                if target.startswith(prefix) and Path(link).lstat().st_mode & stat.S_IWUSR:
                    found.add(target.removeprefix(prefix))
        return found


def _last_step_at(tasks: list[TaskMonitor]) -> float | None:
    """Return the time since which every task that takes steps has taken one."""
    times = []
    for beat in (task.heartbeat() for task in tasks):
        if "script" in beat and (since := beat["script"]["since_step"]) is not None:
            times.append(time.monotonic() - beat["mute"] - since)
    return min(times, default=None)
