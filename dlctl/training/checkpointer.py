"""Saves a worker's state to checkpoints, and restores the worker from one."""

from __future__ import annotations

import copy
import time
from typing import Any

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.tensors import ModelTensors, to_host
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId, PartManifest
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.parts import (
    ModelShard,
    OptimizerState,
    RankState,
    TrainState,
    shard_name,
)
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.storage import part_writer
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import WorkerState

_SHARD = shard_name(0)
# The parts that all workers share are written on this many hosts, so that one host can be lost.
_HOSTS_WITH_SHARED_PARTS = 2
# Until a save has been timed, its cost is guessed from this speed.
_GUESSED_BYTES_PER_SECOND = 500e6


class Checkpointer:
    """Saves a worker's state: with the other workers at a sync point, or alone in an emergency."""

    def __init__(self, worker: WorkerState, strategy: Strategy, state: WorkerStateDict) -> None:
        self._worker, self._strategy, self._state = worker, strategy, state
        self._runtime, self._storage = worker.runtime, worker.checkpoints.storage
        self._committed: tuple[TrainState, RankState] | None = None
        self._last_saved: CheckpointId | None = None
        hosts = [peer.host for peer in self._runtime.peers]
        first_ranks = [hosts.index(host) for host in dict.fromkeys(hosts)]
        self._writes_shared_parts = self._runtime.rank in first_ranks[:_HOSTS_WITH_SHARED_PARTS]

        # With Adam's two moments, a checkpoint is three times the size of the weights.
        size = 3 * sum(each.nbytes for each in worker.engine.model.parameters())
        worker.checkpoint_interval.restart(worker.progress.step, size / _GUESSED_BYTES_PER_SECOND)
        worker.saver.enable(self._on_commit, self._save_in_emergency)

    def at_sync_point(self, save: bool) -> None:
        """Save a checkpoint if `save` is set and the state is new. This is a collective."""
        started_at, worker = time.monotonic(), self._worker
        save = save and self._checkpoint_id() != self._last_saved
        if save:
            worker.timeline.enter("checkpoint")
        self._strategy.at_sync_point(self._state.train_state, save)
        if not save:
            return
        with worker.saver.reading():
            self._write(self._writes_shared_parts)
        worker.timeline.enter("waiting")
        local_cost = time.monotonic() - started_at + self._storage.finalize_seconds
        worker.checkpoint_interval.restart(worker.progress.step, max(all_gather_json(local_cost)))

    def _checkpoint_id(self) -> CheckpointId:
        progress = self._worker.progress
        return CheckpointId(self._runtime.generation, progress.step, progress.sync_points)

    def _on_commit(self) -> CheckpointId:
        self._strategy.on_commit()
        if self._strategy.syncs_in_rounds:  # The steps of the next round will change this state.
            self._committed = copy.deepcopy((self._state.train_state(), self._state.rank_state()))
        return self._checkpoint_id()

    def _save_in_emergency(self) -> None:
        self._write(with_shared_parts=True, is_emergency=True)

    def _write(self, with_shared_parts: bool, is_emergency: bool = False) -> None:
        state, strategy = self._state, self._strategy
        self._last_saved = self._checkpoint_id()
        train_state, rank_state = self._committed or (state.train_state(), state.rank_state())
        if strategy.syncs_in_rounds:  # Each worker's optimizer has its own state.
            rank_state = {**rank_state, "optimizer": state.optimizer_state()}
        parts: dict[str, object] = {}
        if any(rank_state.values()):
            parts[self._runtime.name.file_stem] = rank_state
        if with_shared_parts and not strategy.uses_ps_tasks:
            shard = state.shard(strategy)
            names = (name for name, _ in self._worker.engine.model.named_parameters())
            weights = (shard["model"][name] for name in names)
            # An emergency save must run no CUDA kernel: loading one at its first use can wait for
            # NCCL's stuck kernel. Copies to the host do not wait.
            if state_dict.has_nan(map(to_host, weights) if is_emergency else weights):
                return  # Keep the last good checkpoint. The next step will report the NaN.
            parts |= {_SHARD: shard, TRAIN_STATE: train_state}
        writers = {part: part_writer(value) for part, value in parts.items()}
        manifest: PartManifest = {
            "needs": [TRAIN_STATE, _SHARD],
            "examples": train_state["progress"]["examples"],
            # A worker may be behind the ps tasks' step, so its part goes with any later shards.
            "loose": strategy.uses_ps_tasks,
        }
        self._storage.write(str(self._last_saved), writers, manifest)


class WorkerStateDict:
    """Converts a worker's state to the parts of a checkpoint, and back."""

    def __init__(self, worker: WorkerState) -> None:
        self._worker, self._model = worker, worker.engine.model
        self._tensors, self._device = ModelTensors(self._model), worker.runtime.device
        self._initially_trainable = self._trainable()

    def train_state(self) -> TrainState:
        worker = self._worker
        return {
            "progress": worker.progress.state_dict(),
            "stop_wanted": worker.hook_context.stop_wanted,
            "length": [worker.length_settings, worker.total_steps],
            "schedule": worker.lr_schedule.state_dict(),
            "groups": state_dict.named_param_groups(worker.engine.optimizer, self._model),
            "settings": self._optimizer_settings(),
            "thawed_or_frozen": sorted(self._trainable() ^ self._initially_trainable),
        }

    def shard(self, strategy: Strategy) -> ModelShard:
        extra_states = state_dict.extra_states(self._model)
        return {
            "model": {**ModelTensors(self._model).all(), **strategy.committed_tensors()},
            "extra_states": extra_states,
            "extra_states_on_device": state_dict.device_flags(extra_states, self._device),
            "optimizer": None if strategy.syncs_in_rounds else self.optimizer_state(),
            "strategy": strategy.state_dict(),
        }

    def rank_state(self) -> RankState:
        worker = self._worker
        hooks = worker.hooks.state_dict()
        return {
            "hooks": hooks,
            "hooks_on_device": state_dict.device_flags(hooks, self._device),
            "hooked_step": worker.last_hooked_step if worker.hooks.has("post_update") else 0,
            "scaler": worker.engine.scaler.state_dict(),
            "means": worker.epoch_metrics.sums,
        }

    def optimizer_state(self) -> OptimizerState:
        return state_dict.optimizer_state(self._worker.engine.optimizer, self._model)

    def restore(self, checkpoint: ResumePoint) -> dict[str, Any]:
        """Restore the worker, and return the strategy's saved state.

        Where ps tasks hold the weights and the optimizer state, the ps tasks restore those.
        """
        worker, train_state = self._worker, checkpoint.train_state
        optimizer, groups = worker.engine.optimizer, train_state["groups"]
        uses_ps_tasks = worker.runtime.config.strategy.traits.uses_ps_tasks
        shards = [] if uses_ps_tasks else list(checkpoint.shards())
        if shards:
            state_dict.restore_model(self._model, shards, checkpoint.name)
        for name in self._tensors.parameters.keys() & train_state["thawed_or_frozen"]:
            self._tensors.parameters[name].requires_grad_(name not in self._initially_trainable)

        same_settings = train_state["settings"] == self._optimizer_settings()
        same_schedule = worker.lr_schedule.restore(train_state["schedule"], same_settings)
        state_dict.restore_param_groups(
            optimizer, self._model, groups, with_hyperparameters=same_settings and same_schedule
        )

        rank_state, saved_by_this_worker = checkpoint.rank_state()
        candidates = [shard["optimizer"] for shard in shards]
        candidates.append(rank_state.get("optimizer") if rank_state else None)
        saved = [each for each in candidates if each]
        if saved and not state_dict.restore_optimizer(optimizer, self._model, saved):
            text = f"the checkpoint's optimizer is {saved[0]['kind']}, so this one starts anew"
            worker.runtime.reporter.warn(text)
        elif saved:
            state_dict.restore_group_counters(optimizer, groups)

        if rank_state:
            self._restore_rank_state(rank_state, saved_by_this_worker)
        worker.hook_context.stop_wanted = train_state["stop_wanted"] and not checkpoint.is_manual
        return shards[0]["strategy"] if shards else {}

    def _restore_rank_state(self, state: RankState, saved_by_this_worker: bool) -> None:
        worker, flags = self._worker, state.get("hooks_on_device")
        worker.hooks.load_state_dict(state_dict.to_devices(state["hooks"], flags, self._device))
        if state["scaler"]:
            worker.engine.scaler.load_state_dict(state["scaler"])
        if saved_by_this_worker:  # Another worker's sums would be counted twice.
            worker.epoch_metrics.sums.update(state["means"])
            worker.last_hooked_step = state.get("hooked_step", 0)

    def _trainable(self) -> set[str]:
        return {name for name, each in self._tensors.parameters.items() if each.requires_grad}

    def _optimizer_settings(self) -> str:
        return repr(self._worker.runtime.config.model_dump(include={"optimizer", "scheduler"}))
