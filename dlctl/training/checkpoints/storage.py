"""Writes checkpoint parts to this host's disk, and reads them back."""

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
from dlctl.protocol.checkpoint_layout import FORMAT_VERSION, PartManifest, data_file, manifest_file
from dlctl.protocol.files import digest_of
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_specs import TrainingTaskSpec

Writer = Callable[[IO[bytes]], None]


def part_writer(value: Any) -> Writer:
    """Return a function that writes a nested value as safetensors, with its structure as JSON."""
    tensors: list[Tensor] = []
    structure = json.dumps(to_json_tree(value, tensors))
    numbered = {str(number): tensor for number, tensor in enumerate(tensors)}
    return lambda file: write_tensors(file, numbered, {"dlctl": structure})


def read_part(path: Path) -> Any:
    """Read what `part_writer` wrote. The tensors are memory-mapped, so they load when used."""
    with safe_open(path, "pt") as file:
        tensors = [file.get_tensor(str(number)) for number in range(len(file.keys()))]
        return from_json_tree(json.loads(file.metadata()["dlctl"]), tensors)


class CheckpointStorage:
    """The checkpoint folder on this host, which the host's tasks share.

    Training waits only while a part's bytes go to the page cache. A background thread then
    finalizes the part: it checksums it, syncs it and writes its manifest. A copy in memory would
    be quicker still, but a run may have no room for one.
    """

    def __init__(self, context: TaskContext[TrainingTaskSpec], host: str) -> None:
        self.folder = context.folder / CHECKPOINTS
        self.finalize_seconds = 0.0
        """The CPU time that the background thread spent on the last write."""
        self._context, self._host = context, host
        self._finalizer = threading.Thread()

    @property
    def is_busy(self) -> bool:
        return self._finalizer.is_alive()

    def wait(self) -> None:
        """Wait until the last write is finalized."""
        if self.is_busy:
            self._finalizer.join()

    def write(
        self,
        checkpoint: str,
        parts: Mapping[str, Writer],
        manifest: PartManifest,
        on_finalized: Callable[[str, str], None] = lambda checkpoint, part: None,
    ) -> None:
        """Write these parts, except for any that another task on this host has written."""
        self.wait()
        with contextlib.ExitStack() as stack:
            written = [
                part
                for part, write in parts.items()
                if self._write_partial(checkpoint, part, write, stack)
            ]
            locks = stack.pop_all()

        def finalize_all() -> None:
            started_at = time.thread_time()
            with locks:
                for part in written:
                    with self._warning_on_failure(checkpoint, part):
                        self._finalize(checkpoint, part, manifest)
                        on_finalized(checkpoint, part)
            self.finalize_seconds = time.thread_time() - started_at

        self._finalizer = threading.Thread(target=finalize_all, daemon=True)
        self._finalizer.start()

    def store_copy(self, checkpoint: str, part: str, write: Writer, manifest: PartManifest) -> bool:
        """Store a part that came from another host. Return whether this host has it now."""
        with contextlib.ExitStack() as locks, self._warning_on_failure(checkpoint, part):
            if self._write_partial(checkpoint, part, write, locks):
                self._finalize(checkpoint, part, manifest)
        return manifest_file(self.folder, checkpoint, part).exists()

    def read(self, checkpoint: str, part: str) -> Any:
        return read_part(data_file(self.folder, checkpoint, part))

    def _partial_file(self, checkpoint: str, part: str) -> Path:
        return self.folder / checkpoint / f".{part}.{os.getpid()}.partial"

    def _write_partial(
        self, checkpoint: str, part: str, write: Writer, locks: contextlib.ExitStack
    ) -> bool:
        """Write a part to a temporary file. If this returns True, finalize it before `locks` ends.

        Only one task on a host writes a given part at a time. If that task dies, the next one to
        get the lock writes the part again.
        """
        partial = self._partial_file(checkpoint, part)
        with self._warning_on_failure(checkpoint, part):
            lock = locks.enter_context((self._context.folder / f"writing-{part}").open("w"))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                # Closing the file would not unlock it while a forked data loader has it open.
                locks.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                for stale in partial.parent.glob(f".{part}.*.partial"):
                    stale.unlink()
            if not manifest_file(self.folder, checkpoint, part).exists():
                partial.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    write(file)
                return True
        return False

    def _finalize(self, checkpoint: str, part: str, manifest: PartManifest) -> None:
        partial = self._partial_file(checkpoint, part)
        size, digest = partial.stat().st_size, digest_of(partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(data_file(self.folder, checkpoint, part))
        checkpoint_layout.write_manifest(
            manifest_file(self.folder, checkpoint, part),
            {"format": FORMAT_VERSION, "size": size, "sha256": digest, **manifest},
        )
        self._context.emit({"type": "saved", "checkpoint": checkpoint, "part": part, "bytes": size})

    @contextlib.contextmanager
    def _warning_on_failure(self, checkpoint: str, part: str) -> Iterator[None]:
        """Turn a disk error into a warning, and remove the temporary file. Training continues."""
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                self._partial_file(checkpoint, part).unlink()
                self._partial_file(checkpoint, part).parent.rmdir()
            if not isinstance(error, FileNotFoundError):  # That only means that it was pruned.
                problem = f"{self._host} cannot write checkpoints: {error.strerror}"
                text = f"{problem}; the last good one is kept"
                self._context.emit({"type": "warning", "text": text})
