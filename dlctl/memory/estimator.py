"""Answers a Question: traces, plans, looks for what would fit, and checks."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch

from dlctl.errors import DlctlError, SpecError, TrainingError
from dlctl.memory import cuda_profile, demand
from dlctl.memory.breakdown import Breakdown
from dlctl.memory.cache_warnings import useless_settings
from dlctl.memory.demand import Needs
from dlctl.memory.estimate import Estimate, Layer, Question
from dlctl.memory.largest_batch import largest_batch
from dlctl.memory.layers import HOST_IS_DEVICE, layer_rows
from dlctl.memory.needs import needs_of
from dlctl.memory.planner import Attempt, Planner
from dlctl.memory.real_steps import measured_peak, require_room
from dlctl.memory.report import MemoryReport
from dlctl.memory.source import TraceSource, explained
from dlctl.memory.trace import Trace
from dlctl.model.cache import HOST_ON_CPU
from dlctl.spec.cache import CacheSettings
from dlctl.spec.run import RunConfig
from dlctl.spec.strategy import PARAMETER_SERVER, StrategySettings
from dlctl.spec.units import format_size

_MOST_THREADS = 16
_MOST_PATTERNS_CHECKED = 8


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """The entry point, in the tracing process and on a host. The project has been entered."""
    return Estimator(Question.model_validate(request)).estimate().model_dump(mode="json")


class Estimator:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._config = config = RunConfig.from_yaml(question.config)
        self._size = config.training.batch_size
        self._training = question.mode == "training"
        if question.verify and question.device == "cuda" and not torch.cuda.is_available():
            raise SpecError(
                "--verify runs real steps, and there is no GPU here", "add --device cpu"
            )
        # Kernels choose their method, and with it their scratch memory, by the number of threads.
        torch.set_num_threads(min(question.threads or torch.get_num_threads(), _MOST_THREADS))
        self._auto = config.cache.default == "auto"
        given = CacheSettings(layers=config.cache.layers) if self._auto else config.cache
        self._source = TraceSource(config, question.mode, question.device, given)
        self._model = self._source.tracer.model
        self._given = Attempt(given, self._source.first)
        self._planners: dict[int, Planner] = {}
        self._known_needs: WeakKeyDictionary[Trace, Needs] = WeakKeyDictionary()

    def estimate(self) -> Estimate:
        question, source = self._question, self._source
        planning = self._auto and self._training
        chosen = self._planned(self._size) if planning else self._given
        trace = chosen.trace
        if not trace.operators:
            raise TrainingError("the step ran no operator, so there is nothing to report on")
        larger = self._try_trace(self._size + 1, chosen.cache)
        breakdown = Breakdown(trace, larger)
        layers = layer_rows(self._model, chosen.cache, trace, breakdown, question.device)
        estimate = Estimate(
            mode=question.mode,
            batch_size=self._size,
            method="real steps" if source.tracer.real else "trace",
            torch_version=str(torch.__version__),
            parameters=sum(layer.parameters for layer in layers),
            needs=self._needs(trace),
            by_type=breakdown.by_type(),
            per_example_bytes=breakdown.per_example_bytes(),
            layers=layers,
            timeline=breakdown.timeline(),
            example=self._config.example or source.samples.example,
            assumptions=self._assumptions(larger),
            warnings=[*filter(None, [source.fallback_note]), *self._cache_warnings(layers)],
            plan=self._planner(self._size).describe(chosen) if planning else None,
        )
        over = self._excess(trace, headroom=False)
        if over > 0 or (question.find_max_batch and over > float("-inf")):
            estimate.max_batch_size = self._largest_batch(chosen, larger)
        if over > 0:
            estimate.remedies = self._remedies(estimate)
        failures = [each.failure for each in self._planners.values() if each.failure]
        estimate.warnings += [f"a cache plan was given up: {why}" for why in failures[:1]]
        if question.verify:
            self._verify(estimate, chosen.cache)
        return estimate

    def _needs(self, trace: Trace) -> Needs:
        if trace not in self._known_needs:
            training, data = self._config.training, self._config.data
            ahead = math.ceil(data.prefetch / training.accumulate) * max(1, data.loaders)
            batches = training.accumulate * (1 + ahead) if self._training else None
            device, interpreter = self._question.device, self._source.interpreter_bytes
            self._known_needs[trace] = needs_of(
                trace, self._model, device, batches, interpreter, self._served_state_bytes
            )
        return self._known_needs[trace]

    @functools.cached_property
    def _served_state_bytes(self) -> int | None:
        """A worker's own trace has no update then, so the optimizer gets one of its own."""
        if not self._training or self._config.strategy.kind != PARAMETER_SERVER:
            return None
        alone = self._config.model_copy(update={"strategy": StrategySettings()})
        return TraceSource(alone, "training", "cpu", CacheSettings()).first.bytes_of(
            "updater_state"
        )

    def _excess(self, trace: Trace, *, headroom: bool) -> float:
        return demand.excess(self._needs(trace), self._question.seats, headroom=headroom)

    def _try_trace(self, size: int, cache: CacheSettings) -> Trace | None:
        try:
            return self._source.trace(size, cache)
        except DlctlError:
            return None  # the model may have its batch size written in

    def _planner(self, size: int) -> Planner:
        if size not in self._planners:
            kept = self._given
            if kept.cache.default != "device" or size != self._size:
                cache = CacheSettings(layers=kept.cache.layers)
                kept = Attempt(cache, self._source.trace(size, cache))
            trace = functools.partial(self._source.trace, size)
            self._planners[size] = Planner(self._model, trace, kept, self._question.device)
        return self._planners[size]

    def _planned(self, size: int) -> Attempt:
        """With the headroom free if that can be had, else as far from the budget as can be."""
        roomy, planner = functools.partial(self._excess, headroom=True), self._planner(size)
        return planner.cheapest(roomy) or planner.closest(roomy)

    def _largest_batch(self, chosen: Attempt, larger: Trace | None) -> int:
        known = {self._size: chosen.trace, self._size + 1: larger}

        @functools.cache
        def excesses(size: int) -> tuple[float, float]:
            trace = known[size] if size in known else self._try_trace(size, chosen.cache)
            if trace is None:
                return 2.0**62, 2.0**62
            needs, seats = self._needs(trace), self._question.seats
            bare, roomy = (demand.excess(needs, seats, headroom=each) for each in (False, True))
            return bare, roomy

        limit = self._source.samples.largest_batch
        roomy = largest_batch(lambda size: excesses(size)[1], self._size, limit)
        if roomy > 1 or (roomy and larger):
            return roomy
        return largest_batch(lambda size: excesses(size)[0], self._size, limit)

    def _remedies(self, estimate: Estimate) -> list[str]:
        ways = []
        if estimate.max_batch_size:
            ways.append(f"--set training.batch_size={estimate.max_batch_size}")
        floor = self._floor(estimate.needs)
        if self._training and demand.excess(floor, self._question.seats, headroom=False) <= 0:
            if not self._auto and (summary := self._fitting_plan(self._size)):
                ways.append(f"--set cache.default=auto ({summary})")
            if not ways and self._size > 1 and (summary := self._fitting_plan(1)):
                ways.append(f"--set training.batch_size=1 --set cache.default=auto ({summary})")
        if ways:
            return [
                f"{'or' if number else 'it fits'} with {way}" for number, way in enumerate(ways)
            ]
        report = MemoryReport(estimate.model_copy(update={"needs": floor}), self._question.seats)
        least = format_size(report.tightest.tightest.required_bytes)
        what = "weights, gradients and optimizer state" if self._training else "weights"
        return [
            f"no batch size fits: the task needs {least} before any activations, "
            f"and the {what} take {format_size(floor.peak_bytes)}"
        ]

    def _fitting_plan(self, size: int) -> str | None:
        try:
            planned = self._planned(size)
        except DlctlError:
            return None  # BatchNorm, for one, cannot train on a single example
        fits = self._excess(planned.trace, headroom=False) <= 0
        return self._planner(size).describe(planned).summary if fits else None

    def _floor(self, needs: Needs) -> Needs:
        """What is needed whatever the batch and the cache modes."""
        kinds = ("parameters", "parameter_gradients", "updater_state")
        state = sum(map(self._given.trace.bytes_of, kinds))
        return dataclasses.replace(
            needs,
            peak_bytes=state,
            allocator_bytes=0,
            untouched_bytes=0,
            waiting_batch_bytes=0,
            offloaded_bytes=0,
        )

    def _cache_warnings(self, layers: list[Layer]) -> list[str]:
        """For settings that do nothing. Plans are not the user's, and are not checked."""
        warnings = [HOST_ON_CPU] if any(row.cache_note == HOST_IS_DEVICE for row in layers) else []
        if not self._training:
            return warnings
        trace = functools.partial(self._source.trace, self._size)
        # Each pattern costs a trace, and `dlctl train` should start soon.
        most = _MOST_PATTERNS_CHECKED if self._question.find_max_batch else 2
        return [*warnings, *useless_settings(self._given, trace, self._question.device, most)]

    def _assumptions(self, larger: Trace | None) -> list[str]:
        config, on_gpu = self._config, self._question.device == "cuda"
        optional = {
            "a batch of one more example fails, so all that it holds is taken to be per example": (
                larger is None
            ),
            "torch.compile is left out; compiled code mostly needs less": config.training.compile,
            "TorchScript rewrites its graph over the first steps, and may then need more": any(
                isinstance(module, torch.jit.ScriptModule) for module in self._model.modules()
            ),
            "what loader processes hold beside their batches is left out": config.data.loaders > 0,
            "examples that data.storage keeps in memory are left out": (
                config.data.storage == "memory"
            ),
            "what hooks allocate is left out": bool(config.hooks) and self._training,
            "evaluation needs no more than training; outputs kept for metrics are left out": (
                bool(config.data.eval) and self._training
            ),
            "attention and recurrent layers ran as on a CPU": on_gpu and self._source.tracer.real,
        }
        interpreter = format_size(self._source.interpreter_bytes)
        return [
            *self._source.assumptions(),
            *(cuda_profile.ASSUMPTIONS if on_gpu else ()),
            *(text for text, holds in optional.items() if holds),
            f"the tasks run torch {torch.__version__}, with which this was traced",
            f"Python and its libraries take {interpreter}, as they do where this was traced",
            "the data set's own memory is left out",
        ]

    def _verify(self, estimate: Estimate, cache: CacheSettings) -> None:
        question = self._question
        try:
            if question.device == "cpu":
                require_room(estimate.needs.peak_bytes)
            config = self._config.model_copy(update={"cache": cache})
            device = torch.device(question.device)
            samples = self._source.samples
            estimate.measured_peak_bytes = explained(
                "a step fails", lambda: measured_peak(config, question.mode, device, samples)
            )
        except DlctlError as error:
            estimate.warnings.append(f"--verify ran no real steps: {error.message}")
