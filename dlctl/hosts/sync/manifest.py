"""A set of files that are identified by their contents, and how such a set is shipped to a host.

A host keeps each file that it receives in its blob store, by digest, so only new files are sent.
"""

from __future__ import annotations

import glob
import hashlib
import json
import logging
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import dlctl
from dlctl.concurrency import computed_once
from dlctl.errors import HostError
from dlctl.hosts.agent_client import AgentClient
from dlctl.hosts.sync.transfer import read_chunks, upload
from dlctl.protocol import rpc
from dlctl.protocol.files import digest_of

logger = logging.getLogger(__name__)

_PACK_BYTES = 64 << 20
# The host asks for the listing, then for the files, and once more if its cache is pruned meanwhile.
_MAX_ROUNDS = 4


class FileManifest:
    """The names and digests of some files below `root`.

    With `read_only`, tasks never change the files, so a host may hard-link them from its store.
    """

    def __init__(self, root: Path, names: Iterable[str], *, read_only: bool = False) -> None:
        self._root, self._read_only = root, read_only
        files = {name: (digest_of(root / name), os.access(root / name, os.X_OK)) for name in names}
        self._paths = {digest: root / name for name, (digest, _) in files.items()}
        self._listing = json.dumps(files, sort_keys=True).encode()
        self.digest = hashlib.sha256(self._listing).hexdigest()
        """The digest of the listing, which identifies the whole set of files."""

    @classmethod
    def of_folder(cls, root: Path, *, read_only: bool = False) -> FileManifest:
        return cls(root, files_in(root), read_only=read_only)

    @property
    def size(self) -> int:
        return sum(map(self._size_of, self._paths))

    def ship(
        self, client: AgentClient, destination: str, on_sent: Callable[[int], None] | None = None
    ) -> int:
        """Put the files in a folder of the agent's. Return the bytes that had to be sent.

        `on_sent` gets the size of each chunk.
        """
        call = rpc.CheckOutTree(
            tree=self.digest, destination=destination, read_only=self._read_only
        )
        return self._send_missing_files(client, call, on_sent)

    def ship_to_cache(self, client: AgentClient) -> int:
        """Put the files in the host's build cache, where every run finds them by `digest`."""
        return self._send_missing_files(client, rpc.CacheTree(tree=self.digest))

    def _send_missing_files(
        self,
        client: AgentClient,
        call: rpc.Call[list[str]],
        on_sent: Callable[[int], None] | None = None,
    ) -> int:
        """Repeat the call, and send the files that it reports as missing, until it reports none."""
        sent_bytes = 0
        for _ in range(_MAX_ROUNDS):
            missing = client.call(call)
            if not missing:
                logger.debug(
                    "%s: shipped files from %s, sending %d bytes",
                    client.host,
                    self._root,
                    sent_bytes,
                )
                return sent_bytes
            for digests in self._split_into_packs(missing):
                pack = f"pack-{secrets.token_hex(4)}"
                sent_bytes += upload(client, pack, self._contents_of(digests, on_sent))
                contents = [(digest, self._size_of(digest)) for digest in digests]
                client.call(rpc.UnpackFiles(pack=pack, contents=contents))
        problem = f"{client.host}: shipped files keep vanishing from ~/.cache/dlctl"
        raise HostError(problem, "check its disk", host=client.host)

    def _split_into_packs(self, digests: list[str]) -> Iterator[list[str]]:
        """A host stores each pack as it arrives, so an interrupted transfer loses only one."""
        pack, size = [], 0
        for digest in digests:
            pack.append(digest)
            size += self._size_of(digest)
            if size >= _PACK_BYTES:
                yield pack
                pack, size = [], 0
        if pack:
            yield pack

    def _size_of(self, digest: str) -> int:
        return len(self._listing) if digest == self.digest else self._paths[digest].stat().st_size

    def _contents_of(
        self, digests: list[str], on_sent: Callable[[int], None] | None
    ) -> Iterator[bytes]:
        for digest in digests:
            if digest == self.digest:
                yield self._listing
                continue
            for chunk in read_chunks(self._paths[digest]):
                yield chunk
                if on_sent:
                    on_sent(len(chunk))


class LazyManifest:
    """The manifest of a folder, which is hashed once, when the first host needs it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest: FileManifest | None = None
        self._lock = threading.Lock()

    def get(self) -> FileManifest:
        with self._lock:
            if self._manifest is None:
                self._manifest = FileManifest.of_folder(self.folder)
            return self._manifest


def files_in(root: Path) -> list[str]:
    """Return the relative paths of all files below a folder, except for those in __pycache__."""
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return [path.as_posix() for path in paths if "__pycache__" not in path.parts]


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    """Make a snapshot to ship, so that all hosts get the same files even if the user edits them."""
    destination.mkdir(exist_ok=True)
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, destination / name)


@computed_once
def dlctl_manifest() -> FileManifest:
    """Return the manifest of dlctl's own code, so that hosts run the launcher's exact version."""
    root = Path(dlctl.__file__).parents[1]
    return FileManifest(root, glob.glob("dlctl/**/*.py", root_dir=root, recursive=True))
