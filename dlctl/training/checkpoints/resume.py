"""Reads the checkpoint that a generation resumes from."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import Any

from dlctl.protocol.checkpoint_layout import TRAIN_STATE, manifest_file
from dlctl.protocol.task_specs import ResumeSpec
from dlctl.training.checkpoints.parts import ModelShard, RankState, TrainState
from dlctl.training.checkpoints.state_dict import merge_shards
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.task import TaskRuntime


class ResumePoint:
    """The checkpoint that the launcher chose to resume from. Its parts are read on demand."""

    def __init__(self, runtime: TaskRuntime, storage: CheckpointStorage, spec: ResumeSpec) -> None:
        self.name = spec["name"]
        self.is_manual = spec["resumed"]
        """True after `--resume`, and false in a restart after a fault."""
        self._runtime, self._storage, self._spec = runtime, storage, spec

    @functools.cached_property
    def train_state(self) -> TrainState:
        return self._read(TRAIN_STATE)

    def shards(self) -> Iterator[ModelShard]:
        return map(self._read, self._spec["shards"])

    def worker_shard(self, own: str) -> ModelShard:
        """Return a worker's state as one shard. `own` is the name of the part that it would save.

        That part is enough if the checkpoint has it. Otherwise the rows of all shards are merged.
        """
        return merge_shards([self._read(own)] if own in self._spec["shards"] else self.shards())

    def rank_state(self) -> tuple[RankState | None, bool]:
        """Return the rank state for this worker, and whether this same worker saved it.

        A worker that died before it could save gets the state of a worker that survived.
        """
        part = self._spec["own"].get(str(self._runtime.name))
        return self._read(part) if part else None, part == self._runtime.name.file_stem

    def _read(self, part: str) -> Any:
        checkpoint = self._spec["parts"][part]
        with self._runtime.heartbeat.waiting():
            while not manifest_file(self._storage.folder, checkpoint, part).exists():
                time.sleep(0.005)  # Another task on this host is still receiving the part.
        return self._storage.read(checkpoint, part)
