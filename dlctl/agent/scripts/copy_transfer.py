"""This module has both ends of the connection over which a script's outputs go to the next host.

The sender offers a listing, the receiver asks for the files that it lacks, and the listing replaces
the earlier one only once all its files are on disk. Each file is checked against its SHA-256 digest
in the authenticated listing, so its bytes need no HMAC of their own.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ...protocol import file_tree
from ...protocol.files import CHUNK_BYTES, write_atomically
from ...protocol.keyed_socket import KeyedListener, KeyedSocket
from ...protocol.paths import OUTPUT_COPIES

if TYPE_CHECKING:
    from ...protocol.script_rpc import OutputCopy

logger = logging.getLogger(__name__)

TRANSFER_ERRORS = (OSError, EOFError, ValueError)
_LISTING = "listing.json"
_CHANGED = "a file changed while it was being copied"
_HANDSHAKE_SECONDS, _SILENCE_SECONDS = 10, 300


def folder_of_copy(source: str) -> str:
    """Return where the copy of a host's outputs is, within an agent's folder."""
    return f"{OUTPUT_COPIES}/of-{quote(source, safe='')}"


def read_copy(agent_folder: Path, source: str) -> OutputCopy | None:
    with contextlib.suppress(FileNotFoundError):
        return json.loads((agent_folder / folder_of_copy(source) / _LISTING).read_text())
    return None


def held_copies(agent_folder: Path) -> list[OutputCopy]:
    listings = (agent_folder / OUTPUT_COPIES).glob(f"of-*/{_LISTING}")
    return [json.loads(path.read_text()) for path in listings]


def send_copy(peer: tuple[str, int], key: str, copy: OutputCopy, files: Mapping[str, Path]) -> int:
    """Send a copy, and return the bytes that the peer lacked. `files` has a path by digest."""
    sent = 0
    with contextlib.closing(KeyedSocket.connect(peer, key, _HANDSHAKE_SECONDS)) as connection:
        connection.link.settimeout(_SILENCE_SECONDS)
        connection.send(json.dumps(copy).encode())
        for digest in json.loads(connection.receive()):
            if digest not in files:
                raise ValueError("it has lost a file of an earlier copy")
            with files[digest].open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                connection.send(str(size).encode())
                if size and connection.link.sendfile(file, count=size) < size:
                    raise ValueError(_CHANGED)
                sent += size
        if problem := connection.receive():
            raise ValueError(problem.decode())
    return sent


class CopyReceiver:
    """Listens for copies of one host's outputs, and keeps the latest whole one in `folder`."""

    def __init__(self, listener: socket.socket, key: str, folder: Path) -> None:
        self._folder = folder
        self._writing, self._is_closed = threading.Lock(), False
        self._listener = KeyedListener(listener, key, self._serve)

    def close(self) -> None:
        """Take no more copies. One that is on its way is never committed."""
        self._is_closed = True
        self._listener.close()

    def _serve(self, connection: KeyedSocket) -> None:
        connection.link.settimeout(_SILENCE_SECONDS)
        try:
            with self._writing:
                connection.send(self._receive(connection).encode())
        except TRANSFER_ERRORS as error:
            logger.debug("a copy of outputs was not received: %r", error)

    def _receive(self, connection: KeyedSocket) -> str:
        """Receive one copy. Returns what went wrong, or nothing."""
        listing = connection.receive()
        entries = file_tree.parse(json.loads(listing)["entries"]).values()
        digests = {bytes.fromhex(e.content).hex() for e in entries if e.kind == file_tree.FILE}
        self._folder.mkdir(parents=True, exist_ok=True)
        missing = sorted(digests.difference(os.listdir(self._folder)))
        connection.send(json.dumps(missing).encode())
        problems = [self._receive_file(connection, digest) for digest in missing]
        if problem := "the run has restarted" if self._is_closed else max(problems, default=""):
            for digest in missing:
                (self._folder / digest).unlink(missing_ok=True)
            return problem
        write_atomically(self._folder / _LISTING, listing)
        for name in set(os.listdir(self._folder)) - digests - {_LISTING}:
            (self._folder / name).unlink()
        return ""

    def _receive_file(self, connection: KeyedSocket, digest: str) -> str:
        partial, found = self._folder / f"{digest}.partial", hashlib.sha256()
        chunks = _read_chunks(connection.link, int(connection.receive()))
        try:
            with partial.open("wb") as file:
                for chunk in chunks:
                    found.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            if found.hexdigest() != digest:
                return _CHANGED
            partial.rename(self._folder / digest)
        except OSError as error:
            for _ in chunks:  # the sender reads the answer only after its last file
                pass
            return str(error.strerror)
        finally:
            partial.unlink(missing_ok=True)
        return ""


def _read_chunks(link: socket.socket, size: int) -> Iterator[memoryview]:
    """Yield the next `size` bytes. Each chunk overwrites the one before it."""
    buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
    while size:
        if not (count := link.recv_into(buffer[:size])):
            raise EOFError("the sender has gone")
        size -= count
        yield buffer[:count]
