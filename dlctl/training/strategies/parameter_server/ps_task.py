"""The job of a run's ps task."""

from __future__ import annotations

from typing import Any

from dlctl.model.engine import build_model
from dlctl.model.optimizers import build_optimizer
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.storage import part_writer
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.strategies.parameter_server.sequencer import Order
from dlctl.training.strategies.parameter_server.server import Holder
from dlctl.training.strategies.parameter_server.shard import (
    Message,
    Shard,
    names_by_shard,
    rates_of,
)


def hold_parameters(post: TaskRuntime) -> None:
    post.reporter.doing("building model")
    holder = _RunHolder(post)
    if post.origin:
        holder.restore(post.origin)
    post.reporter.doing("training")
    post.reporter.timeline.begin("step")
    holder.run()
    post.rescue.disarm()


class _RunHolder(Holder):
    """The first worker's notes give it the run's course, so its checkpoints are whole."""

    def __init__(self, post: TaskRuntime) -> None:
        self._post, self._model = post, build_model(post.config)
        self._course: dict[str, Any] | None = None
        self._workers = [str(worker.name) for worker in post.with_role("worker")]
        self._unconfirmed: dict[str, int] = {}
        """Each worker's last step since the last pause, for which its hooks may not have run."""
        super().__init__(
            Shard(self._model, build_optimizer(post.config, self._model)),
            post.name,
            [colleague.name for colleague in post.colleagues],
            [worker.name for worker in post.with_role("worker")],
            post.line,
            post.config.strategy,
            post.config.training.clip_norm,
            post.reporter.timeline,
        )
        if post.rank == 0:
            self.changing = post.rescue.updating
            post.rescue.arm(self._checkpoint, self._save_all_shards)
        self._rates_at_first = list(map(rates_of, self.shard.optimizer.param_groups))

    def restore(self, origin: ResumePoint) -> None:
        shards, post = list(origin.shards()), self._post
        state_dict.restore_model(self._model, shards, origin.name)
        own = names_by_shard(self.shard.tensors, post.size)[post.rank]
        saved = [shard["optimizer"] for shard in shards]
        state_dict.restore_groups(self.shard.optimizer, self._model, origin.course["groups"], False)
        adapted = shards[post.rank % len(shards)]["adapted"]
        for group, rates in zip(self.shard.optimizer.param_groups, adapted, strict=False):
            group.update(rates)
        state_dict.restore_optimizer(self.shard.optimizer, self._model, saved, set(own))
        self.shard.hold(own)
        self.progress = Progress(**origin.course["progress"])

    def after(self, order: Order, request: Message) -> None:
        if order.action == "replace":
            self.shard.let_go_of_the_rest()
        elif order.action == "apply":
            self._post.reporter.stepped(self.progress.step, 0)
            self._unconfirmed |= {self._workers[n]: self.progress.step for n in order.workers}
        elif order.action == "note":
            self._course = request["course"]
            self._unconfirmed = {}
            self._post.rescue.waits_for_orders = self._post.rank > 0
            self.progress = Progress(**request["course"]["progress"])
            if request["save"]:
                self._timeline.enter("checkpoint")
                self._save()
        elif order.action == "save":
            self._save()
            self._post.vault.wait()

    def _checkpoint(self) -> CheckpointId:
        return CheckpointId(self._post.generation, self.progress.step, self.progress.pauses)

    def _save_all_shards(self) -> None:
        self.order_between_updates(Order("save", []))

    def _save(self) -> None:
        post, tensors = self._post, self.shard.changed_since(0)
        if self._course is None or state_dict.has_nan(tensors.values()):
            return
        optimizer = state_dict.optimizer_state(self.shard.optimizer, self._model)
        # Some optimizers keep state among their groups' numbers.
        groups = zip(self.shard.optimizer.param_groups, self._rates_at_first, strict=False)
        adapted = [
            {k: v for k, v in rates_of(now).items() if v != then.get(k)} for now, then in groups
        ]
        shard = {"model": tensors, "extra_states": {}, "optimizer": optimizer, "adapted": adapted}
        parts: dict[str, Any] = {f"shard-{post.rank}": shard}
        if post.rank == 0:
            parts[TRAIN_STATE] = self._course | {"progress": vars(self.progress)}
            parts[TRAIN_STATE]["unconfirmed"] = self._unconfirmed
        post.vault.write(
            str(self._checkpoint()),
            {part: part_writer(value) for part, value in parts.items()},
            post.replicas.offer,
            needs=[TRAIN_STATE, *(f"shard-{rank}" for rank in range(post.size))],
            examples=self.progress.examples,
        )
