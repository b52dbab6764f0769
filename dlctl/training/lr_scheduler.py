"""Builds the learning-rate scheduler, and steps it after each update, evaluation or epoch."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from dlctl.errors import SettingError, did_you_mean
from dlctl.model.factories import build, parameter_names, resolve
from dlctl.model.serialization import NotSerializableError, to_json_tree
from dlctl.spec.run.factory import SchedulerFactory
from dlctl.spec.run.scheduler import BuiltinScheduler
from dlctl.training.checkpoints.parts import SchedulerState

_KEY = ("scheduler",)
_TOTAL_ARGUMENTS = ("total_steps", "num_training_steps")
_METRIC_ARGUMENTS = ("metrics", "metric", "loss")


class LRSchedule:
    """Wraps the run file's scheduler, and calls it in the way that its signature expects."""

    def __init__(
        self,
        settings: SchedulerFactory | BuiltinScheduler | None,
        optimizer: torch.optim.Optimizer,
        steps: int | None,
        epochs: int | None,
    ) -> None:
        self._interval: str | None = None
        self._metric: str | None = None
        self._step = self._advances = 0
        self._total: int | None = None
        self._scheduler: Any
        if settings is None:
            return
        # The optimizer does not step on an idle worker, or when ps tasks make the updates.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        if isinstance(settings, BuiltinScheduler):
            self._interval = "step"
            self._build_builtin(settings, optimizer, steps)
        else:
            self._interval, self._metric = settings.interval, settings.metric
            self._build(settings, optimizer, {"step": steps, "epoch": epochs}.get(self._interval))
        self._argument = _required_step_argument(self._scheduler)
        if self._metric and self._argument not in _METRIC_ARGUMENTS:
            problem = f"has no effect, as {type(self._scheduler).__name__}.step takes no metric"
            raise SettingError((*_KEY, "metric"), problem, "remove it")

    def advance_to(self, step: int, loss: float | None) -> None:
        """Step a per-step scheduler up to this update. Other workers may have made several."""
        if self._interval == "step":
            for _ in range(self._step, step):
                self._advance(loss)
        self._step = step

    def after(self, interval: str, metrics: Mapping[str, float], default_metric: str) -> None:
        """Step after an `epoch` or an `eval`, if that is the scheduler's interval."""
        if self._interval != interval:
            return
        if self._metric and metrics and self._metric not in metrics:
            hint = did_you_mean(self._metric, metrics) or f"the run has {', '.join(metrics)}"
            raise SettingError((*_KEY, "metric"), f"there is no {self._metric}", hint)
        self._advance(metrics.get(self._metric or default_metric))

    def state_dict(self) -> SchedulerState:
        state = None
        if self._interval and hasattr(self._scheduler, "state_dict"):
            with contextlib.suppress(NotSerializableError):
                to_json_tree(self._scheduler.state_dict(), [])
                state = self._scheduler.state_dict()
        return {
            "step": self._step,
            "advances": self._advances,
            "total": self._total,
            "state": state,
        }

    def restore(self, saved: SchedulerState, same_settings: bool) -> bool:
        """Restore the schedule, and return whether it is the same one that was saved.

        A schedule that has changed is instead stepped from its start to the run's position.
        """
        is_same = same_settings and saved["total"] == self._total
        if is_same and saved["state"] is not None:
            self._scheduler.load_state_dict(saved["state"])
            self._advances = saved["advances"]
        elif self._interval:
            for _ in range(saved["step"] if self._interval == "step" else saved["advances"]):
                self._advance(None)
        self._step = saved["step"]
        return is_same

    def _build_builtin(
        self, settings: BuiltinScheduler, optimizer: torch.optim.Optimizer, steps: int | None
    ) -> None:
        is_fraction = isinstance(settings.warmup, float)
        if settings.kind != "constant" or is_fraction:
            self._total = steps
            if steps is None:
                problem = "needs the number of steps, and data.train has no known length"
                raise SettingError(_KEY, problem, "set training.steps")
        warmup = math.ceil(settings.warmup * (steps or 0)) if is_fraction else int(settings.warmup)
        self._scheduler = _WarmupAndDecay(optimizer, settings.kind, warmup, steps or 0)

    def _build(
        self, factory: SchedulerFactory, optimizer: torch.optim.Optimizer, total: int | None
    ) -> None:
        names = parameter_names(resolve(factory, _KEY))
        if wanted := next((name for name in _TOTAL_ARGUMENTS if name in names), None):
            self._total = factory.args.get(wanted, total)
            if total is None and wanted not in factory.args:
                raise SettingError(
                    _KEY,
                    f"{factory.factory} takes {wanted}, and the run has no known length",
                    f"set training.steps, or give {wanted} in its args",
                )
        self._scheduler = build(factory, _KEY, optimizer, **dict.fromkeys(_TOTAL_ARGUMENTS, total))
        if not hasattr(self._scheduler, "step"):
            problem = f"{factory.factory} returned {type(self._scheduler).__name__}"
            raise SettingError(_KEY, problem, "return a torch.optim.lr_scheduler.LRScheduler")

    def _advance(self, metric: float | None) -> None:
        if self._advances == self._total:
            return  # A run that has lost workers takes more steps than were planned.
        self._advances += 1
        # The schedulers of timm have `step_update`.
        if self._interval == "step" and hasattr(self._scheduler, "step_update"):
            self._scheduler.step_update(self._advances)
        elif self._argument == "epoch":
            self._scheduler.step(self._advances)
        elif self._argument is None:
            self._scheduler.step()
        elif metric is not None:
            self._scheduler.step(metric)


class _WarmupAndDecay:
    """The built-in scheduler. Unlike LambdaLR, it also covers groups that a hook adds later."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, kind: str, warmup: int, total: int
    ) -> None:
        self._optimizer, self._kind, self._warmup, self._total = optimizer, kind, warmup, total
        self._steps = -1
        self.step()

    def step(self) -> None:
        self._steps += 1
        done = (self._steps - self._warmup) / max(1, self._total - self._warmup)
        decays = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        factor = self._steps / self._warmup if self._steps < self._warmup else decays[self._kind]
        for group in self._optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._steps = state["steps"]


def _required_step_argument(scheduler: Any) -> str | None:
    """Return the name of the argument that a scheduler's `step` needs, if it needs one."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return "metrics"
    needed = [
        each.name
        for each in inspect.signature(scheduler.step).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if needed and (needed[1:] or needed[0] not in (*_METRIC_ARGUMENTS, "epoch")):
        problem = f"{type(scheduler).__name__}.step needs {' and '.join(needed)}"
        raise SettingError(_KEY, problem, "dlctl can pass one argument, named metrics or epoch")
    return needed[0] if needed else None
