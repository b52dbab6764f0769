"""Passes parts of checkpoints from host to host, as the launcher's link may be slow."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import torch

from dlctl.distributed.p2p import P2PChannel
from dlctl.errors import HostError, LostPeerError
from dlctl.model.packing import pack, unpack
from dlctl.protocol import checkpoint_layout
from dlctl.training.checkpoints.storage import CheckpointStorage

if TYPE_CHECKING:
    from dlctl.training.runtime.task import Member, TaskRuntime

_CHUNK_BYTES = 8 << 20
_REPLICAS = "replicas"


def send_part(line: P2PChannel, vault: CheckpointStorage, checkpoint: str, part: str) -> None:
    with checkpoint_layout.data_file(vault.folder, checkpoint, part).open("rb") as file:
        label = checkpoint_layout.read_manifest(
            checkpoint_layout.manifest_file(vault.folder, checkpoint, part)
        )
        line.send(pack([checkpoint, part, label]))
        chunk = torch.empty(_CHUNK_BYTES, dtype=torch.uint8)
        while size := file.readinto(chunk.numpy().data):
            line.send(chunk[:size])
        line.send(chunk[:0])
    line.receive()


def receive_part(line: P2PChannel, vault: CheckpointStorage) -> bool | None:
    """Whether it could be kept; None if the sender has no more."""
    if (heading := unpack(line.receive())) is None:
        return None
    checkpoint, part, label = heading
    chunks = _chunks_from(line)

    def write(file: IO[bytes]) -> None:
        file.writelines(chunk.numpy().data for chunk in chunks)

    is_kept = vault.take_copy(checkpoint, part, write, label)
    deque(chunks, maxlen=0)
    line.send(pack(None))
    return is_kept


def _chunks_from(line: P2PChannel) -> Iterator[torch.Tensor]:
    while len(chunk := line.receive()):
        yield chunk


def pass_around(post: TaskRuntime, transfers: list[list[str]]) -> None:
    """All tasks take the launcher's list in one order, so none waits for another in a circle."""
    names = {str(member.name): member.name for member in post.members}
    for number, (sender, receiver, checkpoint, part) in enumerate(transfers):
        if str(post.name) in (sender, receiver):
            line = post.line(names[sender], names[receiver], f"restore/{number}")
            if sender == str(post.name):
                send_part(line, post.vault, checkpoint, part)
            elif not receive_part(line, post.vault):
                problem = f"{post.host} cannot keep the checkpoint that training goes on from"
                raise HostError(problem, "free some space there", host=post.host)


class CheckpointReplicator:
    """Only one ps task has each shard, so it sends a copy of what it saves to another host."""

    def __init__(self, post: TaskRuntime) -> None:
        self._post = post
        self._saved: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._threads = []
        for holder in post.with_role("ps"):
            if (keeper := _keeper_for(holder, post)) and post.name in (holder.name, keeper.name):
                pair = (holder, keeper)
                self._threads.append(threading.Thread(target=self._work, args=pair, daemon=True))
                self._threads[-1].start()

    def offer(self, checkpoint: str, part: str) -> None:
        self._saved.put((checkpoint, part))

    def finish(self) -> None:
        self._saved.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self, holder: Member, keeper: Member) -> None:
        post = self._post
        with contextlib.suppress(LostPeerError):  # training meets that loss too, and tells it
            line = post.line(holder.name, keeper.name, _REPLICAS)
            if post.name == keeper.name:
                while receive_part(line, post.vault) is not None:
                    pass
                line.send(pack(None))
                return
            while saved := self._saved.get():
                with contextlib.suppress(FileNotFoundError):  # it has been pruned meanwhile
                    send_part(line, post.vault, *saved)
            line.send(pack(None))
            line.receive()


def _keeper_for(holder: Member, post: TaskRuntime) -> Member | None:
    holders = post.with_role("ps")
    after = holders.index(holder) + 1
    candidates = [*holders[after:], *holders[:after], *post.with_role("worker")]
    return next((member for member in candidates if member.host != holder.host), None)
