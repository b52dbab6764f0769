"""This module turns the traces of a script's first steps into its estimate."""

from __future__ import annotations

import torch

from dlctl.memory.analysis.breakdown import Breakdown
from dlctl.memory.analysis.layers import layer_rows
from dlctl.memory.analysis.step_footprint import allocator_bytes
from dlctl.memory.cuda import emulation
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.messages import Estimate
from dlctl.memory.script.step_tracer import StepTracer
from dlctl.memory.trace.step_trace import Trace
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.units import format_size

_MOST_GUESSES = 5
_REMEDIES = [
    "lower the script's batch size, and accumulate gradients to make up for it",
    "or turn on gradient checkpointing, or shard the model with FSDP2",
]


def estimate_of(tracer: StepTracer) -> Estimate:
    """Report on the step with the highest peak."""
    if tracer.device == "cuda":
        for trace in tracer.traces:
            trace.use_cuda_workspaces()
    # The first step was traced before the layers were known, so it is a phase of its own.
    first, *later = tracer.traces
    trace = max(reversed(later), key=lambda each: each.peak_bytes)
    breakdown, interpreter = Breakdown(trace, None), tracer.baseline.size()
    layers = layer_rows(tracer.model, CacheSettings(), trace, breakdown, tracer.device)
    weights = [p for p in tracer.model.parameters() if not torch.nn.parameter.is_lazy(p)]
    return Estimate(
        mode="training",
        batch_size=trace.batch_size,
        method="trace",
        torch_version=str(torch.__version__),
        parameters=sum(layer.parameters for layer in layers),
        trainable_parameters=sum(each.numel() for each in weights if each.requires_grad),
        footprint=_footprint(tracer, trace, first.peak_bytes, interpreter),
        by_type=breakdown.by_type(),
        per_example_bytes=None,
        layers=layers,
        timeline=breakdown.timeline(),
        example=None,
        assumptions=_assumptions(tracer, interpreter),
        warnings=[],
        remedies=_REMEDIES,
    )


def _footprint(
    tracer: StepTracer, trace: Trace, first_step_bytes: int, interpreter_bytes: int
) -> WorkerFootprint:
    unavoidable, reclaimable = allocator_bytes(trace, tracer.device)
    return WorkerFootprint(
        device=tracer.device,
        training=True,
        peak_bytes=trace.peak_bytes,
        allocator_bytes=unavoidable,
        reclaimable_bytes=reclaimable,
        untouched_bytes=0,
        parameter_bytes=trace.bytes_of("parameters"),
        gradient_bytes=trace.bytes_of("parameter_gradients"),
        state_bytes=trace.bytes_of("updater_state"),
        tensor_bytes=(),
        waiting_batch_bytes=0,
        offloaded_bytes=trace.bytes_of("offloaded_state"),
        interpreter_bytes=interpreter_bytes,
        building_bytes=tracer.building.resident_peak_bytes() if tracer.building else 0,
        is_script=True,
        first_step_bytes=first_step_bytes,
    )


def _assumptions(tracer: StepTracer, interpreter_bytes: int) -> list[str]:
    guesses = list(tracer.executor.guesses)
    more = len(guesses) - _MOST_GUESSES
    on_gpu = [
        *emulation.ASSUMPTIONS,
        "tensors from before the first forward pass are data in RAM, unless they are weights or "
        "the script moved them to its GPU",
    ]
    return [
        f"every rank needs what rank 0 did in its first {len(tracer.traces)} steps; longer "
        "batches, evaluation and saving may need more",
        *guesses[:_MOST_GUESSES],
        *([f"{more} more lines read such values"] if more > 0 else []),
        *(on_gpu if tracer.device == "cuda" else ()),
        f"the tasks run torch {torch.__version__}, with which this was traced, and no compiler",
        f"Python and its libraries take {format_size(interpreter_bytes)}",
        "data that is not held in tensors is left out, and so are loader processes",
    ]
