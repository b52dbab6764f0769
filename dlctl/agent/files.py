"""The launcher's access to files in the agent's folder."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

CHUNK_BYTES = 1 << 20


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, which must not lead out of the folder."""
    parts = name.split("/")
    if "\0" in name or any(part in ("", ".", "..") for part in parts):
        raise ValueError(f"{name!r} is not a path inside its folder")
    return folder.joinpath(*parts)


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(path in (name, ".") or name.startswith(f"{path}/") for path in paths)


def make_link(folder: Path, name: str, target: str) -> None:
    """Neither it nor its target may lead out of the folder."""
    path, target = inside(folder, name), os.path.normpath(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    place = Path(os.path.normpath(path.parent.resolve() / target))
    if os.path.isabs(target) or not place.is_relative_to(folder.resolve()):
        raise ValueError(f"{name!r} is a link that leads out of its folder")
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def list_files(folder: Path) -> dict[str, tuple[int, str]]:
    """The size and digest of each file below `folder`."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_size, digest_of(path))
        for path in sorted(paths)
        if path.is_file()
    }


def read_chunk(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def write_chunk(path: Path, offset: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)
