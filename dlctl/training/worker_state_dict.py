"""Converts a worker's state to the parts of a checkpoint, and restores the worker from them."""

from __future__ import annotations

from typing import Any

from dlctl.model.batches import tensors_in
from dlctl.model.frozen_weights import check_rebuilt
from dlctl.model.rows import SavedRows, has_rows_for, is_sharded
from dlctl.model.tensors import ModelTensors
from dlctl.protocol.checkpoint_layout import worker_shard
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.parts import (
    ModelShard,
    OptimizerState,
    RankState,
    TrainState,
    shard_name,
)
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import WorkerState


class WorkerStateDict:
    """Converts a worker's state to the parts of a checkpoint, and back."""

    def __init__(self, worker: WorkerState) -> None:
        self._worker, self._model = worker, worker.engine.model
        self._tensors, self._device = ModelTensors(self._model), worker.runtime.device
        self._initially_trainable = self._trainable()
        self.shard_names = [shard_name(0)]
        self.own_shard = self.shard_names[0]
        if worker.sharded:
            count = len(worker.sharded.groups.ranks)
            self.shard_names = [worker_shard(index, count) for index in range(count)]
            self.own_shard = self.shard_names[worker.sharded.groups.shard]

    def snapshot(self) -> tuple[TrainState, RankState, dict[str, Any]]:
        """Return the train state, the rank state, and the hooks' state that goes in the shard."""
        hooks = self._worker.hooks.state_dict()
        sharded = {name: s for name, s in hooks.items() if any(map(is_sharded, tensors_in(s)))}
        own = {name: state for name, state in hooks.items() if name not in sharded}
        return self.train_state(), self._rank_state(own), sharded

    def train_state(self) -> TrainState:
        worker, engine = self._worker, self._worker.engine
        return {
            "progress": worker.progress.state_dict(),
            "stop_wanted": worker.hook_context.stop_wanted,
            "length": [worker.length_settings, worker.total_steps],
            "schedule": worker.lr_schedule.state_dict(),
            "groups": state_dict.named_param_groups(engine.optimizer, engine.named_parameters()),
            "settings": self._optimizer_settings(),
            "thawed_or_frozen": sorted(self._trainable() ^ self._initially_trainable),
            "rebuilt": worker.frozen.as_last_checked(),
        }

    def shard(self, strategy: Strategy) -> ModelShard:
        extra_states = state_dict.extra_states(self._model)
        tensors = {**ModelTensors(self._model).all(), **self._worker.engine.named_parameters()}
        rebuilt = self._worker.frozen.left_out_of_checkpoint()
        tensors = {name: tensor for name, tensor in tensors.items() if name not in rebuilt}
        # Under sharding, a worker that takes another's rank state would find the wrong rows there.
        has_optimizer = self._worker.sharded or not strategy.syncs_in_rounds
        return {
            "model": {**tensors, **strategy.committed_tensors()},
            "rebuilt": rebuilt,
            "extra_states": extra_states,
            "extra_states_on_device": state_dict.device_flags(extra_states, self._device),
            "optimizer": self.optimizer_state() if has_optimizer else None,
            "strategy": strategy.state_dict(),
        }

    def _rank_state(self, hooks: dict[str, Any]) -> RankState:
        worker = self._worker
        return {
            "hooks": hooks,
            "hooks_on_device": state_dict.device_flags(hooks, self._device),
            "hooked_step": worker.last_hooked_step if worker.hooks.has("post_update") else 0,
            "scaler": worker.engine.scaler.state_dict(),
            "means": worker.epoch_metrics.sums,
        }

    def optimizer_state(self) -> OptimizerState:
        engine = self._worker.engine
        return state_dict.optimizer_state(engine.optimizer, engine.named_parameters())

    def restore(self, checkpoint: ResumePoint) -> tuple[dict[str, Any], dict[str, Any]]:
        """Restore the worker, and return the strategy's saved state: the shared, and its own.

        Where ps tasks hold the weights and the optimizer state, the ps tasks restore those.
        """
        worker, train_state = self._worker, checkpoint.train_state
        optimizer, groups = worker.engine.optimizer, train_state["groups"]
        uses_ps_tasks = worker.runtime.config.strategy.traits.uses_ps_tasks
        shards = [] if uses_ps_tasks else [checkpoint.worker_shard(self.own_shard)]
        rebuilt = shards[0].get("rebuilt", {}) if shards else train_state.get("rebuilt", {})
        check_rebuilt(worker.frozen.built, rebuilt, checkpoint.name)
        # A pretrained model's base weights stay known, even if the checkpoint has saved them all.
        if rebuilt or not worker.runtime.config.pretrained:
            worker.frozen.keep_only(set(rebuilt).difference(*(each["model"] for each in shards)))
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
        own = rank_state.get("optimizer") if rank_state else None
        # A worker that failed on a NaN gradient has saved moments that would make it fail again.
        if own and self._has_own_rows(own) and not state_dict.has_nan(tensors_in(own["state"])):
            candidates = [own]
        saved = [each for each in candidates if each]
        if saved and not state_dict.restore_optimizer(optimizer, self._model, saved):
            text = f"the checkpoint's optimizer is {saved[0]['kind']}, so this one starts anew"
            worker.runtime.reporter.warn(text)
        elif saved:
            state_dict.restore_group_counters(optimizer, groups)

        if rank_state:
            self._restore_rank_state(rank_state, saved_by_this_worker)
        for shard in shards:
            self._restore_hooks(shard.get("hooks", {}), shard.get("hooks_on_device"))
        worker.hook_context.stop_wanted = train_state["stop_wanted"] and not checkpoint.is_manual
        own_state = rank_state.get("strategy", {}) if rank_state else {}
        return shards[0]["strategy"] if shards else {}, own_state

    def _restore_rank_state(self, state: RankState, saved_by_this_worker: bool) -> None:
        worker = self._worker
        self._restore_hooks(state["hooks"], state.get("hooks_on_device"))
        if state["scaler"]:
            worker.engine.scaler.load_state_dict(state["scaler"])
        if saved_by_this_worker:  # Another worker's sums would be counted twice.
            worker.epoch_metrics.sums.update(state["means"])
            worker.last_hooked_step = state.get("hooked_step", 0)

    def _restore_hooks(self, states: dict[str, Any], on_device: list[bool] | None) -> None:
        hooks, sharded = self._worker.hooks, self._worker.sharded
        empty_shard = sharded.empty_shard if sharded else None
        hooks.load_state_dict(state_dict.to_devices(states, on_device, self._device, empty_shard))

    def _has_own_rows(self, optimizer: OptimizerState) -> bool:
        """Return whether one worker's optimizer state has all the rows that this worker needs."""
        return all(
            has_rows_for(self._tensors.parameters[name], value)
            for name, state in optimizer["state"].items()
            for value in state.values()
            if isinstance(value, SavedRows)
        )

    def _trainable(self) -> set[str]:
        return {name for name, each in self._tensors.parameters.items() if each.requires_grad}

    def _optimizer_settings(self) -> str:
        return repr(self._worker.runtime.config.model_dump(include={"optimizer", "scheduler"}))
