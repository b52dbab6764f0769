"""A content-addressed store of shipped files, so that each file is sent to a host only once.

A tree is a set of files. Its listing is a stored JSON file too: `{path: [digest, executable]}`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path

from ...protocol.files import CHUNK_BYTES, digest_of, safe_join

KEEP_SECONDS = 14 * 24 * 3600
"""How long a host keeps a cached file or environment that no run uses."""


class BlobStore:
    """A folder of files, each named by its SHA-256 digest. Several agents may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def unpack(self, pack: Path, contents: list[tuple[str, int]]) -> None:
        """Store each file of a pack, which is the files' bytes end to end, and remove the pack."""
        import tempfile  # slow to import, and a host usually has all files already

        # Another agent may be reading, so a file gets its name only once it is complete.
        with pack.open("rb") as source, tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            for expected, remaining in contents:
                digest, part = hashlib.sha256(), Path(scratch, "part")
                with part.open("wb") as file:
                    while remaining and (chunk := source.read(min(remaining, CHUNK_BYTES))):
                        digest.update(chunk)
                        file.write(chunk)
                        remaining -= len(chunk)
                if digest.hexdigest() != expected:
                    raise ValueError("a file changed while it was being shipped")
                part.replace(self._folder / expected)
        pack.unlink()

    def check_out(self, tree: str, destination: Path, read_only: bool = False) -> list[str]:
        """Copy a tree's files into `destination`, or return the digests that are missing."""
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
        """Remove the files that no run has used for KEEP_SECONDS."""
        for entry in os.scandir(self._folder):
            with contextlib.suppress(OSError):
                if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
                    shutil.rmtree(entry) if entry.is_dir() else os.unlink(entry)

    def _has(self, digest: str) -> bool:
        """Check a stored file. A sound one is marked as used, and a damaged one is removed."""
        path = safe_join(self._folder, digest)
        with contextlib.suppress(FileNotFoundError):
            if digest_of(path) == digest:
                os.utime(path)
                return True
            path.unlink()
        return False
