"""The learning-rate scheduler, stepped after each update, evaluation or epoch."""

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

_KEY = ("scheduler",)
_TOTALS = ("total_steps", "num_training_steps")
_METRICS = ("metrics", "metric", "loss")


class LRSchedule:
    """This makes the run file's scheduler, and calls it in the way that it expects."""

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
        # An idle worker's optimizer has not stepped, nor has one that a ps task stands in for.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        if isinstance(settings, BuiltinScheduler):
            self._interval = "step"
            self._build_builtin(settings, optimizer, steps)
        else:
            self._interval, self._metric = settings.interval, settings.metric
            self._build(settings, optimizer, {"step": steps, "epoch": epochs}.get(self._interval))
        self._argument = _argument_of(self._scheduler)
        if self._metric and self._argument not in _METRICS:
            problem = f"has no effect, as {type(self._scheduler).__name__}.step takes no metric"
            raise SettingError((*_KEY, "metric"), problem, "remove it")

    def come_to(self, step: int, loss: float | None) -> None:
        """Step up to this update. Other workers may have made some since the last call."""
        for _ in range(self._step, step) if self._interval == "step" else ():
            self._advance(loss)
        self._step = step

    def after(self, interval: str, metrics: Mapping[str, float], usual_metric: str) -> None:
        """Step after an `epoch` or an `eval`, if that is the scheduler's interval."""
        if self._interval != interval:
            return
        if self._metric and metrics and self._metric not in metrics:
            hint = did_you_mean(self._metric, metrics) or f"the run has {', '.join(metrics)}"
            raise SettingError((*_KEY, "metric"), f"there is no {self._metric}", hint)
        self._advance(metrics.get(self._metric or usual_metric))

    def state(self) -> dict[str, Any]:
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

    def restore(self, saved: Mapping[str, Any], same_settings: bool) -> bool:
        """Return whether the schedule is the same. Another is stepped to where the run stands."""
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
        is_share = isinstance(settings.warmup, float)
        if settings.kind != "constant" or is_share:
            self._total = steps
            if steps is None:
                problem = "needs the number of steps, and data.train has no known length"
                raise SettingError(_KEY, problem, "set training.steps")
        warmup = math.ceil(settings.warmup * (steps or 0)) if is_share else int(settings.warmup)
        self._scheduler = _WarmupAndDecay(optimizer, settings.kind, warmup, steps or 0)

    def _build(
        self, factory: SchedulerFactory, optimizer: torch.optim.Optimizer, total: int | None
    ) -> None:
        names = parameter_names(resolve(factory, _KEY))
        if wanted := next((name for name in _TOTALS if name in names), None):
            self._total = factory.args.get(wanted, total)
            if total is None and wanted not in factory.args:
                raise SettingError(
                    _KEY,
                    f"{factory.factory} takes {wanted}, and the run has no known length",
                    f"set training.steps, or give {wanted} in its args",
                )
        self._scheduler = build(factory, _KEY, optimizer, **dict.fromkeys(_TOTALS, total))
        if not hasattr(self._scheduler, "step"):
            problem = f"{factory.factory} returned {type(self._scheduler).__name__}"
            raise SettingError(_KEY, problem, "return a torch.optim.lr_scheduler.LRScheduler")

    def _advance(self, metric: float | None) -> None:
        if self._advances == self._total:
            return  # fewer workers take more steps than it was made for
        self._advances += 1
        if self._interval == "step" and hasattr(self._scheduler, "step_update"):  # as timm's have
            self._scheduler.step_update(self._advances)
        elif self._argument == "epoch":
            self._scheduler.step(self._advances)
        elif self._argument is None:
            self._scheduler.step()
        elif metric is not None:
            self._scheduler.step(metric)


class _WarmupAndDecay:
    """This is the built-in scheduler. Unlike LambdaLR, it takes up groups that are added later."""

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


def _argument_of(scheduler: Any) -> str | None:
    """Return the name of the argument that a scheduler's `step` needs, if it needs one."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return "metrics"
    needed = [
        each.name
        for each in inspect.signature(scheduler.step).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if needed and (needed[1:] or needed[0] not in (*_METRICS, "epoch")):
        problem = f"{type(scheduler).__name__}.step needs {' and '.join(needed)}"
        raise SettingError(_KEY, problem, "dlctl can pass one argument, named metrics or epoch")
    return needed[0] if needed else None
