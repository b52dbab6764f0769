"""Copies checkpoint parts directly from host to host, because the launcher's link may be slow."""

from __future__ import annotations

import contextlib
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
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.task import Member, TaskRuntime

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
    """Copies each part that a ps task saves to a backup task on another host.

    Only one ps task has each shard, so without the copy the shard would be lost with its host.
    """

    def __init__(self, runtime: TaskRuntime, storage: CheckpointStorage) -> None:
        self._runtime, self._storage = runtime, storage
        self._to_send: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start a thread for each pair of a ps task and its backup that this task is in."""
        for ps_task in self._runtime.with_role("ps"):
            backup = _backup_for(ps_task, self._runtime)
            if backup and self._runtime.name in (ps_task.name, backup.name):
                thread = threading.Thread(target=self._run, args=(ps_task, backup), daemon=True)
                self._threads.append(thread)
                thread.start()

    def replicate(self, checkpoint: str, part: str) -> None:
        """Queue a saved part to be sent to this ps task's backup."""
        self._to_send.put((checkpoint, part))

    def finish(self) -> None:
        self._to_send.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self, ps_task: Member, backup: Member) -> None:
        with contextlib.suppress(LostPeerError):  # The training thread reports a lost peer.
            channel = self._runtime.open_channel(ps_task.name, backup.name, _REPLICATION_CHANNEL)
            if self._runtime.name == backup.name:
                while _receive_part(channel, self._storage) is not None:
                    pass
                channel.send(pack(None))
                return
            while saved := self._to_send.get():
                with contextlib.suppress(FileNotFoundError):  # The part has since been pruned.
                    _send_part(channel, self._storage, *saved)
            channel.send(pack(None))
            channel.receive()


def _backup_for(ps_task: Member, runtime: TaskRuntime) -> Member | None:
    """Choose the next ps task on another host, or else the first worker on another host."""
    ps_tasks = runtime.with_role("ps")
    after = ps_tasks.index(ps_task) + 1
    candidates = [*ps_tasks[after:], *ps_tasks[:after], *runtime.with_role("worker")]
    return next((member for member in candidates if member.host != ps_task.host), None)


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
