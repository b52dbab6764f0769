"""A script's working directory on a host: restores the script's outputs, and lists its changes."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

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
from ...protocol.paths import CODE, INCOMING, SAVED_WORKDIR, WORKDIR_STATE
from . import stable_workdir
from .blob_store import BlobStore

if TYPE_CHECKING:
    from ...protocol.rpc import PackContents
    from ...protocol.script_rpc import OutputListing, ScriptAttempt

_MAX_LINK_CHAIN = 8
_MAX_OTHER_FILES = 100

_Stamps = dict[str, list[int]]
"""The size and modification time of each file, by which a change is noticed."""


class _State(TypedDict, total=False):
    """The contents of the WORKDIR_STATE file. The keys are frozen."""

    first: _Stamps
    """The shipped files."""
    given: Mapping[str, Sequence[object]]
    """The fields of a `FileEntry` for each output that the script started with."""
    attempt: ScriptAttempt | None
    """The script's last start. It is None while the outputs are not a complete set."""
    home: str
    """The directory's path while the script ran."""
    latest: _Stamps
    """The files at the script's last start. dlctl 0.1.0 wrote only this and `first`."""


class ScriptWorkdir:
    """A script's working directory, and the state file by which the script's changes are found.

    The calls in protocol/script_rpc.py explain the methods.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests = file_tree.DigestCache()
        self._shipped: _Stamps | None = None
        self._lock = threading.Lock()  # a call may be retried while its first try is still running

    def open(self, name: str, is_copy: bool) -> bool:
        """Carry out `OpenWorkdir`."""
        with self._lock:
            if not (self._folder / WORKDIR_STATE).exists():
                if not (self._folder / CODE).is_symlink():
                    stable_workdir.claim(self._folder, name)
                if self._shipped is None:
                    self._shipped = _stamps_of_files(file_tree.scan(self.root))
                given = _restore_saved(self._folder / SAVED_WORKDIR, self.root, is_copy)
                home = str(self.root)
                self._update(
                    {"first": self._shipped, "given": given, "attempt": None, "home": home}
                )
                remove_tree(self._folder / SAVED_WORKDIR)
            return (self._folder / CODE).is_symlink()

    def missing_digests(self, wanted: FileEntries, removed: Collection[str]) -> list[str]:
        """Carry out `FindMissingOutputs`."""
        with self._lock:
            present = self._files_by_digest(file_tree.scan(self.root), {*wanted, *removed})
        return sorted({e.content for e in wanted.values() if e.kind == FILE} - present.keys())

    def receive(self, pack: Path, contents: PackContents) -> None:
        """Carry out `ReceiveOutputs`."""
        BlobStore(self._folder / INCOMING).unpack(pack, contents)

    def replace_outputs(
        self,
        paths: list[str],
        wanted: FileEntries,
        removed: Collection[str],
        keep_local: bool,
        attempt: ScriptAttempt | None = None,
    ) -> None:
        """Carry out `ReplaceOutputs`."""
        with self._lock:
            root, incoming, stats = self.root, self._folder / INCOMING, file_tree.scan(self.root)
            incoming.mkdir(exist_ok=True)
            for digest, path in self._files_by_digest(stats, {*wanted, *removed}).items():
                if not (incoming / digest).exists():
                    link_or_copy(path, incoming / digest)
            state = self._update({"attempt": None})
            if keep_local:
                files = {name for name, status in stats.items() if kind_of(status) != FOLDER}
                wanted = {
                    name: entry
                    for name, entry in wanted.items()
                    if name not in stats and files.isdisjoint(parents_of(name))
                }
                unwanted = set()
            else:
                written = [*_new_or_changed(stats, state["first"]), *filter(_is_bytecode, stats)]
                outputs = {name for name in written if is_within(name, paths)}
                unwanted = outputs.union(removed).intersection(stats).difference(wanted)
            _make_room(root, stats, wanted, unwanted)
            file_tree.create(root, wanted, {path.name: path for path in incoming.iterdir()})
            remove_tree(incoming)
            file_tree.set_metadata(root, wanted)
            self._digests.remember(root, wanted)
            self._update({"given": wanted, "attempt": attempt})

    def begin_attempt(self, paths: list[str], attempt: ScriptAttempt) -> None:
        """Carry out `BeginAttempt`."""
        with self._lock:
            state = _read_state(self._folder)
            given = state["given"]
            if paths:  # without --outputs a restart fetches nothing, so the changes accumulate
                given = self._describe(self.root, file_tree.scan(self.root), paths, state)
            self._update({"given": given, "attempt": attempt})

    def list_outputs(
        self, paths: list[str], most_bytes: int, generation: int, snapshot: Path | None = None
    ) -> OutputListing | None:
        """Carry out `ListOutputs`, on the working directory or on a snapshot of its outputs."""
        with self._lock:
            if not (folder := self._last_folder()):
                return None
            root = snapshot or folder / CODE
            stats, state = file_tree.scan(root), _read_state(folder)
            new = [n for n in _new_or_changed(stats, state["first"]) if kind_of(stats[n]) != FOLDER]
            too_large = not paths and sum(stats[name].st_size for name in new) > most_bytes
            attempt = state["attempt"]
            if too_large or (attempt and attempt.get("generation", generation) < generation):
                attempt = None
            listed = self._describe(root, stats, paths, state) if attempt else {}
        changed = [
            name for name, entry in listed.items() if list(entry) != state["given"].get(name)
        ]
        at_start = list(state["given"])
        if "latest" in state:
            changed = [name for name in changed if state["latest"].get(name) != _stamp(stats[name])]
            at_start = [name for name in state["latest"] if is_within(name, paths)]
        others = [name for name in new if name not in listed and not is_within(name, paths)]
        return {
            "folder": root.relative_to(self._folder).as_posix(),
            "attempt": attempt["id"] if attempt else None,
            "entries": listed,
            "changed": changed,
            "removed": [name for name in at_start if name not in stats] if attempt else [],
            "too_large": too_large,
            "others": others[:_MAX_OTHER_FILES],
        }

    def current_attempt(self) -> tuple[ScriptAttempt, list[str]]:
        """Return the start that `begin_attempt` recorded, and the outputs that it began with."""
        state = _read_state(self._folder)
        assert state["attempt"]
        return state["attempt"], list(state["given"])

    def scan_outputs(self, paths: list[str]) -> Stats:
        """List the outputs without reading them. The script may be running."""
        return _outputs_in(self.root, file_tree.scan(self.root), paths, _read_state(self._folder))

    def last_outputs(self, paths: list[str]) -> tuple[Path, Stats] | None:
        """Return the directory in which a script last ran, and a listing of its outputs."""
        if not (folder := self._last_folder()):
            return None
        root = folder / CODE
        return root, _outputs_in(root, file_tree.scan(root), paths, _read_state(folder))

    def _last_folder(self) -> Path | None:
        """Return the folder that holds the current working directory, or else the saved one."""
        folders = (self._folder, self._folder / SAVED_WORKDIR)
        return next((each for each in folders if (each / WORKDIR_STATE).exists()), None)

    @property
    def root(self) -> Path:
        return (self._folder / CODE).resolve()

    def _update(self, changes: _State) -> _State:
        """Write these changes to the state file, and return the whole state."""
        path = self._folder / WORKDIR_STATE
        state = _read_state(self._folder) | changes if path.exists() else changes
        write_atomically(path, json.dumps(state).encode())
        return state

    def _files_by_digest(self, stats: Stats, names: Collection[str]) -> dict[str, Path]:
        root = self.root
        files = (root / name for name in names if name in stats and kind_of(stats[name]) == FILE)
        return {self._digests.of(path): path for path in files if os.access(path, os.R_OK)}

    def _describe(self, root: Path, stats: Stats, paths: list[str], state: _State) -> FileEntries:
        outputs = _outputs_in(root, stats, paths, state)
        return file_tree.describe(root, outputs, self._digests, state["home"])


def _outputs_in(root: Path, stats: Stats, paths: list[str], state: _State) -> Stats:
    """Pick the outputs: what is within `paths` or linked from there, or else all that is new."""
    outputs = new = set(_new_or_changed(stats, state["first"]))
    if paths:
        linked = _reachable_from(paths, root, stats, state["home"]) & new
        outputs = {name for name in stats if is_within(name, paths)} | linked
    outputs = outputs.union(state["given"])
    return {name: status for name, status in stats.items() if name in outputs}


def preserve_workdir(folder: Path) -> None:
    """Move an agent's working directory into SAVED_WORKDIR, which outlives the agent."""
    stable_workdir.release(folder)
    saved = folder / SAVED_WORKDIR
    if (folder / WORKDIR_STATE).exists():
        if (folder / CODE).exists():
            remove_tree(saved)
            saved.mkdir()
            (folder / CODE).rename(saved / CODE)
        if (saved / CODE).exists():
            (folder / WORKDIR_STATE).rename(saved / WORKDIR_STATE)


def inherit_workdir(folder: Path, earlier: list[Path]) -> None:
    """Copy into `folder` the saved working directory of the last earlier agent that has one."""
    saved = [f / SAVED_WORKDIR for f in earlier if (f / SAVED_WORKDIR / WORKDIR_STATE).exists()]
    if saved and not (folder / SAVED_WORKDIR).exists():
        partial = folder / f"{SAVED_WORKDIR}.partial"
        remove_tree(partial)
        shutil.copytree(saved[-1], partial, symlinks=True, copy_function=link_or_copy)
        partial.rename(folder / SAVED_WORKDIR)


def _read_state(folder: Path) -> _State:
    # The defaults stand in for the keys that dlctl 0.1.0 did not write.
    defaults = {"given": {}, "attempt": {"id": "0.1.0"}, "home": str(folder / CODE)}
    return defaults | json.loads((folder / WORKDIR_STATE).read_text())


def _restore_saved(saved: Path, root: Path, is_copy: bool) -> Mapping[str, Sequence[object]]:
    """Add what an earlier script wrote, except over shipped files. Returns its state's `given`."""
    if not (saved / WORKDIR_STATE).exists():
        return {}
    state, stats, folders = _read_state(saved), file_tree.scan(saved / CODE), []
    for name in _new_or_changed(stats, state["first"]):
        source, path, kind = saved / CODE / name, root / name, kind_of(stats[name])
        if not os.path.lexists(path):
            # These errors mean that the name lies below a shipped file.
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                path.parent.mkdir(parents=True, exist_ok=True)
                if kind == FOLDER:
                    path.mkdir()
                    folders.append(name)
                elif kind == LINK or is_copy:
                    shutil.copy2(source, path, follow_symlinks=False)
                else:
                    link_or_copy(source, path)
    for name in reversed(folders):
        shutil.copystat(saved / CODE / name, root / name)
    return state["given"]


def _make_room(root: Path, stats: Stats, wanted: FileEntries, unwanted: Collection[str]) -> None:
    """Remove the unwanted names, and whatever is in the way of a wanted one.

    A folder stays if a folder is wanted there.
    """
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


def _reachable_from(paths: list[str], root: Path, stats: Stats, home: str) -> set[str]:
    """Return the names at, above and below these paths, following any links among them."""
    tops = set(paths)
    for _ in range(_MAX_LINK_CHAIN):
        above = {parent for top in tops for parent in parents_of(top)}
        names = {n for n in stats if n in above or not tops.isdisjoint([n, *parents_of(n)])}
        targets = set()
        for link in (name for name in names if kind_of(stats[name]) == LINK):
            if destination := file_tree.link_destination(root, link, home):
                through = [top for top in tops if top.startswith(f"{link}/")] or [link]
                targets |= {destination + top.removeprefix(link) for top in through}
        if targets <= tops:
            break
        tops |= targets
    return names


def _new_or_changed(stats: Stats, shipped: _Stamps) -> list[str]:
    """Return the names that were not shipped, and the shipped files that have changed."""
    shipped_folders = {parent for name in shipped for parent in parents_of(name)}

    def is_as_shipped(name: str) -> bool:
        if kind_of(stats[name]) == FOLDER:
            return name in shipped_folders
        return shipped.get(name) == _stamp(stats[name])

    return [name for name in stats if not is_as_shipped(name) and not _is_bytecode(name)]


def _is_bytecode(name: str) -> bool:
    return "__pycache__" in name.split("/")


def _stamps_of_files(stats: Stats) -> _Stamps:
    return {name: _stamp(status) for name, status in stats.items() if kind_of(status) != FOLDER}


def _stamp(status: os.stat_result) -> list[int]:
    # The time comes twice, so that a stamp equals one that dlctl 0.1.0 wrote.
    return [status.st_size, status.st_mtime_ns, status.st_mtime_ns]
