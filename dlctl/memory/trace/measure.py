"""This module runs real steps, for `--verify` and for models that cannot be traced."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Callable

import torch

from dlctl.agent.probe.hardware import available_memory
from dlctl.errors import DlctlError
from dlctl.memory.messages import StepMode
from dlctl.memory.ops.cpu_allocations import record_allocations
from dlctl.memory.trace.batch_scaling import extrapolate
from dlctl.memory.trace.sample_batches import SampleBatches
from dlctl.memory.trace.step_trace import Trace
from dlctl.memory.trace.tracer import Tracer
from dlctl.memory.trace.workload import Workload
from dlctl.model.activations.policy import apply_cache_settings
from dlctl.model.batches import to_device
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import format_size

_QUICK_BYTES, _QUICK_SECONDS = 256 << 20, 1.0


def measured_peak(
    config: RunConfig,
    mode: StepMode,
    device: torch.device,
    samples: SampleBatches,
    shards: int | None = None,
) -> int:
    """Run two real steps, and return the allocator's peak in the second."""
    size = config.training.batch_size
    gc.collect()
    with record_allocations() as allocations:
        workload = Workload(config, mode, device, shards=shards)
        batch = to_device(workload.model_inputs(samples.batch(size)), device)
        apply_cache_settings(workload.model, config.cache, device)
        workload.prepare(batch)
        workload.step(batch, size)
        gc.collect()
        allocations.mark()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        workload.step(batch, size)
    return (
        torch.cuda.max_memory_allocated(device) if device.type == "cuda" else allocations.peak_bytes
    )


def require_free_ram(needed: int) -> None:
    """Raise a DlctlError if real steps of this size would take too much of the free RAM."""
    if needed > (room := available_memory() * 3 // 4):
        raise DlctlError(f"they need about {format_size(needed)}, and {format_size(room)} is free")


class RealTracer(Tracer):
    """A tracer that really runs the step.

    It runs ever larger batches while they are quick and fit, and extrapolates from the last two.
    """

    def __init__(
        self, config: RunConfig, mode: StepMode, device: str, shards: int | None = None
    ) -> None:
        super().__init__(config, mode, device, shards, real=True)
        self.batches_run: dict[int, str] = {}
        """For each requested batch size, a phrase that names the batches that really ran."""
        self._runs: dict[tuple[int, str], tuple[Trace, float]] = {}

    def trace(
        self,
        samples: SampleBatches,
        batch_size: int,
        cache: CacheSettings,
        *,
        track_saves: bool = False,
    ) -> Trace:
        def run(size: int) -> Trace:
            return Tracer.trace(self, samples, size, cache, track_saves=track_saves)

        kind = f"{cache.model_dump_json()} {track_saves}"
        trace, self.batches_run[batch_size] = self._trace_by_growing(run, kind, batch_size)
        return trace

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        run = functools.partial(Tracer.trace_evaluation, self, samples)
        return self._trace_by_growing(run, "evaluation", batch_size)[0]

    def _trace_by_growing(
        self, run: Callable[[int], Trace], kind: str, batch_size: int
    ) -> tuple[Trace, str]:
        """Return the trace at this batch size, and a phrase that names the batches that ran."""

        def timed(size: int) -> tuple[Trace, float]:
            if (size, kind) not in self._runs:
                started = time.monotonic()
                self._runs[size, kind] = run(size), time.monotonic() - started
            return self._runs[size, kind]

        smaller, (larger, seconds) = None, timed(min(2, batch_size))
        while larger.batch_size < batch_size:
            size = min(larger.batch_size * (4 if smaller else 2), batch_size)
            if smaller:
                growth = extrapolate(smaller, larger, size).peak_bytes - larger.peak_bytes
                if seconds > _QUICK_SECONDS or growth > min(_QUICK_BYTES, available_memory() // 4):
                    ran = f"batches of {smaller.batch_size} and {larger.batch_size}"
                    return extrapolate(smaller, larger, batch_size), ran
            else:
                require_free_ram(2 * (larger.peak_bytes - larger.bytes_of("parameters")))
            smaller, (larger, seconds) = larger, timed(size)
        return larger, f"a batch of {batch_size}"
