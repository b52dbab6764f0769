"""This module decides when a running script's outputs are whole, and so may be copied.

All changes are copied together, so that a checkpoint, a pointer to it and the deletion of an older
one arrive as one. Only logs, and small files that never stop changing, do not hold the others up.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from ...protocol.file_tree import FOLDER, Stats, kind_of, parents_of
from ...protocol.files import is_within
from ...protocol.output_names import is_log, numbers_in, pattern_of

_QUIET_SECONDS = 1.0
_NO_STEP_SECONDS = 2.0
"""How long files must be quiet if the script has taken no step since it wrote them."""
_UNKNOWN_FOLDER_SECONDS = 10.0
"""The same for a first checkpoint, which cannot be compared with an earlier one."""
_ALWAYS_CHANGING_SECONDS, _SMALL_FILE_BYTES = 5.0, 16 << 20
_PATIENCE_SECONDS = 120.0
"""The longest that a copy waits for a file that is missing, cut short, or large and open."""
_LOG_SECONDS, _POINTER_BYTES = 30.0, 4096

_Stamp = tuple[int, int, int]


class Change(NamedTuple):
    """What may be copied now."""

    names: list[str]
    """The files and links that are new or changed, and whole."""
    may_delete: bool
    """Whether deletions go with them. An old checkpoint goes only when a new one arrives."""
    in_place: list[str]
    """Those of `names` that the script will probably write again: all but those of a series."""


class SettledOutputs:
    """Follows successive listings of a script's outputs. `stats` are those that it starts with."""

    def __init__(self, stats: Stats, now: float) -> None:
        self.unsettled: list[str] = []
        """The changed files of the last `poll`, but not logs or those that always change."""
        self._kept_open: set[str] = set()
        """Files that the script keeps open while it trains, as it would a log or a database."""
        self._checked_open_at = now
        self._torn_since = math.inf
        """When the changes that are not yet copied first looked cut short."""
        self._seen = _stamps(stats)
        self._copied = dict(self._seen)
        self._copied_at = now
        self._changed_at: dict[str, float] = {}
        self._pending_since: dict[str, float] = {}
        self._busy: dict[str, tuple[float, float]] = {}
        """For each pattern of names, the first and last change since it was last quiet."""
        self._usual: dict[str, Counter[str]] = {}
        """For each pattern of folders, the patterns of the files that every save has written."""
        numbered = [name for name in self._seen if any(map(numbers_in, parents_of(name)))]
        self._learn(numbered, known_folders=())

    def poll(
        self,
        stats: Stats,
        now: float,
        last_step_at: float | None,
        open_files: Callable[[], Collection[str]],
        is_torn: Callable[[list[str]], bool],
    ) -> Change | None:
        """Take a new listing, and return what has settled. `last_step_at` is None without steps.

        `open_files` is slow on a busy host, so it is called only when its answer matters.
        `is_torn` returns whether any of the given files looks cut short.
        """
        self._note_changes(_stamps(stats), now)
        if self._kept_open and now - self._checked_open_at > _LOG_SECONDS:
            self._kept_open, self._checked_open_at = self._kept_open & set(open_files()), now
        last_step = -math.inf if last_step_at is None else last_step_at
        always_changing = self._always_changing(now, last_step)
        names = [name for name in self._pending_since if not is_within(name, always_changing)]
        self.unsettled = saved = [name for name in names if not is_log(name)]
        if not saved:
            is_due = names and now - self._copied_at > _LOG_SECONDS
            return Change(names, False, self._copied_in_place(names)) if is_due else None
        last_change = max(self._changed_at[name] for name in saved)
        if now - last_change < _QUIET_SECONDS:
            return None
        look_whole = self._look_whole(saved, now, last_step_at)
        overdue = {name for name in saved if self._is_overdue(name, now, last_step_at)}
        if (look_whole or overdue) and (still_open := set(saved).intersection(open_files())):
            self._kept_open |= still_open & overdue
            self._checked_open_at = now
            return None
        if not look_whole:
            return None
        if is_torn(saved):  # a script that dies in a save closes its files, but takes no more steps
            self._torn_since = min(self._torn_since, now)
            has_gone_on = last_step > max(self._torn_since, last_change)
            if not has_gone_on and now - self._torn_since < _PATIENCE_SECONDS:
                return None
        return Change(names, True, self._copied_in_place(names))

    def note_copied(self, change: Change, now: float) -> None:
        """Take note that the change from the last `poll` has been copied."""
        self._learn([name for name in change.names if not is_log(name)], self._known_folders())
        self._copied |= {name: self._seen[name] for name in change.names}
        self._copied = {name: self._copied[name] for name in self._copied.keys() & self._seen}
        self._copied_at, self._torn_since, self.unsettled = now, math.inf, []
        for name in change.names:
            del self._pending_since[name]

    def longest_pending(self, now: float) -> tuple[str, float]:
        """Return the file that has waited longest to be copied, and for how many seconds."""
        waiting = {name: self._pending_since[name] for name in self.unsettled}
        name = min(waiting, key=waiting.__getitem__, default="")
        return name, now - max(waiting.get(name, now), self._copied_at)

    def _note_changes(self, stamps: dict[str, _Stamp], now: float) -> None:
        self._busy = {p: span for p, span in self._busy.items() if now - span[1] <= _QUIET_SECONDS}
        for name in (name for name, stamp in stamps.items() if self._seen.get(name) != stamp):
            self._changed_at[name] = now
            self._busy[pattern_of(name)] = self._busy.get(pattern_of(name), (now, now))[0], now
        pending = [name for name, stamp in stamps.items() if self._copied.get(name) != stamp]
        self._pending_since = {name: self._pending_since.get(name, now) for name in pending}
        self._changed_at = {name: self._changed_at.get(name, now) for name in pending}
        self._seen = stamps

    def _is_overdue(self, name: str, now: float, last_step_at: float | None) -> bool:
        """Return whether a save would have closed this file by now."""
        is_small, since = self._seen[name][1] < _SMALL_FILE_BYTES, self._pending_since[name]
        until = since + (_ALWAYS_CHANGING_SECONDS if is_small else _PATIENCE_SECONDS)
        return is_small and now > until if last_step_at is None else last_step_at > until

    def _copied_in_place(self, names: list[str]) -> list[str]:
        known_folders, series = self._known_folders(), set(map(pattern_of, self._copied))
        return [
            name
            for name in names
            if name in self._copied
            or is_log(name)
            or not (pattern_of(name) in series or _new_numbered_folder(name, known_folders))
        ]

    def _always_changing(self, now: float, last_step_at: float) -> set[str]:
        """Return the changing files that hold nothing up, each with any new folder around it."""
        always_changing, known_folders = set(self._kept_open), self._known_folders()
        for name in (n for n, at in self._changed_at.items() if now - at < _QUIET_SECONDS):
            size, busy_since = self._seen[name][1], self._busy.get(pattern_of(name), (now,))[0]
            if is_log(name):
                always_changing |= (
                    {name} if size > _POINTER_BYTES else set()
                )  # latest.txt is no log
            elif size < _SMALL_FILE_BYTES and last_step_at > busy_since + _ALWAYS_CHANGING_SECONDS:
                always_changing.add(_new_numbered_folder(name, known_folders) or name)
        return always_changing

    def _look_whole(self, names: list[str], now: float, last_step_at: float | None) -> bool:
        """Return whether the save that wrote these files is over.

        A step after the last write shows that a save is over, unless it is an async one.
        """
        last_change = max(self._changed_at[name] for name in names)
        quiet, has_stepped = now - last_change, (last_step_at or -math.inf) > last_change
        known_folders = self._known_folders()
        written = _by_folder(names, known_folders)
        lacking = [f for f in written if self._usual.get(pattern_of(f), Counter()) - written[f]]
        # A folder that is written again in place may well keep some of its files.
        if any(not has_stepped or folder not in known_folders for folder in lacking):
            waited = now - min(self._pending_since[name] for name in names)
            if waited < _PATIENCE_SECONDS or not (has_stepped or last_step_at is None):
                return False
        if has_stepped:
            return quiet >= _QUIET_SECONDS
        is_known = last_step_at is None or all(pattern_of(f) in self._usual for f in written)
        return quiet >= (_NO_STEP_SECONDS if is_known else _UNKNOWN_FOLDER_SECONDS)

    def _known_folders(self) -> set[str]:
        return {"", *(folder for name in self._copied for folder in parents_of(name))}

    def _learn(self, names: list[str], known_folders: Collection[str]) -> None:
        for folder, files in _by_folder([n for n in names if not is_log(n)], known_folders).items():
            self._usual[pattern_of(folder)] = files & self._usual.get(pattern_of(folder), files)


def _stamps(stats: Stats) -> dict[str, _Stamp]:
    return {
        name: (status.st_ino, status.st_size, status.st_mtime_ns)
        for name, status in stats.items()
        if kind_of(status) != FOLDER
    }


def _new_numbered_folder(name: str, known_folders: Collection[str]) -> str | None:
    """Return the innermost new folder above a file that has a number in its name.

    An outer one may be the whole run's, like run-2025/.
    """
    new = (folder for folder in reversed(parents_of(name)) if folder not in known_folders)
    return next(filter(numbers_in, new), None)


def _by_folder(names: list[str], known_folders: Collection[str]) -> dict[str, Counter[str]]:
    """Group files by the checkpoint folder that they are in, and count their names' patterns."""
    folders: dict[str, Counter[str]] = {}
    for name in names:
        folder = _new_numbered_folder(name, known_folders) or name.rpartition("/")[0]
        folders.setdefault(folder, Counter())[pattern_of(name.removeprefix(folder))] += 1
    return folders
