"""Describes the files, folders and links below a root folder, and recreates them exactly.

This is how a script's outputs travel. Names are relative to the root, and no link is followed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .files import digest_of, link_or_copy, safe_join

FILE, FOLDER, LINK = "file", "folder", "link"
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}

Stats = dict[str, os.stat_result]
"""The result of `lstat` for each name."""


class FileEntry(NamedTuple):
    """One file, folder or symbolic link. As JSON it is a list, whose order is frozen."""

    kind: str
    mode: int
    mtime_ns: int
    content: str = ""
    """A file's digest, or a link's target."""
    size: int = 0
    hard_link: str = ""
    """An ID that all names of a hard-linked file share."""
    is_absolute: bool = False
    """True for an absolute link into the root. `content` is relative, as the root may move."""


FileEntries = dict[str, FileEntry]


def parse(data: Mapping[str, Any]) -> FileEntries:
    """Parse entries from JSON. Raises ValueError for a name that could lead out of the root."""
    entries = {name: FileEntry(*fields) for name, fields in data.items()}
    for name in entries:
        safe_join(Path(), name)
        if is_below_non_folder(name, entries):
            raise ValueError(f"{name!r} lies below a link or a file")
    return entries


def parents_of(name: str) -> list[str]:
    """Return the folders above a name, the outermost first."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def is_below_non_folder(name: str, entries: FileEntries) -> bool:
    return any(entries[each].kind != FOLDER for each in parents_of(name) if each in entries)


def kind_of(status: os.stat_result) -> str | None:
    """Return FILE, FOLDER or LINK, or None for a socket, pipe or device, which is never copied."""
    return _KINDS.get(stat.S_IFMT(status.st_mode))


def scan(root: Path) -> Stats:
    """List everything below `root`, with each folder before its contents."""
    found = {}
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in folders + files):
            with contextlib.suppress(FileNotFoundError):
                found[path.relative_to(root).as_posix()] = path.lstat()
    return {name: found[name] for name in sorted(found) if kind_of(found[name])}


def link_destination(root: Path, name: str, home: str) -> str | None:
    """Return the name that a link points at, or None if that is outside the root.

    `home` is the path that the root had when the link was made.
    """
    target = os.path.join(home, os.path.dirname(name), os.readlink(root / name))
    destination = os.path.relpath(target, home)
    return None if destination.split("/")[0] == ".." else destination


class DigestCache:
    """Remembers files' digests, so that an unchanged checkpoint is read only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, path: Path) -> str:
        if (key := self._key(path)) not in self._known:
            self._known[key] = digest_of(path)
        return self._known[key]

    def remember(self, root: Path, entries: FileEntries) -> None:
        """Replace the cache with the digests of these entries, which have just been created."""
        files = {name: entry for name, entry in entries.items() if entry.kind == FILE}
        self._known = {self._key(root / name): entry.content for name, entry in files.items()}

    def _key(self, path: Path) -> tuple[int, ...]:
        status = path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def describe(root: Path, stats: Stats, digests: DigestCache, home: str) -> FileEntries:
    """Return an entry for each name in `stats`. `link_destination` explains `home`."""
    names_by_inode: dict[tuple[int, int], list[str]] = {}
    for name, status in stats.items():
        names_by_inode.setdefault((status.st_dev, status.st_ino), []).append(name)
    entries = {}
    for name, status in stats.items():
        path, kind = root / name, kind_of(status)
        entry = FileEntry(kind or "", stat.S_IMODE(status.st_mode), status.st_mtime_ns)
        if kind == FILE:
            names = names_by_inode[status.st_dev, status.st_ino]
            hard_link = min(names) if len(names) > 1 else ""
            entry = entry._replace(
                content=digests.of(path), size=status.st_size, hard_link=hard_link
            )
        elif kind == FOLDER:
            os.scandir(path).close()  # raises for an unreadable folder, which would look empty
        elif os.path.isabs(target := os.readlink(path)) and link_destination(root, name, home):
            relative = os.path.relpath(target, os.path.dirname(os.path.join(home, name)))
            entry = entry._replace(content=relative, is_absolute=True)
        else:
            entry = entry._replace(content=target)
        entries[name] = entry
    return entries


def create(root: Path, entries: FileEntries, sources: Mapping[str, Path]) -> None:
    """Create the entries, whose places must be free. `sources` has a file for each digest.

    Links are made last, so that nothing is written through one. Call `set_metadata` afterwards.
    """
    for name, entry in entries.items():
        path = safe_join(root, name)
        (path if entry.kind == FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
    hard_links: dict[FileEntry, Path] = {}
    used = set()
    for name, entry in _of_kind(entries, FILE):
        if entry in hard_links:
            link_or_copy(hard_links[entry], root / name)
        elif entry.content in used:  # files with equal content must not become hard links
            shutil.copyfile(sources[entry.content], root / name)
        else:
            link_or_copy(sources[entry.content], root / name)
        used.add(entry.content)
        if entry.hard_link:
            hard_links[entry] = root / name
    for name, entry in _of_kind(entries, LINK):
        path = root / name
        absolute = os.path.normpath(path.parent / entry.content)
        path.symlink_to(absolute if entry.is_absolute else entry.content)


def set_metadata(root: Path, entries: FileEntries) -> None:
    for name in sorted(entries, reverse=True):  # each folder after its contents
        path, entry = root / name, entries[name]
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if not path.is_symlink():
            with contextlib.suppress(PermissionError):  # some file systems have no permissions
                path.chmod(entry.mode)


def _of_kind(entries: FileEntries, kind: str) -> Iterable[tuple[str, FileEntry]]:
    return ((name, entry) for name, entry in entries.items() if entry.kind == kind)
