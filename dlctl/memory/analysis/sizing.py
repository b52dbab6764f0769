"""Traces one configuration of a run at any batch size and cache plan, against the budgets."""

from __future__ import annotations

import dataclasses
import functools
import math
from weakref import WeakKeyDictionary

from dlctl.errors import DlctlError
from dlctl.memory import accounting
from dlctl.memory.accounting import WorkerFootprint
from dlctl.memory.analysis.batch_size_search import largest_batch
from dlctl.memory.analysis.eval_footprint import EvaluationSizing
from dlctl.memory.analysis.step_footprint import step_footprint
from dlctl.memory.messages import EstimateRequest
from dlctl.memory.planner.search import Planner, TracedPlan
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.memory.trace.source import TraceSource
from dlctl.memory.trace.step_trace import Trace
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.strategy import PARAMETER_SERVER, StrategySettings


class Sizing:
    """This holds a run's model, and says what each of its traces means for the cluster."""

    def __init__(
        self,
        question: EstimateRequest,
        config: RunConfig,
        data: DatasetCache,
        interpreter_bytes: int | None = None,
    ) -> None:
        self.question, self.config = question, config
        self.size = config.training.batch_size
        self.training = question.mode == "training"
        self.is_auto = config.cache.default == "auto"
        given = CacheSettings(layers=config.cache.layers) if self.is_auto else config.cache
        self.source = TraceSource(config, question.mode, question.device, given, data)
        self.interpreter_bytes = interpreter_bytes or self.source.interpreter_bytes
        self.model = self.source.tracer.model
        self.given = TracedPlan(given, self.source.first)
        self.planners: dict[int, Planner] = {}
        self._known_needs: WeakKeyDictionary[Trace, WorkerFootprint] = WeakKeyDictionary()
        self.evaluation: EvaluationSizing | None = None
        if self.training and config.data.eval:
            roles = [seat.duty.role for seat in question.seats]
            scorers = roles.count("evaluator") or roles.count("worker")
            self.evaluation = EvaluationSizing(config, self.source, scorers)

    def with_config(self, config: RunConfig) -> Sizing:
        """Build the model again under other settings, with the same data."""
        return Sizing(self.question, config, self.source.data, self.interpreter_bytes)

    @functools.cached_property
    def chosen(self) -> TracedPlan:
        """The cache settings that the run would train with."""
        return self.planned(self.size) if self.is_auto and self.training else self.given

    def needs(self, trace: Trace) -> WorkerFootprint:
        """Return the needs of the whole run whose training step this is."""
        evaluation = self.evaluation.needs(trace.batch_size) if self.evaluation else None
        return dataclasses.replace(self._step_needs(trace), evaluation=evaluation)

    def excess(self, trace: Trace, *, headroom: bool = False) -> float:
        return accounting.worst_excess(self.needs(trace), self.question.seats, headroom=headroom)

    def try_trace(self, size: int, cache: CacheSettings) -> Trace | None:
        try:
            return self.source.trace(size, cache)
        except DlctlError:
            return None  # the model may have its batch size written in

    def planner(self, size: int) -> Planner:
        if size not in self.planners:
            kept = self.given
            if kept.cache.default != "device" or size != self.size:
                cache = CacheSettings(layers=kept.cache.layers)
                kept = TracedPlan(cache, self.source.trace(size, cache))
            trace = functools.partial(self.source.trace, size)
            self.planners[size] = Planner(self.model, trace, kept, self.question.device)
        return self.planners[size]

    def planned(self, size: int) -> TracedPlan:
        """Plan with the headroom free if that can be had, else as far from the budget as can be."""
        # Cache modes change the training step alone, so the planner is shown nothing else.
        workers = [seat for seat in self.question.seats if seat.duty.role == "worker"]

        def excess(trace: Trace) -> float:
            return accounting.worst_excess(self._step_needs(trace), workers, headroom=True)

        planner = self.planner(size)
        return planner.cheapest(excess) or planner.closest(excess)

    def largest_batch(self, chosen: TracedPlan, larger: Trace | None) -> int:
        """Return the largest batch that fits, or 0. `larger` has one example more than `chosen`."""
        known = {self.size: chosen.trace, self.size + 1: larger}

        @functools.cache
        def excesses(size: int) -> tuple[float, float]:
            trace = known[size] if size in known else self.try_trace(size, chosen.cache)
            if trace is None:
                return 2.0**62, 2.0**62
            return self.excess(trace), self.excess(trace, headroom=True)

        limit = self.source.samples.largest_batch
        roomy = largest_batch(lambda size: excesses(size)[1], self.size, limit)
        if roomy > 1 or (roomy and larger):
            return roomy
        return largest_batch(lambda size: excesses(size)[0], self.size, limit)

    def _step_needs(self, trace: Trace) -> WorkerFootprint:
        if trace not in self._known_needs:
            training, data = self.config.training, self.config.data
            ahead = math.ceil(data.prefetch / training.accumulate) * max(1, data.loaders)
            batches = training.accumulate * (1 + ahead) if self.training else None
            tracer = self.source.tracer
            self._known_needs[trace] = step_footprint(
                trace, tracer, batches, self.interpreter_bytes, self._served_state_bytes
            )
        return self._known_needs[trace]

    @functools.cached_property
    def _served_state_bytes(self) -> int | None:
        """Return the optimizer's state on ps tasks, which a worker's own trace does not show."""
        if not self.training or self.config.strategy.kind != PARAMETER_SERVER:
            return None
        alone = self.config.model_copy(update={"strategy": StrategySettings()})
        source = TraceSource(alone, "training", "cpu", CacheSettings(), self.source.data)
        return source.first.bytes_of("updater_state")
