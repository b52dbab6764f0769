"""Saves a worker's state: with the others in a pause, or alone when the generation ends."""

from __future__ import annotations

import copy
import time
from typing import Any

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.tensors import to_host
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.training.checkpoints.interval import CheckpointInterval
from dlctl.training.checkpoints.state_dict import has_nan
from dlctl.training.checkpoints.storage import part_writer
from dlctl.training.checkpoints.worker_state import WorkerStateDict
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import Trainee

SHARD = "shard-0"
_COPIES = 2


class Checkpointer:
    def __init__(self, trainee: Trainee, strategy: Strategy, state: WorkerStateDict) -> None:
        self._post, self._trainee = trainee.post, trainee
        self._strategy, self._state = strategy, state
        self._committed: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._saved: CheckpointId | None = None
        weights = sum(each.nbytes for each in trainee.learner.model.parameters())
        self.cadence = CheckpointInterval(
            self._post.config.checkpoint.every, trainee.progress.step, 3 * weights
        )
        hosts = [colleague.host for colleague in self._post.colleagues]
        firsts = [hosts.index(host) for host in dict.fromkeys(hosts)]
        self._writes_for_all = self._post.rank in firsts[:_COPIES]
        trainee.checkpoint_is_due = self._is_due
        self._post.rescue.arm(self._note_commit, self._save_alone)

    def after_pause(self, save: bool) -> None:
        """A collective."""
        began, post = time.monotonic(), self._post
        save = save and self._name() != self._saved
        if save:
            self._trainee.timeline.enter("checkpoint")
        self._strategy.note_pause(self._state.course, save)
        if not save:
            return
        with post.rescue.reading():
            self._write(self._writes_for_all)
        self._trainee.timeline.enter("waiting")
        cost = max(all_gather_json(time.monotonic() - began + post.vault.sealing_seconds))
        self.cadence.saved(self._trainee.progress.step, cost)

    def _is_due(self, step: int) -> bool:
        by_time = step < self.cadence.due_step
        return self.cadence.is_due(step) and not (by_time and self._post.vault.is_busy)

    def _name(self) -> CheckpointId:
        progress = self._trainee.progress
        return CheckpointId(self._post.generation, progress.step, progress.pauses)

    def _note_commit(self) -> CheckpointId:
        self._strategy.note_commit()
        if self._strategy.has_own_optimizer:  # its steps go on past the commit
            self._committed = copy.deepcopy((self._state.course(), self._state.own()))
        return self._name()

    def _save_alone(self) -> None:
        self._write(for_all=True, is_emergency=True)

    def _write(self, for_all: bool, is_emergency: bool = False) -> None:
        post, strategy = self._post, self._strategy
        self._saved = self._name()
        course, own = self._committed or (self._state.course(), self._state.own())
        if strategy.has_own_optimizer:
            own = own | {"optimizer": self._state.optimizer()}
        parts = {post.name.file_stem: own} if any(own.values()) else {}
        holders = post.with_role("ps")
        if for_all and not holders:
            shard = self._state.shard(strategy)
            weights = (shard["model"][n] for n, _ in self._trainee.learner.model.named_parameters())
            # CUDA loads a kernel at its first use, which can wait for NCCL's to end. Copies do not.
            if has_nan(map(to_host, weights) if is_emergency else weights):
                return  # the next step will say so, and the last checkpoint must stay the last
            parts |= {SHARD: shard, TRAIN_STATE: course}
        writers = {part: part_writer(value) for part, value in parts.items()}
        # A worker under ps tasks is not at their step, and its part goes with any later shards.
        label: dict[str, Any] = {
            "needs": [TRAIN_STATE, SHARD],
            "examples": course["progress"]["examples"],
        }
        post.vault.write(str(self._saved), writers, **label, loose=bool(holders))
