"""A script's working directory on a host: what the script wrote there, and what it starts from."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import threading
from collections.abc import Collection
from pathlib import Path

from ...protocol import file_tree
from ...protocol.file_tree import (
    FILE,
    FOLDER,
    LINK,
    FileEntries,
    FileEntry,
    Stats,
    kind_of,
    parents_of,
)
from ...protocol.files import is_within, link_or_copy, remove_tree, safe_join, write_atomically
from ...protocol.frames import JsonObject
from ...protocol.paths import CODE, INCOMING, SAVED_WORKDIR, WORKDIR_STATE
from . import stable_path
from .blob_store import BlobStore

_LONGEST_LINK_CHAIN = 8


class ScriptWorkdir:
    """The working directory, and the notes by which the script's changes to it are found.

    The notes hold `first`, a stamp of each shipped file; `given`, the outputs that the script
    started from; `attempt`, which is None unless the outputs are a whole set; and `home`, the
    directory's path while the script ran.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests = file_tree.DigestCache()
        self._first: JsonObject | None = None
        self._lock = threading.Lock()  # a call may be repeated while the first is still at work

    def open(self, name: str, is_copy: bool) -> bool:
        """Takes the run's path, and the files that an earlier agent's script left.

        Returns false if another run has that path. A copy of a run must share no file with it.
        """
        with self._lock:
            if not (self._folder / WORKDIR_STATE).exists():
                if not (self._folder / CODE).is_symlink():
                    stable_path.move_in(self._folder, name)
                if self._first is None:
                    self._first = _stamps_of_files(file_tree.scan(self._root))
                given = _take_back(self._folder / SAVED_WORKDIR, self._root, is_copy)
                self._note(first=self._first, given=given, attempt=None, home=str(self._root))
                remove_tree(self._folder / SAVED_WORKDIR)
            return (self._folder / CODE).is_symlink()

    def lacking(self, wanted: FileEntries, removed: Collection[str]) -> list[str]:
        """Returns the digests of the files that have to be sent."""
        with self._lock:
            here = self._files_by_digest(file_tree.scan(self._root), {*wanted, *removed})
        return sorted({e.content for e in wanted.values() if e.kind == FILE} - here.keys())

    def receive(self, pack: Path, contents: list[tuple[str, int]]) -> None:
        BlobStore(self._folder / INCOMING).unpack(pack, contents)

    def replace_outputs(
        self, paths: list[str], wanted: FileEntries, removed: Collection[str], keep_own: bool
    ) -> None:
        """Makes the outputs exactly `wanted`, or with `keep_own`, only adds what is absent."""
        with self._lock:
            root, incoming, stats = self._root, self._folder / INCOMING, file_tree.scan(self._root)
            incoming.mkdir(exist_ok=True)
            for digest, path in self._files_by_digest(stats, {*wanted, *removed}).items():
                if not (incoming / digest).exists():
                    link_or_copy(path, incoming / digest)
            notes = self._note(attempt=None)
            if keep_own:
                taken = {name for name, status in stats.items() if kind_of(status) != FOLDER}
                wanted = {
                    name: entry
                    for name, entry in wanted.items()
                    if name not in stats and taken.isdisjoint(parents_of(name))
                }
                unwanted = set()
            else:
                own = {name for name in _new_in(stats, notes["first"]) if is_within(name, paths)}
                own |= {name for name in stats if _is_bytecode(name) and is_within(name, paths)}
                unwanted = own.union(removed).intersection(stats).difference(wanted)
            _make_way(root, stats, wanted, unwanted)
            file_tree.create(root, wanted, {path.name: path for path in incoming.iterdir()})
            remove_tree(incoming)
            file_tree.set_metadata(root, wanted)
            self._digests.remember(root, wanted)
            self._note(given=wanted)

    def begin(self, paths: list[str], attempt: JsonObject) -> None:
        """Notes how the outputs stand as the script is about to start."""
        with self._lock:
            notes = self._note()
            if paths:  # without them, a restart fetches nothing, so the changes add up
                stats = file_tree.scan(self._root)
                notes["given"] = self._describe(self._root, stats, paths, notes)
            self._note(given=notes["given"], attempt=attempt)

    def written(self, paths: list[str], most_bytes: int, generation: int) -> JsonObject | None:
        """Lists the outputs, and how the script changed them. None if no script ran here.

        With no `paths`, the outputs are all new files, unless they exceed `most_bytes`. `others`
        are the new files that are not listed. Outputs from before `generation` are not listed,
        nor are those that were being replaced.
        """
        with self._lock:
            places = (self._folder, self._folder / SAVED_WORKDIR)
            if not (place := next((p for p in places if (p / WORKDIR_STATE).exists()), None)):
                return None
            root, stats = place / CODE, file_tree.scan(place / CODE)
            notes = _read_notes(place)
            new = [n for n in _new_in(stats, notes["first"]) if kind_of(stats[n]) != FOLDER]
            too_large = not paths and sum(stats[name].st_size for name in new) > most_bytes
            attempt, given = notes["attempt"], notes["given"]
            is_listed = attempt and attempt.get("generation", generation) >= generation
            is_listed = is_listed and not too_large
            listed = self._describe(root, stats, paths, notes) if is_listed else {}
        changed = [n for n, entry in listed.items() if list(entry) != given.get(n)]
        if "latest" in notes:
            changed = [name for name in changed if notes["latest"].get(name) != _stamp(stats[name])]
            given = [name for name in notes["latest"] if is_within(name, paths)]
        return {
            "folder": root.relative_to(self._folder).as_posix(),
            "attempt": attempt["id"] if is_listed else None,
            "entries": listed,
            "changed": changed,
            "removed": [name for name in given if name not in stats] if is_listed else [],
            "too_large": too_large,
            "others": [n for n in new if n not in listed and not is_within(n, paths)][:100],
        }

    @property
    def _root(self) -> Path:
        return (self._folder / CODE).resolve()

    def _note(self, **changes: object) -> JsonObject:
        is_new = not (self._folder / WORKDIR_STATE).exists()
        notes = ({} if is_new else _read_notes(self._folder)) | changes
        if changes:
            write_atomically(self._folder / WORKDIR_STATE, json.dumps(notes).encode())
        return notes

    def _files_by_digest(self, stats: Stats, names: Collection[str]) -> dict[str, Path]:
        root = self._root
        files = (root / name for name in names if name in stats and kind_of(stats[name]) == FILE)
        return {self._digests.of(path): path for path in files if os.access(path, os.R_OK)}

    def _describe(
        self, root: Path, stats: Stats, paths: list[str], notes: JsonObject
    ) -> FileEntries:
        chosen = new = set(_new_in(stats, notes["first"]))
        if paths:
            linked = _reached_from(paths, root, stats, notes["home"]) & new
            chosen = {name for name in stats if is_within(name, paths)} | linked
        chosen = chosen.union(notes["given"])
        own = {name: status for name, status in stats.items() if name in chosen}
        return file_tree.describe(root, own, self._digests, notes["home"])


def preserve_workdir(folder: Path) -> None:
    """Moves the working directory to where clearing the agent's folder spares it."""
    stable_path.move_back(folder)
    if (folder / WORKDIR_STATE).exists():
        if (folder / CODE).exists():
            remove_tree(folder / SAVED_WORKDIR)
            (folder / SAVED_WORKDIR).mkdir()
            (folder / CODE).rename(folder / SAVED_WORKDIR / CODE)
        if (folder / SAVED_WORKDIR / CODE).exists():
            (folder / WORKDIR_STATE).rename(folder / SAVED_WORKDIR / WORKDIR_STATE)


def inherit_workdir(own: Path, earlier: list[Path]) -> None:
    """Copies the working directory of the last of these agents that has left one."""
    lefts = [
        folder / SAVED_WORKDIR
        for folder in earlier
        if (folder / SAVED_WORKDIR / WORKDIR_STATE).exists()
    ]
    if lefts and not (own / SAVED_WORKDIR).exists():
        partial = own / f"{SAVED_WORKDIR}.partial"
        remove_tree(partial)
        shutil.copytree(lefts[-1], partial, symlinks=True, copy_function=link_or_copy)
        partial.rename(own / SAVED_WORKDIR)


def _read_notes(place: Path) -> JsonObject:
    """Those of dlctl 0.1.0 have only `first`, and `latest`, the stamps at the last start."""
    defaults = {"given": {}, "attempt": {"id": "0.1.0"}, "home": str(place / CODE)}
    return defaults | json.loads((place / WORKDIR_STATE).read_text())


def _take_back(left: Path, root: Path, is_copy: bool) -> JsonObject:
    """Adds what an earlier script wrote, where nothing was shipped. Returns what it was given."""
    if not (left / WORKDIR_STATE).exists():
        return {}
    notes, stats, folders = _read_notes(left), file_tree.scan(left / CODE), []
    for name in _new_in(stats, notes["first"]):
        source, path, kind = left / CODE / name, root / name, kind_of(stats[name])
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError, NotADirectoryError):  # below a shipped file
                path.parent.mkdir(parents=True, exist_ok=True)
                if kind == FOLDER:
                    path.mkdir()
                    folders.append(name)
                elif kind == LINK or is_copy:
                    shutil.copy2(source, path, follow_symlinks=False)
                else:
                    link_or_copy(source, path)
    for name in reversed(folders):
        shutil.copystat(left / CODE / name, root / name)
    return notes["given"]


def _make_way(root: Path, stats: Stats, wanted: FileEntries, unwanted: Collection[str]) -> None:
    """Removes the unwanted, and all that stands where something is wanted, except folders."""
    above_wanted = {parent for name in wanted for parent in parents_of(name)}
    above_unwanted = {parent for name in unwanted for parent in parents_of(name)}
    for name in sorted(above_wanted.union(above_unwanted, wanted, unwanted).intersection(stats)):
        if kind_of(stats[name]) == FOLDER:
            (root / name).chmod(stats[name].st_mode | stat.S_IRWXU)
    for name in sorted(unwanted, reverse=True):
        if kind_of(stats[name]) != FOLDER:
            (root / name).unlink()
        elif not os.listdir(root / name):
            (root / name).rmdir()
    folder = FileEntry(FOLDER, 0, 0)
    for name in sorted(above_wanted.union(wanted)):
        path = safe_join(root, name)
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        elif wanted.get(name, folder).kind != FOLDER:
            remove_tree(path)


def _reached_from(paths: list[str], root: Path, stats: Stats, home: str) -> set[str]:
    """The names at, above and below these paths, and the same for where their links lead."""
    tops = set(paths)
    for _ in range(_LONGEST_LINK_CHAIN):
        above = {parent for top in tops for parent in parents_of(top)}
        names = {n for n in stats if n in above or not tops.isdisjoint([n, *parents_of(n)])}
        further = set()
        for link in (name for name in names if kind_of(stats[name]) == LINK):
            if destination := file_tree.link_destination(root, link, home):
                through = [top for top in tops if top.startswith(f"{link}/")] or [link]
                further |= {destination + top.removeprefix(link) for top in through}
        if further <= tops:
            break
        tops |= further
    return names


def _new_in(stats: Stats, first: JsonObject) -> list[str]:
    """The names that were not shipped, and the shipped files that have changed."""
    shipped_folders = {parent for name in first for parent in parents_of(name)}

    def is_shipped(name: str) -> bool:
        if kind_of(stats[name]) == FOLDER:
            return name in shipped_folders
        return first.get(name) == _stamp(stats[name])

    return [name for name in stats if not is_shipped(name) and not _is_bytecode(name)]


def _is_bytecode(name: str) -> bool:
    return "__pycache__" in name.split("/")


def _stamps_of_files(stats: Stats) -> JsonObject:
    return {name: _stamp(status) for name, status in stats.items() if kind_of(status) != FOLDER}


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_mtime_ns]  # as dlctl 0.1.0 wrote it
