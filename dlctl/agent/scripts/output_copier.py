"""This module has the thread that copies a running script's outputs to the next host."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.file_tree import FILE, FileEntries, Stats, is_below_non_folder, parents_of
from ..storage.script_workdir import ScriptWorkdir
from ..tasks.monitor import TaskMonitor
from .copy_transfer import TRANSFER_ERRORS, send_copy
from .settled_outputs import Change, SettledOutputs

if TYPE_CHECKING:
    from ...protocol.rpc import OutputCopy

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
# Copying shares the host's cores and link with training, so it is active for 2% of the time.
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 49, 1800
_FREE_SECONDS = 0.5
"""A copy may take this much longer, as long as the average stays at that share."""
_WARNING_SECONDS = 600


class OutputCopier:
    """Copies the outputs of one start of a script whenever they have settled.

    Create it just before the script starts. `tasks` returns the script's running tasks.
    """

    def __init__(
        self,
        workdir: ScriptWorkdir,
        paths: list[str],
        peer: tuple[str, int],
        key: str,
        tasks: Callable[[], list[TaskMonitor]],
    ) -> None:
        self._workdir, self._paths, self._tasks = workdir, paths, tasks
        self._peer, self._key = peer, key
        self._attempt, self._given = workdir.current_attempt()
        self._settled = SettledOutputs(workdir.scan_outputs(paths), time.monotonic())
        self._entries: FileEntries = {}
        self._removed: list[str] = []
        self._next_copy = 0.0
        self._problem: str | None = None
        self._has_warned = False
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        pause = _POLL_SECONDS
        while not self._closed.wait(pause):
            if not (tasks := self._tasks()):
                continue
            began = time.thread_time()
            try:
                stats, now = self._workdir.scan_outputs(self._paths), time.monotonic()
                change = self._settled.poll(stats, now, _last_step_at(tasks), self._open_files)
                pause = max(_POLL_SECONDS, 2 * _PAUSE_FACTOR * (time.thread_time() - began))
                self._warn_if_late(tasks[0], now)
                if change and now >= self._next_copy:
                    self._copy_and_rest(change, stats)
            except TRANSFER_ERRORS as error:
                logger.debug("the outputs were not copied: %r", error)
                self._problem = getattr(error, "strerror", None) or str(error) or repr(error)

    def _copy_and_rest(self, change: Change, stats: Stats) -> None:
        began = time.monotonic()
        try:
            self._copy(change, stats)
        finally:
            now = time.monotonic()
            rested_until = max(self._next_copy, began - _PAUSE_FACTOR * _FREE_SECONDS)
            pause = (_PAUSE_FACTOR + 1) * (now - began)
            self._next_copy = min(rested_until + pause, now + _MAX_PAUSE_SECONDS)

    def _copy(self, change: Change, stats: Stats) -> None:
        folders = {folder for name in change.names for folder in parents_of(name)} & stats.keys()
        chosen = {name: stats[name] for name in [*folders, *change.names]}
        entries, removed = self._entries | self._workdir.describe(chosen), self._removed
        root = self._workdir.root
        if any((root / n).lstat().st_ctime_ns != stats[n].st_ctime_ns for n in change.names):
            raise ValueError("a file changed while it was being read")
        if change.may_delete:
            entries = {name: entry for name, entry in entries.items() if name in stats}
            removed = [name for name in self._given if name not in stats]
        entries = {n: entries[n] for n in sorted(entries) if not is_below_non_folder(n, entries)}
        copy: OutputCopy = {"attempt": self._attempt, "entries": entries, "removed": removed}
        files = {e.content: root / n for n, e in entries.items() if e.kind == FILE and n in chosen}
        sent = send_copy(self._peer, self._key, copy, files)
        logger.info("copied %d outputs to the next host, sending %d bytes", len(change.names), sent)
        self._entries, self._removed, self._problem = entries, removed, None
        self._settled.note_copied(change, time.monotonic())

    def _warn_if_late(self, task: TaskMonitor, now: float) -> None:
        name, waited = self._settled.longest_pending(now)
        if not self._problem:
            waited = min(waited, now - self._next_copy)
        if waited > _WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            why = self._problem or "the outputs keep changing, or a file among them stays open"
            task.warn(f"{name} of {task.name} has not been copied to another host: {why}")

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
