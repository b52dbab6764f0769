"""Real steps: to check a prediction, and to stand in for a trace that cannot be made."""

from __future__ import annotations

import copy
import functools
import gc
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from dlctl.agent.probe.hardware import available_memory
from dlctl.errors import DlctlError
from dlctl.memory.analysis.breakdown import same_operators, slopes
from dlctl.memory.messages import StepMode
from dlctl.memory.ops.cpu_allocations import record_allocations
from dlctl.memory.trace.sample_batches import SampleBatches
from dlctl.memory.trace.step_trace import OutputBytes, SavedTensor, Trace
from dlctl.memory.trace.tracer import Tracer
from dlctl.memory.trace.workload import Workload
from dlctl.model.activations.policy import apply_cache_settings
from dlctl.model.batches import to_device
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import format_size

_QUICK_BYTES, _QUICK_SECONDS = 256 << 20, 1.0


def measured_peak(
    config: RunConfig, mode: StepMode, device: torch.device, samples: SampleBatches
) -> int:
    """The allocator's own peak in a second step."""
    size = config.training.batch_size
    gc.collect()
    with record_allocations() as heard:
        workload = Workload(config, mode, device)
        batch = to_device(workload.needed_part(samples.batch(size)), device)
        apply_cache_settings(workload.model, config.cache, device)
        workload.prepare(batch)
        workload.step(batch, size)
        gc.collect()
        heard.mark()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        workload.step(batch, size)
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else heard.peak_bytes


def require_free_ram(needed: int) -> None:
    if needed > (room := available_memory() * 3 // 4):
        raise DlctlError(f"they need about {format_size(needed)}, and {format_size(room)} is free")


class RealTracer(Tracer):
    """Runs ever larger batches while they are quick and fit, and extends the last two."""

    def __init__(self, config: RunConfig, mode: StepMode, device: str) -> None:
        super().__init__(config, mode, device, real=True)
        self.batches_run: dict[int, str] = {}
        """For each batch size that was asked for, the ones that ran."""
        self._runs: dict[tuple[int, str], tuple[Trace, float]] = {}

    def trace(
        self, samples: SampleBatches, batch_size: int, cache: CacheSettings, *, survey: bool = False
    ) -> Trace:
        def run(size: int) -> Trace:
            return Tracer.trace(self, samples, size, cache, survey=survey)

        kind = f"{cache.model_dump_json()} {survey}"
        trace, self.batches_run[batch_size] = self._grown(run, kind, batch_size)
        return trace

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        run = functools.partial(Tracer.trace_evaluation, self, samples)
        return self._grown(run, "evaluation", batch_size)[0]

    def _grown(self, run: Callable[[int], Trace], kind: str, batch_size: int) -> tuple[Trace, str]:
        """Return the trace at this batch size, and in words the batches that really ran."""

        def timed(size: int) -> tuple[Trace, float]:
            if (size, kind) not in self._runs:
                started = time.monotonic()
                self._runs[size, kind] = run(size), time.monotonic() - started
            return self._runs[size, kind]

        smaller, (larger, seconds) = None, timed(min(2, batch_size))
        while larger.batch_size < batch_size:
            size = min(larger.batch_size * (4 if smaller else 2), batch_size)
            if smaller:
                growth = _extended(smaller, larger, size).peak_bytes - larger.peak_bytes
                if seconds > _QUICK_SECONDS or growth > min(_QUICK_BYTES, available_memory() // 4):
                    ran = f"batches of {smaller.batch_size} and {larger.batch_size}"
                    return _extended(smaller, larger, batch_size), ran
            else:
                require_free_ram(2 * (larger.peak_bytes - larger.bytes_of("parameters")))
            smaller, (larger, seconds) = larger, timed(size)
        return larger, f"a batch of {batch_size}"


def _extended(smaller: Trace, larger: Trace, batch_size: int) -> Trace:
    more, ratio = batch_size - larger.batch_size, batch_size / larger.batch_size
    growth = slopes(larger, smaller)
    blocks = {b: replace(b, size=b.size + round(max(growth[b], 0) * more)) for b in larger.blocks}
    operators = [copy.copy(operator) for operator in larger.operators]
    aligned = same_operators(smaller, larger)
    for index, operator in enumerate(operators):
        scratch = larger.scratch(index)
        slope = scratch / larger.batch_size
        if aligned:
            slope = (scratch - smaller.scratch(index)) / (larger.batch_size - smaller.batch_size)
        operator.scratch = scratch + round(max(slope, 0) * more)
    saves = [
        SavedTensor(blocks.get(s.block, s.block), s.at, s.needed, s.released) for s in larger.saves
    ]
    visits = [copy.copy(visit) for visit in larger.visits]
    for visit in visits:
        visit.output_bytes = round(visit.output_bytes * ratio)
    extra = round(larger.first_step_extra * ratio)
    outputs = OutputBytes(*(round(size * ratio) for size in larger.outputs))
    return Trace(batch_size, operators, list(blocks.values()), visits, saves, extra, outputs)
