"""Scores the model on every evaluation example once, however many workers share them."""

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
    def __init__(
        self, post: TaskRuntime, feed: BatchLoader, model: nn.Module, step: StepFunction
    ) -> None:
        self._feed, self._model, self._step, self._device = feed, model, step, post.device
        self._timeline = post.reporter.timeline
        self._metrics: dict[str, Callable[..., Any]] = {
            name: build_function(function, ("metrics", name))
            for name, function in post.config.metrics.items()
        }
        # eval_steps counts the batches of all workers, so that their number does not change it.
        limit = post.config.training.eval_steps
        self._most_batches = len(range(post.rank, limit, post.size)) if limit else math.inf
        self._most_steps = limit and math.ceil(limit / post.size)

    def run(self) -> dict[str, float]:
        """A collective; every worker gets the same figures."""
        means, predictions = WeightedMeans(), Predictions()
        with eval_mode(self._model), contextlib.closing(self._feed.steps(epoch=0)) as steps:
            for number, batch in enumerate(self._batches(steps)):
                seed_everything(batch.seed or 0)
                data = to_device(batch.data, self._device)
                if batch.examples and number < self._most_batches:
                    self._score(data, batch.examples, means, predictions)
                else:  # padding, which only joins the model's own collectives
                    self._score(data, 1, WeightedMeans(), Predictions())
                self._timeline.move()
        figures = means.over_all_workers()
        if "loss" not in figures:
            raise TrainingError("data.eval has no examples with a target", "check its factory")
        if not math.isfinite(figures["loss"]):
            hint = "lower the learning rate, or check data.eval for NaN"
            raise TrainingError(f"the evaluation loss is {figures['loss']}", hint)
        if self._metrics:
            whole = predictions.at_first_worker()
            figures |= all_gather_json(self._apply_metrics(*whole) if whole else None)[0]
        return {f"eval_{name}": value for name, value in figures.items()}

    def _batches(self, steps: Iterator[StepBatches]) -> Iterator[Batch]:
        """Yield as many batches on every worker, with padding where one has fewer of its own."""
        batches = (batch for work in steps for batch in work.with_padding)
        for _ in range(self._most_steps) if self._most_steps else itertools.count():
            batch = next(batches, None)
            # Only own shares can end at different steps.
            if not (any_rank(bool(batch))[0] if self._feed.source.is_per_rank else batch):
                return
            yield from [batch] if batch else self._feed.padding_step()

    def _score(
        self, data: Any, examples: int, means: WeightedMeans, predictions: Predictions
    ) -> None:
        result = self._step(self._model, data, evaluating=True)
        if result is None:
            means.skip(1)
            return
        if weight := examples if result.weight is None else float(result.weight):
            means.add("loss", float(result.loss) * (1 if result.summed else weight), weight)
            for name, mean in result.means.items():
                means.add(name, float(mean) * weight, weight)
        if result.hits:
            means.add("accuracy", *map(float, result.hits))
        if not self._metrics:
            return
        if result.outputs is None:  # a custom step that keeps its outputs to itself
            with self._step.autocast():
                outputs, result.targets = forward(self._model, data)
            result.outputs = metric_outputs(outputs) if isinstance(data, Mapping) else outputs
        predictions.add(result.outputs, result.targets)

    def _apply_metrics(self, outputs: Any, targets: Any) -> dict[str, float]:
        figures = {}
        for name, metric in self._metrics.items():
            value = metric(outputs, targets)
            try:
                figures[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                problem = f"returned a {type(value).__name__} that is not one number"
                raise SettingError(("metrics", name), problem, "return a single figure") from None
        return figures


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back, as a hook may have frozen some."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
        for module, training in modes.items():
            module.training = training
