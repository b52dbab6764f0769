"""A set of files, known by the hashes of their contents, and its shipping to a host."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import dlctl
from dlctl.errors import HostError
from dlctl.hosts.agent_client import AgentClient
from dlctl.hosts.sync.transfer import read_chunks, upload
from dlctl.protocol.files import digest_of

_PACK_BYTES = 64 << 20
_ROUNDS = 4  # the listing, its files, and a spare for a cache that is pruned meanwhile


class FileManifest:
    def __init__(self, root: Path, names: Iterable[str], *, read_only: bool = False) -> None:
        self._read_only = read_only
        files = {name: (digest_of(root / name), os.access(root / name, os.X_OK)) for name in names}
        self._paths = {digest: root / name for name, (digest, _) in files.items()}
        self._listing = json.dumps(files, sort_keys=True).encode()
        self.digest = hashlib.sha256(self._listing).hexdigest()

    @classmethod
    def of_folder(cls, root: Path, *, read_only: bool = False) -> FileManifest:
        return cls(root, files_in(root), read_only=read_only)

    def ship(self, connection: AgentClient, destination: str) -> int:
        """Put the files in a folder of the agent's. Returns the bytes that had to be sent."""
        place = {"destination": destination, "read_only": self._read_only}
        return self._send(connection, "check_out", **place)

    def ship_to_cache(self, connection: AgentClient) -> int:
        """Put them where all of the host's runs find them, by the tree's digest."""
        return self._send(connection, "shelve")

    def _send(self, connection: AgentClient, call: str, **arguments: Any) -> int:
        sent = 0
        for _ in range(_ROUNDS):
            missing = connection.call(call, tree=self.digest, **arguments)
            if not missing:
                return sent
            for digests in self._in_packs(missing):
                pack = f"pack-{secrets.token_hex(4)}"
                sent += upload(connection, pack, self._bytes_of(digests))
                connection.call("unpack", pack=pack, contents=[(d, self._size(d)) for d in digests])
        problem = f"{connection.host}: shipped files keep vanishing from ~/.cache/dlctl"
        raise HostError(problem, "check its disk", host=connection.host)

    def _in_packs(self, digests: list[str]) -> Iterator[list[str]]:
        """A host keeps each pack as it comes, so a transfer that is cut short is not lost."""
        pack, size = [], 0
        for digest in digests:
            pack.append(digest)
            if (size := size + self._size(digest)) >= _PACK_BYTES:
                yield pack
                pack, size = [], 0
        if pack:
            yield pack

    def _size(self, digest: str) -> int:
        return len(self._listing) if digest == self.digest else self._paths[digest].stat().st_size

    def _bytes_of(self, digests: list[str]) -> Iterator[bytes]:
        for digest in digests:
            if digest == self.digest:
                yield self._listing
                continue
            yield from read_chunks(self._paths[digest])


def files_in(root: Path) -> list[str]:
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return [path.as_posix() for path in paths if "__pycache__" not in path.parts]


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    """Files are shipped from a copy, so that every host gets the same while the user edits on."""
    destination.mkdir(exist_ok=True)
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, destination / name)


@functools.cache
def dlctl_manifest() -> FileManifest:
    """dlctl's own code, so that hosts run the launcher's very version."""
    package = Path(dlctl.__file__).parent
    names = (path.relative_to(package.parent).as_posix() for path in package.rglob("*.py"))
    return FileManifest(package.parent, names)
