"""Copies checkpoint parts directly from host to host, because the launcher's link may be slow."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO

import torch

from dlctl.distributed.p2p import P2PChannel
from dlctl.errors import HostError, LostPeerError
from dlctl.model.packing import pack, unpack
from dlctl.protocol.checkpoint_layout import data_file, manifest_file, read_manifest
from dlctl.spec.cluster.address import TaskName
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.task import TaskRuntime

_CHUNK_BYTES = 8 << 20
_REPLICATION_CHANNEL = "replicas"


def copy_parts_for_resume(
    runtime: TaskRuntime, storage: CheckpointStorage, transfers: list[list[str]]
) -> None:
    """Make those of the launcher's transfers in which this task is the sender or the receiver.

    All tasks go through the list in the same order, so they cannot deadlock.
    """
    names = {str(member.name): member.name for member in runtime.members}
    for number, (sender, receiver, checkpoint, part) in enumerate(transfers):
        if str(runtime.name) not in (sender, receiver):
            continue
        channel = runtime.open_channel(names[sender], names[receiver], f"restore/{number}")
        if sender == str(runtime.name):
            _send_part(channel, storage, checkpoint, part)
        elif not _receive_part(channel, storage):
            problem = f"{runtime.host} cannot store the checkpoint that training resumes from"
            raise HostError(problem, "free some space there", host=runtime.host)


class CheckpointReplicator:
    """Copies each shard that only one task has to a backup task on another host.

    Those are the shards of ps tasks, and of workers under `sharding.over: all`. Without its copy,
    such a shard would be lost with its host.
    """

    def __init__(self, runtime: TaskRuntime, storage: CheckpointStorage) -> None:
        self._runtime, self._storage = runtime, storage
        self._to_send: queue.Queue[tuple[str, str] | None] = queue.Queue()
        self._backups = _choose_backups(runtime)
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start a thread for each pair of a shard's owner and its backup that this task is in."""
        for owner, backup in self._backups.items():
            if self._runtime.name in (owner, backup):
                is_owner = self._runtime.name == owner
                work, peer = (self._send_all, backup) if is_owner else (self._receive_all, owner)
                self._threads.append(threading.Thread(target=work, args=(peer,), daemon=True))
                self._threads[-1].start()

    def replicate(self, checkpoint: str, part: str) -> None:
        """Queue a saved part to be sent to this task's backup, if it has one."""
        if self._runtime.name in self._backups:
            self._to_send.put((checkpoint, part))

    @property
    def is_busy(self) -> bool:
        return bool(self._to_send.unfinished_tasks)

    def wait(self) -> None:
        """Wait until the backup has all queued parts, or is known to be lost."""
        self._to_send.join()

    def finish(self) -> None:
        self._to_send.put(None)
        for thread in self._threads:
            thread.join()

    def _receive_all(self, owner: TaskName) -> None:
        with contextlib.suppress(LostPeerError):  # The training thread reports a lost peer.
            channel = self._runtime.open_channel(owner, self._runtime.name, _REPLICATION_CHANNEL)
            while _receive_part(channel, self._storage) is not None:
                pass
            channel.send(pack(None))

    def _send_all(self, backup: TaskName) -> None:
        parts = self._queued_parts()
        with contextlib.suppress(LostPeerError):
            channel = self._runtime.open_channel(self._runtime.name, backup, _REPLICATION_CHANNEL)
            for saved in parts:
                with contextlib.suppress(FileNotFoundError):  # The part has since been pruned.
                    _send_part(channel, self._storage, *saved)
            channel.send(pack(None))
            channel.receive()
        deque(parts, maxlen=0)  # `wait` must return even if the backup is lost.

    def _queued_parts(self) -> Iterator[tuple[str, str]]:
        while saved := self._to_send.get():
            yield saved
            self._to_send.task_done()


def _choose_backups(runtime: TaskRuntime) -> dict[TaskName, TaskName]:
    """Return the backup of each task that is alone in holding a shard, if there is another host."""
    ps_tasks, workers = runtime.with_role("ps"), runtime.with_role("worker")
    backups = {}
    for after, ps_task in enumerate(ps_tasks, 1):
        candidates = [*ps_tasks[after:], *ps_tasks[:after], *workers]
        if backup := next((each for each in candidates if each.host != ps_task.host), None):
            backups[ps_task.name] = backup.name
    hosts = list(dict.fromkeys(worker.host for worker in workers))
    replicas = runtime.config.sharding.replicas([worker.host for worker in workers])
    if replicas and len(replicas) == 1 and len(hosts) > 1:
        on_host = [[each.name for each in workers if each.host == host] for host in hosts]
        for owners, on_next_host in zip(on_host, [*on_host[1:], on_host[0]], strict=True):
            backups |= dict(zip(owners, itertools.cycle(on_next_host)))
    return backups


def _send_part(channel: P2PChannel, storage: CheckpointStorage, checkpoint: str, part: str) -> None:
    """Send a header, the file in chunks and an empty chunk, then wait for the acknowledgement."""
    with data_file(storage.folder, checkpoint, part).open("rb") as file:
        manifest = read_manifest(manifest_file(storage.folder, checkpoint, part))
        channel.send(pack([checkpoint, part, manifest]))
        chunk = torch.empty(_CHUNK_BYTES, dtype=torch.uint8)
        while size := file.readinto(chunk.numpy().data):
            channel.send(chunk[:size])
        channel.send(chunk[:0])
    channel.receive()


def _receive_part(channel: P2PChannel, storage: CheckpointStorage) -> bool | None:
    """Return whether the next part could be stored, or None if the sender has no more parts."""
    if (header := unpack(channel.receive())) is None:
        return None
    checkpoint, part, manifest = header
    chunks = _receive_chunks(channel)

    def write(file: IO[bytes]) -> None:
        file.writelines(chunk.numpy().data for chunk in chunks)

    is_stored = storage.store_copy(checkpoint, part, write, manifest)
    deque(chunks, maxlen=0)  # Drain the chunks that were not written.
    channel.send(pack(None))
    return is_stored


def _receive_chunks(channel: P2PChannel) -> Iterator[torch.Tensor]:
    while len(chunk := channel.receive()):
        yield chunk
