"""Saves the weights that have scored best, for `checkpoint.best` and early stopping."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from torch import nn

from dlctl.distributed.collectives import any_rank
from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.protocol.checkpoint_layout import BEST, CheckpointId
from dlctl.spec.run.recovery import BestSettings
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.checkpoints.weights import weights_writer
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.sharded_model import ShardedModel


class BestWeights:
    """Saves the model whenever the chosen metric improves.

    Only one task does so: the evaluator if it computes that metric, and otherwise the first worker.
    Under sharding, saving is a collective, as the other workers send their rows.
    `base_weights` returns the names of the weights to leave out.
    """

    def __init__(
        self,
        runtime: TaskRuntime,
        storage: CheckpointStorage,
        model: nn.Module,
        base_weights: Callable[[], Collection[str]],
        sharded: ShardedModel | None = None,
    ) -> None:
        self._runtime, self._storage, self._model, self._sharded = runtime, storage, model, sharded
        self._base_weights = base_weights
        self._best_value = runtime.context.spec["best"]
        self._settings = settings = runtime.config.best
        by_evaluator = (
            settings and settings.metric.startswith("eval_") and runtime.with_role("evaluator")
        )
        role = "evaluator" if by_evaluator else "worker"
        self._saves = runtime.rank == 0 and runtime.role == role

    def save_if_best(
        self, metrics: Mapping[str, float], progress: Progress, complete: bool
    ) -> None:
        """Save if the metric has improved. `complete` means that every metric exists by now."""
        if not (settings := self._settings):
            return
        is_best = self._saves and self._has_improved(settings, metrics, complete)
        if not (any_rank(is_best)[0] if self._sharded else is_best):
            return
        with weights_writer(self._model, self._sharded, self._base_weights()) as write:
            if is_best:
                self._best_value = value = metrics[settings.metric]
                finite = {name: each for name, each in metrics.items() if math.isfinite(each)}
                name = CheckpointId(self._runtime.generation, progress.step, progress.sync_points)
                self._storage.write(
                    f"{BEST}-{name}",
                    {BEST: write},
                    {"needs": [BEST], "metric": settings.metric, "value": value, "metrics": finite},
                )
                self._storage.wait()  # A restart would not score these weights again.

    def _has_improved(
        self, settings: BestSettings, metrics: Mapping[str, float], complete: bool
    ) -> bool:
        runtime, value = self._runtime, metrics.get(settings.metric)
        if value is None and complete and runtime.config.checkpoint.best:
            report_missing_metric(runtime, ("checkpoint", "best"), settings.metric, metrics)
        if value is None or not math.isfinite(value):
            return False
        return settings.is_better(value, self._best_value)


def report_missing_metric(
    runtime: TaskRuntime, section: KeyPath, metric: str, metrics: Mapping[str, float]
) -> None:
    """Refuse a setting that names no metric of the run. Only warn if a hook may still log it."""
    hint = did_you_mean(metric, metrics) or f"the run has {', '.join(metrics)}"
    error = SettingError((*section, "metric"), f"there is no {metric}", hint)
    if not runtime.config.hooks:
        raise error
    runtime.reporter.warn(f"{error.message} so far; {hint}")
