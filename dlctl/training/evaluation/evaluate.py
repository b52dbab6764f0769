"""Scores the model on every evaluation example exactly once, on any number of workers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dlctl.data.loader import BatchLoader, StepBatches
from dlctl.distributed.collectives import all_gather_json, any_rank
from dlctl.errors import SettingError, TrainingError
from dlctl.model.batches import to_device
from dlctl.model.engine import Batch
from dlctl.model.factories import build_function
from dlctl.model.seeding import seed_everything
from dlctl.model.step_function import StepFunction, forward, metric_outputs
from dlctl.training.evaluation.predictions import Predictions
from dlctl.training.metrics import WeightedMeans
from dlctl.training.runtime.task import TaskRuntime


class Evaluation:
    """Computes the loss, the accuracy and the user's metrics on data.eval."""

    def __init__(
        self,
        runtime: TaskRuntime,
        loader: BatchLoader,
        model: nn.Module,
        step_function: StepFunction,
    ) -> None:
        self._loader, self._model, self._step_function = loader, model, step_function
        self._device, self._timeline = runtime.device, runtime.timeline
        self._metrics: dict[str, Callable[..., Any]] = {
            name: build_function(function, ("metrics", name))
            for name, function in runtime.config.metrics.items()
        }
        # eval_steps counts the batches of all workers, so the number of workers changes no score.
        limit, workers = runtime.config.training.eval_steps, runtime.world_size
        self._max_scored_batches = len(range(runtime.rank, limit, workers)) if limit else math.inf
        self._max_steps = limit and math.ceil(limit / workers)

    def run(self) -> dict[str, float]:
        """Return the scores, which are the same on every worker. This is a collective."""
        means, predictions = WeightedMeans(), Predictions()
        with eval_mode(self._model), contextlib.closing(self._loader.steps(epoch=0)) as steps:
            for number, batch in enumerate(self._batches(steps)):
                seed_everything(batch.seed or 0)
                data = to_device(batch.data, self._device)
                if batch.examples and number < self._max_scored_batches:
                    self._score(data, batch.examples, means, predictions)
                else:  # Padding runs only to take part in the model's own collectives.
                    self._score(data, 1, WeightedMeans(), Predictions())
                self._timeline.mark_progress()
        scores = means.over_all_workers()
        if "loss" not in scores:
            raise TrainingError("data.eval has no examples with a target", "check its factory")
        if not math.isfinite(scores["loss"]):
            hint = "lower the learning rate, or check data.eval for NaN"
            raise TrainingError(f"the evaluation loss is {scores['loss']}", hint)
        if self._metrics:
            gathered = predictions.gather()
            scores |= all_gather_json(self._apply_metrics(*gathered) if gathered else None)[0]
        return {f"eval_{name}": value for name, value in scores.items()}

    def _batches(self, steps: Iterator[StepBatches]) -> Iterator[Batch]:
        """Yield the same number of batches on every worker, with padding where one has fewer."""
        batches = (batch for step in steps for batch in step.with_padding)
        for _ in range(self._max_steps) if self._max_steps else itertools.count():
            batch = next(batches, None)
            # Only per-rank data sets can end at different steps on different workers.
            if not (any_rank(bool(batch))[0] if self._loader.source.is_per_rank else batch):
                return
            yield from [batch] if batch else self._loader.padding_step()

    def _score(
        self, data: Any, examples: int, means: WeightedMeans, predictions: Predictions
    ) -> None:
        result = self._step_function(self._model, data, evaluating=True)
        if result is None:
            means.add_skipped(1)
            return
        if weight := examples if result.weight is None else float(result.weight):
            means.add("loss", float(result.loss) * (1 if result.summed else weight), weight)
            for name, mean in result.means.items():
                means.add(name, float(mean) * weight, weight)
        if result.hits:
            means.add("accuracy", *map(float, result.hits))
        if not self._metrics:
            return
        if result.outputs is None:  # A custom step has not returned its outputs.
            with self._step_function.autocast():
                outputs, result.targets = forward(self._model, data)
            result.outputs = metric_outputs(outputs) if isinstance(data, Mapping) else outputs
        predictions.add(result.outputs, result.targets)

    def _apply_metrics(self, outputs: Any, targets: Any) -> dict[str, float]:
        scores = {}
        for name, metric in self._metrics.items():
            value = metric(outputs, targets)
            try:
                scores[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                problem = f"returned a {type(value).__name__} that is not one number"
                raise SettingError(("metrics", name), problem, "return a single number") from None
        return scores


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, without gradients.

    Afterwards each layer gets its own mode back, because a hook may have left some in eval mode.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
        for module, training in modes.items():
            module.training = training
