"""This module answers an `EstimateRequest`: it traces, plans, finds remedies and verifies."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

import torch

from dlctl.errors import DlctlError, SpecError, TrainingError
from dlctl.memory.analysis.breakdown import Breakdown
from dlctl.memory.analysis.layers import HOST_IS_DEVICE, layer_rows
from dlctl.memory.analysis.remedies import find_remedies
from dlctl.memory.analysis.sharding_choice import describe_sharding, least_sharding
from dlctl.memory.analysis.sizer import RunSizer
from dlctl.memory.cuda import emulation
from dlctl.memory.messages import Estimate, EstimateRequest, LayerMemory
from dlctl.memory.planner.useless_settings import useless_settings
from dlctl.memory.trace.fake_process_group import fake_process_group
from dlctl.memory.trace.measure import measured_peak, require_free_ram
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.memory.trace.step_trace import Trace
from dlctl.memory.trace.user_errors import run_user_code
from dlctl.model.activations.policy import OFFLOAD_ON_CPU_WARNING
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import format_size

_MOST_THREADS = 16
_MOST_PATTERNS_CHECKED = 8


def estimate_on_host(request: Mapping[str, object]) -> Mapping[str, object]:
    """Answer an `EstimateRequest` with an `Estimate`, both as JSON. The launcher calls this."""
    return Estimator(EstimateRequest.model_validate(request)).estimate().model_dump(mode="json")


class Estimator:
    """This class makes the estimate for one request. It reuses the data sets in `data`."""

    def __init__(self, request: EstimateRequest, data: DatasetCache | None = None) -> None:
        self._request, self._data = request, data or DatasetCache()
        self._config = RunConfig.from_yaml(request.config)
        if self._config.pretrained and (request.mode == "training" or not self._config.example):
            from dlctl.hf.inspection import with_data_settings

            self._config = with_data_settings(self._config)
        self._size = self._config.training.batch_size
        self._training = request.mode == "training"
        if request.verify and request.device == "cuda" and not torch.cuda.is_available():
            raise SpecError(
                "--verify runs real steps, and there is no GPU here", "add --device cpu"
            )
        # A kernel's algorithm, and so its workspace, depends on the number of threads.
        torch.set_num_threads(min(request.threads or torch.get_num_threads(), _MOST_THREADS))

    def estimate(self) -> Estimate:
        workers = max((budget.task_role.workers for budget in self._request.budgets), default=1)
        group = fake_process_group(workers, self._request.device)
        with group if self._training else contextlib.nullcontext():
            self._sizer = self._make_sizer()
            self._source = self._sizer.source
            return self._estimate()

    def _make_sizer(self) -> RunSizer:
        request = self._request
        make = functools.partial(RunSizer, request, data=self._data)
        if self._training and self._config.sharding.over == "auto":
            return least_sharding(self._config, request.worker_hosts, make)
        return make(self._config)

    def _estimate(self) -> Estimate:
        request, sizer, source = self._request, self._sizer, self._source
        chosen = sizer.chosen
        trace = chosen.trace
        if not trace.operators:
            raise TrainingError("the step ran no operator, so there is nothing to report on")
        if self._training and (tensors := sizer.footprint(trace).trainable.tensors):
            self._config.strategy.check_fragments(tensors)
        larger = sizer.try_trace(self._size + 1, chosen.cache)
        breakdown = Breakdown(trace, larger)
        layers = layer_rows(sizer.model, chosen.cache, trace, breakdown, request.device)
        is_planned = sizer.is_auto and self._training
        estimate = Estimate(
            mode=request.mode,
            batch_size=self._size,
            method="real steps" if source.tracer.real else "trace",
            torch_version=str(torch.__version__),
            parameters=sum(layer.parameters for layer in layers),
            trainable_parameters=sum(
                each.numel() for each in source.tracer.shaped_parameters() if each.requires_grad
            ),
            footprint=sizer.footprint(trace),
            by_type=breakdown.by_type(),
            per_example_bytes=breakdown.per_example_bytes(),
            layers=layers,
            timeline=breakdown.timeline(),
            example=self._config.example or source.samples.example,
            assumptions=self._assumptions(larger),
            warnings=[*filter(None, [source.fallback_note]), *self._cache_warnings(layers)],
            plan=sizer.planner(self._size).describe(chosen) if is_planned else None,
        )
        if self._training and (over_setting := self._config.sharding.over) != "none":
            estimate.sharding = describe_sharding(sizer, is_auto=over_setting == "auto")
        if sizer.evaluation:
            estimate.warnings += sizer.evaluation.warnings
            estimate.lacks_eval_data = sizer.evaluation.lacks_data
        over = sizer.excess(trace)
        if over > 0 or (request.find_max_batch and over > float("-inf")):
            estimate.max_batch_size = sizer.largest_batch(chosen, larger)
        if over > 0 and request.find_remedies:
            estimate.remedies = find_remedies(sizer, estimate.max_batch_size or 0)
        failures = [each.failure for each in sizer.planners.values() if each.failure]
        estimate.warnings += [f"a cache plan was given up: {why}" for why in failures[:1]]
        if request.verify:
            self._verify(estimate, chosen.cache)
        return estimate

    def _cache_warnings(self, layers: list[LayerMemory]) -> list[str]:
        """Warn about the user's cache settings that have no effect. Auto plans are not checked."""
        warnings = (
            [OFFLOAD_ON_CPU_WARNING]
            if any(row.cache_note == HOST_IS_DEVICE for row in layers)
            else []
        )
        if not self._training:
            return warnings
        trace = functools.partial(self._source.trace, self._size)
        # Each pattern costs a trace, and `dlctl train` should start soon.
        most = _MOST_PATTERNS_CHECKED if self._request.find_max_batch else 2
        useless = useless_settings(self._sizer.given, trace, self._request.device, most)
        return [*warnings, *useless]

    def _assumptions(self, larger: Trace | None) -> list[str]:
        config, on_gpu = self._config, self._request.device == "cuda"
        optional = {
            "a batch of one more example fails, so all that it holds is taken to be per example": (
                larger is None
            ),
            "torch.compile is left out; compiled code mostly needs less": config.training.compile,
            "TorchScript rewrites its graph over the first steps, and may then need more": any(
                isinstance(each, torch.jit.ScriptModule) for each in self._sizer.model.modules()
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
            *(self._sizer.evaluation.assumptions if self._sizer.evaluation else ()),
            *(emulation.ASSUMPTIONS if on_gpu else ()),
            *(text for text, holds in optional.items() if holds),
            f"the tasks run torch {torch.__version__}, with which this was traced",
            f"Python and its libraries take {interpreter}, as they do where this was traced",
            "the data set's own memory is left out",
        ]

    def _verify(self, estimate: Estimate, cache: CacheSettings) -> None:
        request = self._request
        try:
            if request.device == "cpu":
                footprint = estimate.footprint
                require_free_ram(max(footprint.peak_bytes, footprint.building_bytes))
            config = self._sizer.config.model_copy(update={"cache": cache})
            device = torch.device(request.device)
            samples, shards = self._source.samples, self._sizer.shards
            estimate.measured_peak_bytes = run_user_code(
                "a step fails", lambda: measured_peak(config, request.mode, device, samples, shards)
            )
        except DlctlError as error:
            estimate.warnings.append(f"--verify ran no real steps: {error.message}")
