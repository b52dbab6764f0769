"""From a trace to what a worker's process holds."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from dlctl.memory.accounting import WorkerFootprint
from dlctl.memory.cuda.allocator import requests_of, reserved_bytes
from dlctl.memory.trace.step_trace import Trace
from dlctl.memory.trace.tracer import Tracer


def step_footprint(
    trace: Trace,
    tracer: Tracer,
    batches: int | None,
    interpreter_bytes: int,
    served_state_bytes: int | None = None,
) -> WorkerFootprint:
    """`batches` is the number that training holds at a time; None for inference.

    `served_state_bytes` is the optimizer's state, where ps tasks hold it.
    """
    shaped, on_gpu = tracer.shaped_parameters(), tracer.device == "cuda"
    unavoidable, reclaimable = allocator_bytes(trace, tracer.device)
    return WorkerFootprint(
        device=tracer.device,
        training=batches is not None,
        peak_bytes=trace.peak_bytes,
        allocator_bytes=unavoidable + trace.first_step_extra,
        reclaimable_bytes=reclaimable,
        untouched_bytes=0 if on_gpu else _untouched_bytes(trace),
        parameter_bytes=trace.bytes_of("parameters"),
        gradient_bytes=sum(parameter.nbytes for parameter in shaped if parameter.requires_grad),
        state_bytes=served_state_bytes or trace.bytes_of("updater_state"),
        tensor_bytes=() if served_state_bytes is None else tuple(each.nbytes for each in shaped),
        # A step's batches wait in RAM, and the next is collated while the last is still held.
        waiting_batch_bytes=trace.bytes_of("batch") * ((batches or 1) + on_gpu),
        offloaded_bytes=_pinned_bytes(trace),
        interpreter_bytes=interpreter_bytes,
        building_bytes=tracer.building_bytes,
        saving_bytes=max(map(_saving_bytes, shaped), default=0),
        largest_tensor_bytes=max((each.nbytes for each in shaped), default=0),
    )


def allocator_bytes(trace: Trace, device: str) -> tuple[int, int]:
    """Return what CUDA's allocator must hold beyond the peak, and what more it may cache."""
    if device != "cuda":
        return 0, 0
    least, with_room = reserved_bytes(requests_of(trace), trace.peak_bytes)
    return max(0, least - trace.peak_bytes), with_room - least


def _saving_bytes(parameter: Tensor) -> int:
    """A parameter with gaps is copied to be written, and a trained one is searched for NaN."""
    if not parameter.is_contiguous():
        return parameter.nbytes
    return parameter.numel() if parameter.requires_grad else 0


def _pinned_bytes(trace: Trace) -> int:
    """torch rounds each block of pinned memory up to a power of two."""
    parked = [block for block in trace.blocks if block.role == "offloaded"]
    return int(trace.curve(replace(b, size=1 << (b.size - 1).bit_length()) for b in parked).max())


def _untouched_bytes(trace: Trace) -> int:
    """Most of an LSTM's workspace is never written, and so never becomes resident.

    The forward pass writes the gates and one state; its backward pass a third of the whole more.
    """
    idle = []
    for block in trace.device_blocks:
        kernel = trace.operators[block.born].kernel if 0 <= block.born < len(trace.held) else None
        if kernel and kernel.name == "mkldnn_rnn_layer":
            written = 5 * kernel.results[0].nbytes * trace.batch_size // kernel.inputs[0].shape[1]
            if block.size > written:
                unwritten = block.size - written
                last = replace(block, born=block.died - 1, size=-min(block.size // 3, unwritten))
                idle += [replace(block, size=unwritten), last]
    if not idle:
        return 0
    return max(0, int(trace.held.max() - (trace.held - trace.curve(idle)).max()))
