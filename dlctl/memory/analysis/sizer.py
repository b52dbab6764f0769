"""This module compares one configuration of a run with the budgets, at any batch size and plan."""

from __future__ import annotations

import dataclasses
import functools
import math
from weakref import WeakKeyDictionary

import torch

from dlctl.errors import DlctlError, HostError
from dlctl.memory import accounting
from dlctl.memory.analysis.batch_size_search import largest_batch
from dlctl.memory.analysis.eval_footprint import EvaluationSizer
from dlctl.memory.analysis.step_footprint import step_footprint
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.messages import EstimateRequest
from dlctl.memory.planner.search import Planner, TracedPlan
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.memory.trace.source import TraceSource
from dlctl.memory.trace.step_trace import HOST_ROLES, UPDATE, Trace
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.sharding import check_torch_can_shard
from dlctl.spec.run.strategy import StrategySettings


class RunSizer:
    """This class holds the model of one run configuration, and finds whether its traces fit.

    `given` has the cache settings of the run file, and `chosen` also has `auto` resolved.
    """

    def __init__(self, request: EstimateRequest, config: RunConfig, data: DatasetCache) -> None:
        self.request, self.config = request, config
        self.size = config.training.batch_size
        self.training = request.mode == "training"
        self.is_auto = config.cache.default == "auto"
        given = CacheSettings(layers=config.cache.layers) if self.is_auto else config.cache
        replicas = config.sharding.replicas(request.worker_hosts) if self.training else None
        self.shards = len(replicas[0]) if replicas else None
        if self.shards:
            _check_local_torch()
        self.source = TraceSource(config, request.mode, request.device, given, data, self.shards)
        self.model = self.source.tracer.model
        self.given = TracedPlan(given, self.source.first)
        self.planners: dict[int, Planner] = {}
        self._footprints: WeakKeyDictionary[Trace, WorkerFootprint] = WeakKeyDictionary()
        self.evaluation: EvaluationSizer | None = None
        if self.training and config.data.eval:
            roles = [budget.task_role.role for budget in request.budgets]
            evaluators = roles.count("evaluator") or roles.count("worker")
            self.evaluation = EvaluationSizer(config, self.source, evaluators)

    def with_config(self, config: RunConfig) -> RunSizer:
        """Build the model again under other settings, with the same data."""
        return RunSizer(self.request, config, self.source.data)

    @functools.cached_property
    def chosen(self) -> TracedPlan:
        """The cache settings that the run would train with."""
        return self.planned(self.size) if self.is_auto and self.training else self.given

    def footprint(self, trace: Trace) -> WorkerFootprint:
        """Return a worker's footprint with this training step, including evaluation."""
        evaluation = self.evaluation.footprint(trace.batch_size) if self.evaluation else None
        return dataclasses.replace(self._step_footprint(trace), evaluation=evaluation)

    def excess(self, trace: Trace, *, headroom: bool = False) -> float:
        return accounting.worst_excess(
            self.footprint(trace), self.request.budgets, headroom=headroom
        )

    def fits(self, *, headroom: bool = False) -> bool:
        """Return whether the run fits. No cache plan is searched for if none could be enough."""
        return self.update_fits() and self.excess(self.chosen.trace, headroom=headroom) <= 0

    def without_activations(self, tensor_bytes: int) -> WorkerFootprint:
        """Return the footprint of a step whose tensors are only this many bytes of state."""
        trace = self.given.trace
        offloaded = trace.curve(
            block for block in trace.blocks if block.role in HOST_ROLES and block.allocated_at < 0
        )
        return dataclasses.replace(
            self.footprint(trace),
            peak_bytes=tensor_bytes,
            allocator_bytes=0,
            untouched_bytes=0,
            waiting_batch_bytes=0,
            offloaded_bytes=int(offloaded.max()),
            evaluation=None,
        )

    def update_fits(self) -> bool:
        """Return whether the optimizer's update fits. No batch size or cache mode affects it."""
        trace = self.given.trace
        held = trace.curve(block for block in trace.device_blocks if block.role != "batch")
        update = [int(held[n]) for n, each in enumerate(trace.operators) if each.phase == UPDATE]
        footprint = self.without_activations(max(update, default=0))
        return accounting.worst_excess(footprint, self.request.budgets, headroom=False) <= 0

    def try_trace(self, size: int, cache: CacheSettings) -> Trace | None:
        try:
            return self.source.trace(size, cache)
        except DlctlError:
            return None  # the model may have a hard-coded batch size

    def planner(self, size: int) -> Planner:
        if size not in self.planners:
            baseline = self.given
            if baseline.cache.default != "device" or size != self.size:
                cache = CacheSettings(layers=baseline.cache.layers)
                baseline = TracedPlan(cache, self.source.trace(size, cache))
            trace = functools.partial(self.source.trace, size)
            self.planners[size] = Planner(self.model, trace, baseline, self.request.device)
        return self.planners[size]

    def planned(self, size: int) -> TracedPlan:
        """Return the cheapest plan that leaves the headroom free, or else the smallest plan."""
        # Cache modes affect only the training step, so the planner ignores the other phases.
        workers = [budget for budget in self.request.budgets if budget.task_role.role == "worker"]

        def excess(trace: Trace) -> float:
            return accounting.worst_excess(self._step_footprint(trace), workers, headroom=True)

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
        with_headroom = largest_batch(lambda size: excesses(size)[1], self.size, limit)
        if with_headroom > 1 or (with_headroom and larger):
            return with_headroom
        return largest_batch(lambda size: excesses(size)[0], self.size, limit)

    def _step_footprint(self, trace: Trace) -> WorkerFootprint:
        if trace not in self._footprints:
            training, data = self.config.training, self.config.data
            ahead = math.ceil(data.prefetch / training.accumulate) * max(1, data.loaders)
            batches = training.accumulate * (1 + ahead) if self.training else None
            tracer = self.source.tracer
            self._footprints[trace] = step_footprint(
                trace, tracer, batches, self.source.interpreter_bytes, self._ps_state_bytes
            )
        return self._footprints[trace]

    @functools.cached_property
    def _ps_state_bytes(self) -> int | None:
        """Return the optimizer's state on ps tasks, which a worker's own trace does not show."""
        if not self.training or not self.config.strategy.traits.uses_ps_tasks:
            return None
        alone = self.config.model_copy(update={"strategy": StrategySettings()})
        source = TraceSource(alone, "training", "cpu", CacheSettings(), self.source.data)
        return source.first.bytes_of("updater_state")


def _check_local_torch() -> None:
    """Raise an error that does not end the run, as a host may have a torch that can trace it."""
    try:
        check_torch_can_shard(torch.__version__, "the tracing machine")
    except HostError as error:
        raise DlctlError(error.message, "upgrade it") from None
