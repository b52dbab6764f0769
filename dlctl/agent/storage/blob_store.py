"""Shipped files, kept by the hash of their content so that each is sent to a host once.

A tree is a stored JSON file too: `{path: [digest, executable]}`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from ...protocol.files import CHUNK_BYTES, digest_of, safe_join

KEEP_SECONDS = 14 * 24 * 3600


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def unpack(self, pack: Path, contents: list[tuple[str, int]]) -> None:
        """Keep each file of a pack, which is their bytes end to end, then remove the pack."""
        # Agents may share this folder, so a file gets its name only once it is whole.
        with pack.open("rb") as source, tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            for expected, left in contents:
                digest, part = hashlib.sha256(), Path(scratch, "part")
                with part.open("wb") as file:
                    while left and (chunk := source.read(min(left, CHUNK_BYTES))):
                        digest.update(chunk)
                        file.write(chunk)
                        left -= len(chunk)
                if digest.hexdigest() != expected:
                    raise ValueError("a file changed while it was being shipped")
                part.replace(self._folder / expected)
        pack.unlink()

    def check_out(self, tree: str, destination: Path, read_only: bool = False) -> list[str]:
        """Copy a tree's files into `destination`, or name the digests that it lacks."""
        if not self._has(tree):
            return [tree]
        files = json.loads((self._folder / tree).read_bytes())
        if missing := [each for each in {d for d, _ in files.values()} if not self._has(each)]:
            return missing
        destination.mkdir(parents=True, exist_ok=True)
        for name, (digest, executable) in files.items():
            path = safe_join(destination, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if read_only:
                with contextlib.suppress(OSError):  # some file systems have no links
                    os.link(self._folder / digest, path)
                    continue
            shutil.copyfile(self._folder / digest, path)  # user code may write to its own files
            if executable:
                path.chmod(0o700)
        return []

    def prune(self) -> None:
        """Remove what no run has used lately."""
        for entry in os.scandir(self._folder):
            with contextlib.suppress(OSError):
                if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
                    shutil.rmtree(entry) if entry.is_dir() else os.unlink(entry)

    def _has(self, digest: str) -> bool:
        path = safe_join(self._folder, digest)
        with contextlib.suppress(FileNotFoundError):
            if digest_of(path) == digest:
                os.utime(path)
                return True
            path.unlink()
        return False
