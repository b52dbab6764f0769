"""What a worker saves of itself, and how it takes that up again."""

from __future__ import annotations

from typing import Any

from dlctl.model.tensors import ModelTensors
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import Trainee


class WorkerStateDict:
    """The `course` and the `shard` are the same on all workers; `own` is each one's."""

    def __init__(self, trainee: Trainee) -> None:
        self._trainee, self._model = trainee, trainee.learner.model
        self._tensors, self._device = ModelTensors(self._model), trainee.post.device
        self._trainable_at_first = self._trainable()

    def course(self) -> dict[str, Any]:
        trainee = self._trainee
        return {
            "progress": vars(trainee.progress) | {"metrics": dict(trainee.progress.metrics)},
            "stop_wanted": trainee.context.stop_wanted,
            "length": [trainee.shape_of_run, trainee.steps],
            "schedule": trainee.schedule.state(),
            "groups": state_dict.groups_of(trainee.learner.optimizer, self._model),
            "settings": self._settings(),
            "thawed_or_frozen": sorted(self._trainable() ^ self._trainable_at_first),
        }

    def shard(self, strategy: Strategy) -> dict[str, Any]:
        extra_states = state_dict.extra_states(self._model)
        return {
            "model": {**ModelTensors(self._model).all(), **strategy.committed_tensors()},
            "extra_states": extra_states,
            "extra_states_on_device": state_dict.device_flags(extra_states, self._device),
            "optimizer": None if strategy.has_own_optimizer else self.optimizer(),
            "strategy": strategy.state(),
        }

    def own(self) -> dict[str, Any]:
        trainee = self._trainee
        hooks = trainee.hooks.states()
        return {
            "hooks": hooks,
            "hooks_on_device": state_dict.device_flags(hooks, self._device),
            "hooked_step": trainee.hooked_step if trainee.hooks.has("post_update") else 0,
            "scaler": trainee.learner.scaler.state_dict(),
            "means": trainee.means.sums,
        }

    def optimizer(self) -> dict[str, Any]:
        return state_dict.optimizer_state(self._trainee.learner.optimizer, self._model)

    def restore(self, origin: ResumePoint) -> dict[str, Any]:
        """Returns the strategy's state. Where ps tasks hold the weights, they restore those."""
        trainee, course, learner = self._trainee, origin.course, self._trainee.learner
        shards = [] if trainee.post.with_role("ps") else list(origin.shards())
        if shards:
            state_dict.restore_model(self._model, shards, origin.name)
        for name in self._tensors.parameters.keys() & course["thawed_or_frozen"]:
            self._tensors.parameters[name].requires_grad_(name not in self._trainable_at_first)
        unchanged = course["settings"] == self._settings()
        rates = trainee.schedule.restore(course["schedule"], unchanged) and unchanged
        state_dict.restore_groups(learner.optimizer, self._model, course["groups"], rates)

        own, is_mine = origin.own()
        saved = [each["optimizer"] for each in [*shards, own or {}] if each.get("optimizer")]
        if saved and not state_dict.restore_optimizer(learner.optimizer, self._model, saved):
            text = f"the checkpoint's optimizer is {saved[0]['kind']}, so this one starts anew"
            trainee.post.reporter.once("warning", text=text)
        elif saved:
            state_dict.restore_counters(learner.optimizer, course["groups"])
        if own:
            flags = own.get("hooks_on_device")
            trainee.hooks.restore(state_dict.placed(own["hooks"], flags, self._device))
            if own["scaler"]:
                learner.scaler.load_state_dict(own["scaler"])
            if is_mine:
                trainee.means.sums.update(own["means"])
                trainee.hooked_step = own.get("hooked_step", 0)
        trainee.context.stop_wanted = course["stop_wanted"] and not origin.is_resumed
        return shards[0]["strategy"] if shards else {}

    def _trainable(self) -> set[str]:
        return {name for name, each in self._tensors.parameters.items() if each.requires_grad}

    def _settings(self) -> str:
        return repr(self._trainee.post.config.model_dump(include={"optimizer", "scheduler"}))
