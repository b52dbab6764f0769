"""The main function of a run's ps task: a parameter server that also saves checkpoints."""

from __future__ import annotations

from dlctl.model.frozen_weights import check_rebuilt
from dlctl.model.optimizers import build_optimizer
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.checkpoints.parts import ModelShard, TrainState, shard_name
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.storage import part_writer
from dlctl.training.model_building import build_as_saved
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.strategies.parameter_server.messages import Instruction, WorkerMessage
from dlctl.training.strategies.parameter_server.server import ParameterServer
from dlctl.training.strategies.parameter_server.shard import (
    Shard,
    hyperparameters_of,
    names_by_shard,
)


def run_ps_task(runtime: TaskRuntime, checkpoints: CheckpointManager) -> None:
    runtime.reporter.set_activity("building model")
    server = _CheckpointingServer(runtime, checkpoints)
    if checkpoints.resume_point:
        server.restore(checkpoints.resume_point)
    runtime.reporter.set_activity("training")
    runtime.timeline.begin_phase("step")
    server.run()
    checkpoints.saver.disable()


class _CheckpointingServer(ParameterServer):
    """A parameter server that saves its shard.

    The first worker sends the train state at each sync point, so the ps tasks can write a complete
    checkpoint without any worker.
    """

    def __init__(self, runtime: TaskRuntime, checkpoints: CheckpointManager) -> None:
        config, workers = runtime.config, [each.name for each in runtime.with_role("worker")]
        self._runtime, self._checkpoints = runtime, checkpoints
        rebuilt = checkpoints.rebuilt
        self._model, built = build_as_saved(config, rebuilt)
        trains_one = any(p.requires_grad for n, p in self._model.named_parameters() if n in rebuilt)
        if checkpoints.resume_point and (config.hooks or config.step or trains_one):
            check_rebuilt(built, rebuilt, checkpoints.resume_point.name)
        self._train_state: TrainState | None = None
        self._worker_names = list(map(str, workers))
        self._unconfirmed: dict[str, int] = {}
        """Each worker's last step since the last sync point. Its hooks may not have run for it."""
        super().__init__(
            Shard(self._model, build_optimizer(config, self._model)),
            runtime.name,
            [peer.name for peer in runtime.peers],
            workers,
            runtime.open_channel,
            config.strategy,
            config.training.clip_norm,
            runtime.timeline,
        )
        self._names = names_by_shard(self.shard.tensors, runtime.world_size)[runtime.rank]
        self.shard.hold_as_built(self._names)
        if runtime.rank == 0:
            self.updating = checkpoints.saver.updating
            checkpoints.saver.enable(self._checkpoint_id, self._save_all_shards)
        self._initial_groups = list(map(hyperparameters_of, self.shard.optimizer.param_groups))

    def restore(self, checkpoint: ResumePoint) -> None:
        """Load this task's tensors, which may be spread over any of the checkpoint's shards."""
        shards, runtime, optimizer = list(checkpoint.shards()), self._runtime, self.shard.optimizer
        state_dict.restore_model(self._model, shards, checkpoint.name)
        names = {name for shard in shards for name in shard["model"]}.intersection(self._names)
        state_dict.restore_param_groups(
            optimizer, self._model, checkpoint.train_state["groups"], with_hyperparameters=False
        )
        adapted = shards[runtime.rank % len(shards)]["adapted"]
        for group, values in zip(optimizer.param_groups, adapted, strict=False):
            group.update(values)
        saved = [state for shard in shards if (state := shard["optimizer"])]
        state_dict.restore_optimizer(optimizer, self._model, saved, only=names)
        self.shard.mark_changed(name for name in self._names if name in names)
        self.progress = Progress.from_state_dict(checkpoint.train_state["progress"])

    def after_instruction(self, instruction: Instruction, message: WorkerMessage) -> None:
        if instruction.action == "replace":
            self.shard.free_other_shards()
        elif instruction.action == "apply":
            step = self.progress.step
            self._runtime.reporter.report_step(step, 0)
            self._unconfirmed |= {self._worker_names[each]: step for each in instruction.workers}
        elif instruction.action == "train_state":
            self._train_state, self._unconfirmed = message["train_state"], {}
            self._checkpoints.saver.saves_only_on_instruction = self._runtime.rank > 0
            self.progress = Progress.from_state_dict(self._train_state["progress"])
            if message["save"]:
                self._timeline.enter("checkpoint")
                self._save()
        elif instruction.action == "save":
            self._save()
            self._checkpoints.storage.wait()

    def _checkpoint_id(self) -> CheckpointId:
        return CheckpointId(self._runtime.generation, self.progress.step, self.progress.sync_points)

    def _save_all_shards(self) -> None:
        self.run_on_all_shards(Instruction("save", []))

    def _save(self) -> None:
        runtime, tensors, optimizer = (
            self._runtime,
            self.shard.changed_since(0),
            self.shard.optimizer,
        )
        if self._train_state is None or state_dict.has_nan(tensors.values()):
            return
        # Some optimizers keep state among the numbers in their parameter groups.
        adapted = [
            {key: value for key, value in hyperparameters_of(now).items() if value != then.get(key)}
            for now, then in zip(optimizer.param_groups, self._initial_groups, strict=False)
        ]
        shard: ModelShard = {
            "model": tensors,
            "rebuilt": self._train_state.get("rebuilt", {}),
            "extra_states": {},
            "optimizer": state_dict.optimizer_state(
                optimizer, dict(self._model.named_parameters())
            ),
            "adapted": adapted,
        }
        parts = {shard_name(runtime.rank): part_writer(shard)}
        if runtime.rank == 0:
            train_state: TrainState = {
                **self._train_state,
                "progress": self.progress.state_dict(),
                "unconfirmed": self._unconfirmed,
            }
            parts[TRAIN_STATE] = part_writer(train_state)
        needs = [TRAIN_STATE, *map(shard_name, range(runtime.world_size))]
        self._checkpoints.storage.write(
            str(self._checkpoint_id()),
            parts,
            {"needs": needs, "examples": self.progress.examples},
            on_finalized=self._checkpoints.replicator.replicate,
        )
