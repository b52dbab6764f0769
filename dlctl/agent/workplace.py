"""What a script has written into its working directory, which must outlast the agent."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .files import digest_of, inside
from .folders import CODE, LEFT, WORKED_IN
from .frames import Message


def begin(folder: Path) -> None:
    """Notes the files that are there before the script starts, and were before it first did."""
    now = {name: _stamp(path) for name, path in _files(folder / CODE, [""])}
    notes = folder / WORKED_IN
    first = json.loads(notes.read_text())["first"] if notes.exists() else now
    notes.write_text(json.dumps({"first": first, "latest": now}))
    shutil.rmtree(folder / LEFT, ignore_errors=True)


def salvage(folder: Path) -> None:
    """Moves the working directory to where clearing the agent's folder spares it."""
    if (folder / WORKED_IN).exists() and (folder / CODE).exists():
        shutil.rmtree(folder / LEFT, ignore_errors=True)
        (folder / LEFT).mkdir()
        for name in (CODE, WORKED_IN):
            (folder / name).rename(folder / LEFT / name)


def written(folder: Path, paths: list[str], most_bytes: int) -> Message | None:
    """What its last start wrote at these paths, or with none given, all that is new.

    `others` are the new files elsewhere, and all of them if they have more than `most_bytes`.
    None if no script ran.
    """
    place = next((each for each in (folder, folder / LEFT) if (each / WORKED_IN).exists()), None)
    if place is None:
        return None
    before, root = json.loads((place / WORKED_IN).read_text()), place / CODE

    def changed(since: str, below: list[str]) -> dict[str, Path]:
        return {n: path for n, path in _files(root, below) if before[since].get(n) != _stamp(path)}

    new = changed("first", [""])
    new_bytes = sum(path.stat().st_size for path in new.values())
    wanted = changed("latest", paths) if paths else new if new_bytes <= most_bytes else {}
    return {
        "folder": root.relative_to(folder).as_posix(),
        "files": {name: (path.stat().st_size, digest_of(path)) for name, path in wanted.items()},
        "others": [name for name in new if name not in wanted][:100],
    }


def _files(root: Path, paths: list[str]) -> Iterator[tuple[str, Path]]:
    for top in (inside(root, name) if name else root for name in paths):
        below = (Path(parent, name) for parent, _, names in os.walk(top) for name in names)
        for path in sorted([top, *below]):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path.relative_to(root).as_posix(), path


def _stamp(path: Path) -> list[int]:
    facts = path.stat()
    return [facts.st_size, facts.st_mtime_ns]
