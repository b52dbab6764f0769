"""Writes parts of checkpoints to this host's disk, and reads them back."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from safetensors import safe_open
from torch import Tensor

from dlctl.model.safetensors_files import write_tensors
from dlctl.model.serialization import from_json_tree, to_json_tree
from dlctl.protocol import checkpoint_layout
from dlctl.protocol.files import digest_of
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.protocol.task_context import TaskContext

Writer = Callable[[IO[bytes]], None]


def part_writer(value: Any) -> Writer:
    tensors: list[Tensor] = []
    form = json.dumps(to_json_tree(value, tensors))
    numbered = {str(number): tensor for number, tensor in enumerate(tensors)}
    return lambda file: write_tensors(file, numbered, {"dlctl": form})


def read_part(path: Path) -> Any:
    """Its tensors are mapped, and take no memory until they are used."""
    with safe_open(path, "pt") as file:
        tensors = [file.get_tensor(str(number)) for number in range(len(file.keys()))]
        return from_json_tree(json.loads(file.metadata()["dlctl"]), tensors)


class CheckpointStorage:
    """Training waits only while the bytes go to the page cache.

    They are then checksummed, synced and labelled beside it. A copy in memory would be quicker
    still, but a run may have no room for one.
    """

    def __init__(self, link: TaskContext, host: str) -> None:
        self.folder = link.folder / CHECKPOINTS
        self.sealing_seconds = 0.0
        """The CPU time that the last write took beside training."""
        self._link, self._host = link, host
        self._sealing = threading.Thread()

    @property
    def is_busy(self) -> bool:
        return self._sealing.is_alive()

    def wait(self) -> None:
        if self.is_busy:
            self._sealing.join()

    def write(
        self,
        checkpoint: str,
        parts: Mapping[str, Writer],
        then: Callable[[str, str], None] = lambda checkpoint, part: None,
        **label: Any,
    ) -> None:
        """Write these parts, except for any that another task of this host has written."""
        self.wait()
        with contextlib.ExitStack() as stack:
            written = [p for p, write in parts.items() if self._fill(checkpoint, p, write, stack)]
            locks = stack.pop_all()

        def seal() -> None:
            began = time.thread_time()
            with locks:
                for part in written:
                    with self._failures_told(checkpoint, part):
                        self._seal(checkpoint, part, label)
                        then(checkpoint, part)
            self.sealing_seconds = time.thread_time() - began

        self._sealing = threading.Thread(target=seal, daemon=True)
        self._sealing.start()

    def take_copy(self, checkpoint: str, part: str, write: Writer, label: dict[str, Any]) -> bool:
        """Keep a part that another host sealed. Returns whether it is here now."""
        with contextlib.ExitStack() as locks, self._failures_told(checkpoint, part):
            if self._fill(checkpoint, part, write, locks):
                self._seal(checkpoint, part, label)
        return checkpoint_layout.manifest_file(self.folder, checkpoint, part).exists()

    def read(self, checkpoint: str, part: str) -> Any:
        return read_part(checkpoint_layout.data_file(self.folder, checkpoint, part))

    def _partial(self, checkpoint: str, part: str) -> Path:
        return self.folder / checkpoint / f".{part}.{os.getpid()}.partial"

    def _fill(self, checkpoint: str, part: str, write: Writer, locks: contextlib.ExitStack) -> bool:
        """Write a part's bytes, and say whether they are to be sealed before `locks` is closed.

        One task of a host writes a part at a time. If it dies, the next one writes it again.
        """
        partial = self._partial(checkpoint, part)
        with self._failures_told(checkpoint, part):
            lock = locks.enter_context((self._link.folder / f"writing-{part}").open("w"))
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                locks.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked loader holds it too
                for stale in partial.parent.glob(f".{part}.*.partial"):
                    stale.unlink()
            if not checkpoint_layout.manifest_file(self.folder, checkpoint, part).exists():
                partial.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    write(file)
                return True
        return False

    def _seal(self, checkpoint: str, part: str, label: Mapping[str, Any]) -> None:
        partial = self._partial(checkpoint, part)
        facts = {"size": partial.stat().st_size, "sha256": digest_of(partial)}
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(checkpoint_layout.data_file(self.folder, checkpoint, part))
        checkpoint_layout.write_manifest(
            checkpoint_layout.manifest_file(self.folder, checkpoint, part),
            {"format": checkpoint_layout.FORMAT_VERSION, **facts, **label},
        )
        self._link.emit("saved", checkpoint=checkpoint, part=part, bytes=facts["size"])

    @contextlib.contextmanager
    def _failures_told(self, checkpoint: str, part: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                self._partial(checkpoint, part).unlink()
                self._partial(checkpoint, part).parent.rmdir()
            if not isinstance(error, FileNotFoundError):  # which is a checkpoint being pruned
                problem = f"{self._host} cannot write checkpoints: {error.strerror}"
                self._link.emit("warning", text=f"{problem}; the last good one is kept")
