"""Brings together the objects through which a task saves, copies and loads checkpoints."""

from __future__ import annotations

from dlctl.model.frozen_weights import Checksums
from dlctl.training.checkpoints.emergency import EmergencySaver
from dlctl.training.checkpoints.replication import CheckpointReplicator, copy_parts_for_resume
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.task import TaskRuntime


class CheckpointManager:
    """A task's access to checkpoints. Creating one starts the emergency-save thread."""

    def __init__(self, runtime: TaskRuntime) -> None:
        self._runtime = runtime
        self.storage = CheckpointStorage(runtime.context, runtime.host)
        self.saver = EmergencySaver(
            runtime.context, self.storage, runtime.reporter, runtime.streams
        )
        self.replicator = CheckpointReplicator(runtime, self.storage)
        spec = runtime.context.spec["origin"]
        self.resume_point = ResumePoint(runtime, self.storage, spec) if spec else None
        """The checkpoint that this generation resumes from, or None in a new run."""

    @property
    def rebuilt(self) -> Checksums:
        """The frozen weights that the checkpoint to resume from has left out."""
        return self.resume_point.train_state.get("rebuilt", {}) if self.resume_point else {}

    def start_transfers(self) -> None:
        """Start replication, and copy the resume checkpoint to the hosts that lack it.

        Every task calls this once it has connected to its peers.
        """
        self.replicator.start()
        if spec := self._runtime.context.spec["origin"]:
            copy_parts_for_resume(self._runtime, self.storage, spec["transfers"])

    @property
    def is_busy(self) -> bool:
        """Whether the last checkpoint is still being finalized, or copied to another host."""
        return self.storage.is_busy or self.replicator.is_busy

    def wait_for_last_save(self) -> None:
        """Wait before the next save. Otherwise a slow link might never copy all of any one."""
        self.storage.wait()
        if self.replicator.is_busy:
            with self._runtime.heartbeat.waiting():
                self.replicator.wait()

    def wait_for_writes_and_copies(self) -> None:
        self.storage.wait()
        with self._runtime.heartbeat.waiting():
            self.replicator.finish()
