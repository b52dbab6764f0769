"""What a script has written into its working directory, which must outlast the agent."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .files import digest_of, inside, is_within, make_link
from .folders import CODE, LEFT, WORKED_IN
from .frames import Message


def begin(folder: Path, paths: list[str], links: dict[str, str]) -> None:
    """Notes the files that are there before the script starts, and were before it first did."""
    root, notes = folder / CODE, folder / WORKED_IN
    for name, target in links.items():
        make_link(root, name, target)
    first = json.loads(notes.read_text())["first"] if notes.exists() else _stamps(root)
    _take_back(folder / LEFT, root, paths)
    notes.write_text(json.dumps({"first": first, "latest": _stamps(root)}))


def salvage(folder: Path) -> None:
    """Moves the working directory to where clearing the agent's folder spares it."""
    if (folder / WORKED_IN).exists() and (folder / CODE).exists():
        shutil.rmtree(folder / LEFT, ignore_errors=True)
        (folder / LEFT).mkdir()
        for name in (CODE, WORKED_IN):
            (folder / name).rename(folder / LEFT / name)


def written(folder: Path, paths: list[str], most_bytes: int) -> Message | None:
    """What its last start did at these paths, or with none given, all that is new.

    `others` are the new files elsewhere, and all of them if they have more than `most_bytes`.
    None if no script ran.
    """
    place = next((each for each in (folder, folder / LEFT) if (each / WORKED_IN).exists()), None)
    if place is None:
        return None
    before, root = json.loads((place / WORKED_IN).read_text()), place / CODE
    new = _changed(root, [""], before["first"])
    is_small = sum(path.lstat().st_size for path in new.values()) <= most_bytes
    wanted = _changed(root, paths, before["latest"]) if paths else new if is_small else {}
    files = {name: path for name, path in wanted.items() if path.is_file()}
    watched = (name for name in before["latest"] if is_within(name, paths))
    return {
        "folder": root.relative_to(folder).as_posix(),
        "files": {name: (path.stat().st_size, digest_of(path)) for name, path in files.items()},
        "links": {
            name: os.path.relpath(path.resolve(), path.parent.resolve())
            for name, path in wanted.items()
            if name not in files and path.resolve().is_relative_to(root.resolve())
        },
        "removed": [name for name in watched if not os.path.lexists(root / name)],
        "others": [name for name in new if name not in wanted and not is_within(name, paths)][:100],
    }


def _take_back(left: Path, root: Path, outputs: list[str]) -> None:
    """What an earlier agent's script wrote, where nothing has been shipped in its place."""
    if (left / WORKED_IN).exists():
        first = json.loads((left / WORKED_IN).read_text())["first"]
        for name, path in _changed(left / CODE, [""], first).items():
            if not is_within(name, outputs) and not os.path.lexists(root / name):
                with contextlib.suppress(OSError):
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(root / name)
    shutil.rmtree(left, ignore_errors=True)


def _changed(root: Path, paths: list[str], since: Message) -> dict[str, Path]:
    return {name: path for name, path in _entries(root, paths) if since.get(name) != _stamp(path)}


def _entries(root: Path, paths: list[str]) -> Iterator[tuple[str, Path]]:
    """Files, and links to folders."""
    for top in (inside(root, name) if name else root for name in paths):
        below = (
            Path(parent, n) for parent, folders, files in os.walk(top) for n in folders + files
        )
        for path in sorted([top, *below]):
            is_entry = path.is_file() or (path.is_symlink() and path.is_dir() and path != top)
            if is_entry and "__pycache__" not in path.parts:
                yield path.relative_to(root).as_posix(), path


def _stamps(root: Path) -> Message:
    return {name: _stamp(path) for name, path in _entries(root, [""])}


def _stamp(path: Path) -> list[int]:
    facts = path.stat()
    return [facts.st_size, facts.st_mtime_ns, path.lstat().st_mtime_ns]
