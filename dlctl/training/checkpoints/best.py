"""Saves the weights that have scored best, for `checkpoint.best` and early stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import nn

from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.model.safetensors_files import write_tensors
from dlctl.protocol.checkpoint_layout import BEST, CheckpointId
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.checkpoints.weights import model_weights
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime


class BestWeights:
    """Saves the model whenever the chosen metric improves.

    Only one task does so: the evaluator if it computes that metric, and otherwise the first worker.
    """

    def __init__(self, runtime: TaskRuntime, storage: CheckpointStorage, model: nn.Module) -> None:
        self._runtime, self._storage, self._model = runtime, storage, model
        self._best_value = runtime.context.spec["best"]
        settings = runtime.config.best
        by_evaluator = (
            settings and settings.metric.startswith("eval_") and runtime.with_role("evaluator")
        )
        saves = runtime.rank == 0 and runtime.role == ("evaluator" if by_evaluator else "worker")
        self._settings = settings if saves else None

    def save_if_best(
        self, metrics: Mapping[str, float], progress: Progress, complete: bool
    ) -> None:
        """Save if the metric has improved. `complete` means that every metric exists by now."""
        if not (settings := self._settings):
            return
        runtime, value = self._runtime, metrics.get(settings.metric)
        if value is None and complete and runtime.config.checkpoint.best:
            report_missing_metric(runtime, ("checkpoint", "best"), settings.metric, metrics)
        if value is None or not math.isfinite(value):
            return
        if settings.is_better(value, self._best_value):
            self._best_value, weights = value, model_weights(self._model)
            finite = {name: each for name, each in metrics.items() if math.isfinite(each)}
            self._storage.write(
                f"{BEST}-{CheckpointId(runtime.generation, progress.step, progress.sync_points)}",
                {BEST: lambda file: write_tensors(file, weights, {"format": "pt"})},
                {"needs": [BEST], "metric": settings.metric, "value": value, "metrics": finite},
            )
            self._storage.wait()  # A restart would not score these weights again.


def report_missing_metric(
    runtime: TaskRuntime, section: KeyPath, metric: str, metrics: Mapping[str, float]
) -> None:
    """Refuse a setting that names no metric of the run. Only warn if a hook may still log it."""
    hint = did_you_mean(metric, metrics) or f"the run has {', '.join(metrics)}"
    error = SettingError((*section, "metric"), f"there is no {metric}", hint)
    if not runtime.config.hooks:
        raise error
    runtime.reporter.warn(f"{error.message} so far; {hint}")
