"""Moves files over a channel in chunks, a few at a time, so that other frames get their turn."""

from __future__ import annotations

import hashlib
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlctl.errors import HostError
from dlctl.hosts.agent_client import AgentClient, LinkDownError
from dlctl.protocol.files import CHUNK_BYTES

_CHUNKS_UNDER_WAY = 4
_SMALLEST_CHUNK = 1 << 14
_CHUNK_SECONDS = 0.1


class ChecksumError(HostError):
    """A file's bytes are not those that its checksum stands for."""


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    digest: str


def upload(connection: AgentClient, path: str, parts: Iterable[bytes]) -> int:
    """Write these bytes to a file in the agent's folder. Returns their count."""
    size = 0

    def writes() -> Iterator[Future[Any]]:
        nonlocal size
        for chunk in _in_chunks(parts):
            yield connection.call_async("write_chunk", _deflated(chunk), path=path, offset=size)
            size += len(chunk)

    deque(_results(connection, "write_chunk", writes()), maxlen=0)
    return size


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def list_remote(connection: AgentClient, folder: str) -> dict[str, RemoteFile]:
    """The files below a folder of the agent's, by their paths within it."""
    return {
        name: RemoteFile(f"{folder}/{name}", size, digest)
        for name, (size, digest) in connection.call("list_files", folder=folder).items()
    }


def download(
    connection: AgentClient,
    remote: RemoteFile,
    destination: Path,
    cancelled: threading.Event | None = None,
) -> None:
    """The destination appears whole and checked, or not at all.

    If the link goes down or it is cancelled, the next call for the same file goes on from there.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{remote.digest[:16].encode().hex()}.partial")
    digest = hashlib.sha256()
    try:
        with partial.open("ab") as file:
            for chunk in read_chunks(partial):
                digest.update(chunk)
            for chunk in _results(
                connection, "read_chunk", _reads(connection, remote, file.tell())
            ):
                digest.update(chunk)
                file.write(chunk)
                if cancelled and cancelled.is_set():
                    raise LinkDownError(f"{remote.path} is no longer being fetched")
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != remote.digest:
            problem = f"{connection.host}: {remote.path} fails its checksum"
            raise ChecksumError(problem, host=connection.host)
        partial.replace(destination)
    except BaseException as error:
        if not isinstance(error, LinkDownError):
            partial.unlink(missing_ok=True)
        raise


def _reads(connection: AgentClient, remote: RemoteFile, offset: int) -> Iterator[Future[Any]]:
    """Chunks grow with the link's speed, so that none holds an event up for long."""
    size = _SMALLEST_CHUNK
    while offset < remote.size:
        asked = time.monotonic()
        yield connection.call_async("read_chunk", path=remote.path, offset=offset, size=size)
        offset += size
        is_quick = time.monotonic() - asked < _CHUNK_SECONDS
        size = min(2 * size, CHUNK_BYTES) if is_quick else max(size // 2, _SMALLEST_CHUNK)


def _deflated(chunk: bytes) -> bytes:
    """Weights hardly shrink, and trying takes longer than sending them."""
    sample = chunk[len(chunk) // 2 :][:_SMALLEST_CHUNK]
    return zlib.compress(chunk, int(len(zlib.compress(sample, 1)) < 0.8 * len(sample)))


def _in_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _results(connection: AgentClient, call: str, replies: Iterable[Future[Any]]) -> Iterator[Any]:
    under_way: deque[Future[Any]] = deque()
    for reply in replies:
        under_way.append(reply)
        if len(under_way) == _CHUNKS_UNDER_WAY:
            yield connection.result(under_way.popleft(), call)
    while under_way:
        yield connection.result(under_way.popleft(), call)
