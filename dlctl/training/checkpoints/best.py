"""Keeps the weights that scored best."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import nn

from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.model.safetensors_files import write_tensors
from dlctl.protocol.checkpoint_layout import BEST, CheckpointId
from dlctl.training.checkpoints.weights import model_weights
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime


class BestWeights:
    """It is the first worker's job, or for an evaluator's figures, the evaluator's."""

    def __init__(self, post: TaskRuntime, model: nn.Module) -> None:
        self._post, self._model, self._value = post, model, post.best_so_far
        settings = post.config.best
        by_evaluator = (
            settings and settings.metric.startswith("eval_") and post.with_role("evaluator")
        )
        is_mine = post.rank == 0 and post.role == ("evaluator" if by_evaluator else "worker")
        self._settings = settings if is_mine else None

    def consider(self, metrics: Mapping[str, float], progress: Progress, complete: bool) -> None:
        """`complete` says that all figures which the run makes have been made once."""
        if not (settings := self._settings):
            return
        value = metrics.get(settings.metric)
        if value is None and complete and self._post.config.checkpoint.best:
            report_missing_metric(self._post, ("checkpoint", "best"), settings.metric, metrics)
        if value is not None and math.isfinite(value) and settings.is_better(value, self._value):
            self._value, weights = value, model_weights(self._model)
            self._post.vault.write(
                f"{BEST}-{CheckpointId(self._post.generation, progress.step, progress.pauses)}",
                {BEST: lambda file: write_tensors(file, weights, {"format": "pt"})},
                needs=[BEST],
                metric=settings.metric,
                value=value,
                metrics={name: each for name, each in metrics.items() if math.isfinite(each)},
            )
            self._post.vault.wait()  # a restart would not score these weights again


def report_missing_metric(
    post: TaskRuntime, section: KeyPath, metric: str, metrics: Mapping[str, float]
) -> None:
    """Refuse a setting that names no metric of the run. If a hook may yet log it, only warn."""
    hint = did_you_mean(metric, metrics) or f"the run has {', '.join(metrics)}"
    error = SettingError((*section, "metric"), f"there is no {metric}", hint)
    if not post.config.hooks:
        raise error
    post.reporter.once("warning", text=f"{error.message} so far; {hint}")
