"""Uploads files to a host and downloads files from it.

Files travel in chunks, a few at a time, so that events and heartbeats can pass between them.
"""

from __future__ import annotations

import hashlib
import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from dlctl.errors import HostError
from dlctl.hosts.agent_client import AgentClient, LinkDownError
from dlctl.protocol.files import CHUNK_BYTES
from dlctl.protocol.rpc import Call, ListFiles, ReadChunk, Reply, WriteChunk

logger = logging.getLogger(__name__)

_CHUNKS_IN_FLIGHT = 4
_MIN_CHUNK_BYTES = 1 << 14
_TARGET_CHUNK_SECONDS = 0.1


class ChecksumError(HostError):
    """A downloaded file does not match its checksum."""


@dataclass(frozen=True)
class RemoteFile:
    """A file on a host. Its path is relative to the agent's folder."""

    path: str
    size: int
    digest: str


def upload(client: AgentClient, path: str, parts: Iterable[bytes], offset: int = 0) -> int:
    """Write these bytes into a file in the agent's folder, and return how many there were."""
    size = 0

    def writes() -> Iterator[WriteChunk]:
        nonlocal size
        for chunk in _join_into_chunks(parts):
            yield WriteChunk(path=path, offset=offset + size, blob=_compress(chunk))
            size += len(chunk)

    deque(_pipeline(client, writes(), "write chunk"), maxlen=0)
    logger.debug("%s: uploaded %s (%d bytes)", client.host, path, size)
    return size


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def list_remote(client: AgentClient, folder: str) -> dict[str, RemoteFile]:
    """Return the files below a folder of the agent, by their paths within that folder."""
    return {
        name: RemoteFile(f"{folder}/{name}", size, digest)
        for name, (size, digest) in client.call(ListFiles(folder=folder)).items()
    }


def download(
    client: AgentClient,
    remote: RemoteFile,
    destination: Path,
    cancelled: threading.Event | None = None,
) -> None:
    """Download a file. The destination appears only once it is complete and verified.

    If the link goes down or the download is cancelled, the next call for the same file resumes it.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The best and the last weights may be the same bytes, and are fetched at the same time.
    key = hashlib.sha256(os.fsencode(f"{remote.digest} {destination.name}")).hexdigest()
    partial = destination.with_name(f".{key[:32]}.partial")
    digest = hashlib.sha256()
    try:
        with partial.open("ab") as file:
            for chunk in read_chunks(partial):
                digest.update(chunk)
            for chunk in _pipeline(client, _reads(remote, file.tell()), "read chunk"):
                digest.update(chunk)
                file.write(chunk)
                if cancelled and cancelled.is_set():
                    raise LinkDownError(f"{remote.path} is no longer being fetched")
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != remote.digest:
            problem = f"{client.host}: {remote.path} fails its checksum"
            raise ChecksumError(problem, host=client.host)
        partial.replace(destination)
    except BaseException as error:
        if not isinstance(error, LinkDownError):
            partial.unlink(missing_ok=True)
        raise
    logger.debug("%s: downloaded %s (%d bytes)", client.host, remote.path, remote.size)


def _reads(remote: RemoteFile, offset: int) -> Iterator[ReadChunk]:
    """Yield reads whose size follows the link's speed, so that none delays an event for long."""
    size = _MIN_CHUNK_BYTES
    while offset < remote.size:
        started = time.monotonic()
        yield ReadChunk(path=remote.path, offset=offset, size=size)
        offset += size
        is_fast = time.monotonic() - started < _TARGET_CHUNK_SECONDS
        size = min(2 * size, CHUNK_BYTES) if is_fast else max(size // 2, _MIN_CHUNK_BYTES)


def _compress(chunk: bytes) -> bytes:
    """Compress a chunk only if a sample of it shrinks. Weights are faster to send as they are."""
    sample = chunk[len(chunk) // 2 :][:_MIN_CHUNK_BYTES]
    is_compressible = len(zlib.compress(sample, 1)) < 0.8 * len(sample)
    return zlib.compress(chunk, level=1 if is_compressible else 0)


def _join_into_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _pipeline(client: AgentClient, calls: Iterable[Call[Reply]], action: str) -> Iterator[Reply]:
    """Yield the replies to these calls in order, with a few calls in flight at a time."""
    in_flight: deque[Future[Reply]] = deque()
    for call in calls:
        in_flight.append(client.call_async(call))
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            yield client.result(in_flight.popleft(), action)
    while in_flight:
        yield client.result(in_flight.popleft(), action)
