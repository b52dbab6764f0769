"""Answers a Question: traces, plans, looks for what would fit, and checks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from dlctl.errors import DlctlError, SpecError, TrainingError
from dlctl.memory.analysis.breakdown import Breakdown
from dlctl.memory.analysis.layers import HOST_IS_DEVICE, layer_rows
from dlctl.memory.analysis.remedies import find_remedies
from dlctl.memory.analysis.sizing import Sizing
from dlctl.memory.cuda import emulation
from dlctl.memory.messages import Estimate, EstimateRequest, LayerMemory
from dlctl.memory.planner.useless_settings import useless_settings
from dlctl.memory.trace.fake_process_group import fake_process_group
from dlctl.memory.trace.measure import measured_peak, require_free_ram
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.memory.trace.source import run_user_code
from dlctl.memory.trace.step_trace import Trace
from dlctl.model.activations.policy import OFFLOAD_ON_CPU_WARNING
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import format_size

_MOST_THREADS = 16
_MOST_PATTERNS_CHECKED = 8


def answer(request: dict[str, Any], data: DatasetCache | None = None) -> dict[str, Any]:
    """The entry point, in the tracing process and on a host. The project has been entered."""
    return (
        Estimator(EstimateRequest.model_validate(request), data).estimate().model_dump(mode="json")
    )


class Estimator:
    """This makes the estimate for one question. `data` holds data sets that are built already."""

    def __init__(self, question: EstimateRequest, data: DatasetCache | None = None) -> None:
        self._question, self._data = question, data or DatasetCache()
        self._config = RunConfig.from_yaml(question.config)
        self._size = self._config.training.batch_size
        self._training = question.mode == "training"
        if question.verify and question.device == "cuda" and not torch.cuda.is_available():
            raise SpecError(
                "--verify runs real steps, and there is no GPU here", "add --device cpu"
            )
        # Kernels choose their method, and with it their scratch memory, by the number of threads.
        torch.set_num_threads(min(question.threads or torch.get_num_threads(), _MOST_THREADS))

    def estimate(self) -> Estimate:
        workers = max((seat.duty.workers for seat in self._question.seats), default=1)
        with fake_process_group(workers) if self._training else contextlib.nullcontext():
            self._sizing = Sizing(self._question, self._config, self._data)
            self._source = self._sizing.source
            return self._estimate()

    def _estimate(self) -> Estimate:
        question, sizing, source = self._question, self._sizing, self._source
        chosen = sizing.chosen
        trace = chosen.trace
        if not trace.operators:
            raise TrainingError("the step ran no operator, so there is nothing to report on")
        larger = sizing.try_trace(self._size + 1, chosen.cache)
        breakdown = Breakdown(trace, larger)
        layers = layer_rows(sizing.model, chosen.cache, trace, breakdown, question.device)
        is_planned = sizing.is_auto and self._training
        estimate = Estimate(
            mode=question.mode,
            batch_size=self._size,
            method="real steps" if source.tracer.real else "trace",
            torch_version=str(torch.__version__),
            parameters=sum(layer.parameters for layer in layers),
            trainable_parameters=sum(
                each.numel() for each in source.tracer.shaped_parameters() if each.requires_grad
            ),
            needs=sizing.needs(trace),
            by_type=breakdown.by_type(),
            per_example_bytes=breakdown.per_example_bytes(),
            layers=layers,
            timeline=breakdown.timeline(),
            example=self._config.example or source.samples.example,
            assumptions=self._assumptions(larger),
            warnings=[*filter(None, [source.fallback_note]), *self._cache_warnings(layers)],
            plan=sizing.planner(self._size).describe(chosen) if is_planned else None,
        )
        if sizing.evaluation:
            estimate.warnings += sizing.evaluation.warnings
            estimate.lacks_eval_data = sizing.evaluation.lacks_data
        over = sizing.excess(trace)
        if over > 0 or (question.find_max_batch and over > float("-inf")):
            estimate.max_batch_size = sizing.largest_batch(chosen, larger)
        if over > 0:
            estimate.remedies = find_remedies(sizing, estimate.max_batch_size or 0)
        failures = [each.failure for each in sizing.planners.values() if each.failure]
        estimate.warnings += [f"a cache plan was given up: {why}" for why in failures[:1]]
        if question.verify:
            self._verify(estimate, chosen.cache)
        return estimate

    def _cache_warnings(self, layers: list[LayerMemory]) -> list[str]:
        """For settings that do nothing. Plans are not the user's, and are not checked."""
        warnings = (
            [OFFLOAD_ON_CPU_WARNING]
            if any(row.cache_note == HOST_IS_DEVICE for row in layers)
            else []
        )
        if not self._training:
            return warnings
        trace = functools.partial(self._source.trace, self._size)
        # Each pattern costs a trace, and `dlctl train` should start soon.
        most = _MOST_PATTERNS_CHECKED if self._question.find_max_batch else 2
        useless = useless_settings(self._sizing.given, trace, self._question.device, most)
        return [*warnings, *useless]

    def _assumptions(self, larger: Trace | None) -> list[str]:
        config, on_gpu = self._config, self._question.device == "cuda"
        optional = {
            "a batch of one more example fails, so all that it holds is taken to be per example": (
                larger is None
            ),
            "torch.compile is left out; compiled code mostly needs less": config.training.compile,
            "TorchScript rewrites its graph over the first steps, and may then need more": any(
                isinstance(each, torch.jit.ScriptModule) for each in self._sizing.model.modules()
            ),
            "what loader processes hold beside their batches is left out": config.data.loaders > 0,
            "examples that data.storage keeps in memory are left out": (
                config.data.storage == "memory"
            ),
            "what hooks allocate is left out": bool(config.hooks) and self._training,
            "what metric functions allocate is left out": bool(config.metrics) and self._training,
            "attention and recurrent layers ran as on a CPU": on_gpu and self._source.tracer.real,
        }
        interpreter = format_size(self._source.interpreter_bytes)
        return [
            *self._source.assumptions(),
            *(self._sizing.evaluation.assumptions if self._sizing.evaluation else ()),
            *(emulation.ASSUMPTIONS if on_gpu else ()),
            *(text for text, holds in optional.items() if holds),
            f"the tasks run torch {torch.__version__}, with which this was traced",
            f"Python and its libraries take {interpreter}, as they do where this was traced",
            "the data set's own memory is left out",
        ]

    def _verify(self, estimate: Estimate, cache: CacheSettings) -> None:
        question = self._question
        try:
            if question.device == "cpu":
                require_free_ram(estimate.needs.peak_bytes)
            config = self._config.model_copy(update={"cache": cache})
            device = torch.device(question.device)
            samples = self._source.samples
            estimate.measured_peak_bytes = run_user_code(
                "a step fails", lambda: measured_peak(config, question.mode, device, samples)
            )
        except DlctlError as error:
            estimate.warnings.append(f"--verify ran no real steps: {error.message}")
