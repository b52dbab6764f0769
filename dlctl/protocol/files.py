"""File operations that the launcher, the agent and the tasks share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

CHUNK_BYTES = 1 << 20


def digest_of(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def safe_join(folder: Path, name: str) -> Path:
    """Return `folder / name`. Raises ValueError if the name could lead out of the folder."""
    parts = name.split("/")
    if "\0" in name or any(part in ("", ".", "..") for part in parts):
        raise ValueError(f"{name!r} is not a path inside its folder")
    return folder.joinpath(*parts)


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Return whether a relative name is one of these paths, or lies below one."""
    return any(path in (name, ".") or name.startswith(f"{path}/") for path in paths)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except FileExistsError:
        raise
    except OSError:  # some file systems have no links
        shutil.copy2(source, destination)


def remove_tree(folder: Path) -> None:
    """Remove as much of a folder as possible, including subfolders that are read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        for parent, folders, _ in os.walk(folder):
            for path in (Path(parent, name) for name in [".", *folders]):
                if not path.is_symlink():
                    with contextlib.suppress(OSError):
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def write_atomically(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Write a file so that, after a crash, it has either its old content or all of the new.

    Without `sync`, that holds for a crash of the process, but maybe not for one of the host.
    """
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        if sync:
            os.fsync(file.fileno())
    partial.replace(path)


def list_files(folder: Path) -> dict[str, tuple[int, str]]:
    """Return the size and digest of each file below `folder`."""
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
