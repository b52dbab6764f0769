"""Decides which parts of a checkpoint a worker writes, and writes them."""

from __future__ import annotations

import copy
import time
from typing import Any

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.rows import local_part
from dlctl.model.tensors import to_host
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId, PartManifest
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.parts import (
    RankState,
    TrainState,
)
from dlctl.training.checkpoints.storage import part_writer
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import WorkerState
from dlctl.training.worker_state_dict import WorkerStateDict

# The parts that all workers share are written on this many hosts, so that one host can be lost.
_HOSTS_WITH_SHARED_PARTS = 2
# Until a save has been timed, its cost is guessed from this speed.
_GUESSED_BYTES_PER_SECOND = 500e6

_Snapshot = tuple[TrainState, RankState, dict[str, Any]]


class Checkpointer:
    """Saves a worker's state: with the other workers at a sync point, or alone in an emergency."""

    def __init__(self, worker: WorkerState, strategy: Strategy, state: WorkerStateDict) -> None:
        self._worker, self._strategy, self._state = worker, strategy, state
        self._runtime, self._storage = worker.runtime, worker.checkpoints.storage
        self._committed: _Snapshot | None = None
        self._prepared: _Snapshot | None = None
        self._last_saved: CheckpointId | None = None
        hosts = [peer.host for peer in self._runtime.peers]
        first_ranks = [hosts.index(host) for host in dict.fromkeys(hosts)]
        self._writes_train_state = self._runtime.rank in first_ranks[:_HOSTS_WITH_SHARED_PARTS]
        self._writes_shard = self._writes_train_state
        if worker.sharded:
            self._writes_shard = worker.sharded.groups.replica < _HOSTS_WITH_SHARED_PARTS

        # A checkpoint has the weights, and Adam's two moments of each one that is trained.
        trainable = (each for each in worker.engine.model.parameters() if each.requires_grad)
        size = 2 * sum(local_part(each).nbytes for each in trainable)
        left_out, parameters = worker.frozen.names, worker.engine.named_parameters().items()
        size += sum(local_part(each).nbytes for name, each in parameters if name not in left_out)
        worker.checkpoint_interval.restart(worker.progress.step, size / _GUESSED_BYTES_PER_SECOND)
        worker.saver.enable(self._on_commit, self._save_in_emergency)
        worker.saver.prepare_commit = self._prepare_commit

    def at_sync_point(self, save: bool) -> None:
        """Save a checkpoint if `save` is set and the state is new. This is a collective."""
        started_at, worker = time.monotonic(), self._worker
        save = save and self._checkpoint_id() != self._last_saved
        if save:
            worker.timeline.enter("checkpoint")
        self._strategy.at_sync_point(self._state.train_state, save)
        if not save:
            return
        worker.checkpoints.wait_for_last_save()
        with worker.saver.reading():
            self._write(is_emergency=False)
        worker.timeline.enter("waiting")
        local_cost = time.monotonic() - started_at + self._storage.finalize_seconds
        worker.checkpoint_interval.restart(worker.progress.step, max(all_gather_json(local_cost)))

    def _checkpoint_id(self) -> CheckpointId:
        progress = self._worker.progress
        return CheckpointId(self._runtime.generation, progress.step, progress.sync_points)

    def _prepare_commit(self) -> None:
        self._prepared = copy.deepcopy(self._state.snapshot())

    def _on_commit(self) -> CheckpointId:
        self._strategy.on_commit()
        if self._prepared:  # Only now is it known what all workers had done by that step.
            self._prepared[0]["progress"] = copy.deepcopy(self._worker.progress.state_dict())
            self._committed, self._prepared = self._prepared, None
        elif self._strategy.syncs_in_rounds:  # The steps of the next round will change this state.
            self._committed = copy.deepcopy(self._state.snapshot())
        return self._checkpoint_id()

    def _save_in_emergency(self) -> None:
        self._write(is_emergency=True)

    def _write(self, is_emergency: bool) -> None:
        state, strategy, device = self._state, self._strategy, self._runtime.device
        self._last_saved = self._checkpoint_id()
        train_state, rank_state, sharded_hooks = self._committed or state.snapshot()
        if strategy.syncs_in_rounds:  # Each worker's optimizer has its own state.
            rank_state = {**rank_state, "optimizer": state.optimizer_state()}
        if own := strategy.rank_state_dict():
            rank_state = {**rank_state, "strategy": own}
        parts: dict[str, object] = {}
        if any(rank_state.values()):
            parts[self._runtime.name.file_stem] = rank_state
        if (is_emergency or self._writes_shard) and not strategy.uses_ps_tasks:
            shard = state.shard(strategy)
            if sharded_hooks:
                shard["hooks"] = sharded_hooks
                shard["hooks_on_device"] = state_dict.device_flags(sharded_hooks, device)
            names = self._worker.engine.named_parameters().keys() & shard["model"].keys()
            weights = (local_part(shard["model"][name]) for name in names)
            # An emergency save must run no CUDA kernel: loading one at its first use can wait for
            # NCCL's stuck kernel. Copies to the host do not wait.
            if state_dict.has_nan(map(to_host, weights) if is_emergency else weights):
                return  # Keep the last good checkpoint. The next step will report the NaN.
            parts[state.own_shard] = shard
            if is_emergency or self._writes_train_state:
                parts[TRAIN_STATE] = train_state
        writers = {part: part_writer(value) for part, value in parts.items()}
        manifest: PartManifest = {
            "needs": [TRAIN_STATE, *state.shard_names],
            "examples": train_state["progress"]["examples"],
            # A worker may be behind the ps tasks' step, so its part goes with any later shards.
            "loose": strategy.uses_ps_tasks,
        }
        self._storage.write(str(self._last_saved), writers, manifest, self._replicate)

    def _replicate(self, checkpoint: str, part: str) -> None:
        if part == self._state.own_shard:
            self._worker.checkpoints.replicator.replicate(checkpoint, part)
