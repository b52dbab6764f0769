"""This module turns the trace of a step into the footprint of a worker's process."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torch import Tensor

from dlctl.memory.cuda.allocator import Request, reserved_bytes
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.trace.step_trace import UPDATE, Block, Trace
from dlctl.memory.trace.tracer import Tracer
from dlctl.model.rows import local_part
from dlctl.spec.run.strategy import TrainableSizes


def step_footprint(
    trace: Trace,
    tracer: Tracer,
    batches: int | None,
    interpreter_bytes: int,
    ps_state_bytes: int | None = None,
) -> WorkerFootprint:
    """Return a worker's footprint, without evaluation.

    `batches` is how many batches training holds at a time, or None for inference. `ps_state_bytes`
    is the size of the optimizer's state if ps tasks hold it.
    """
    shaped, on_gpu = tracer.shaped_parameters(), tracer.device == "cuda"
    sharded = tracer.workload.sharded
    local = {parameter: local_part(parameter) for parameter in shaped}
    trainable = [local[each].numel() for each in shaped if each.requires_grad]
    unavoidable, reclaimable = allocator_bytes(trace, tracer.device)
    if sharded and on_gpu:
        reclaimable = max(reclaimable, _reserved_by_streams(trace) - trace.peak_bytes - unavoidable)
    if sharded and tracer.offloads_state:  # One layer's shard at a time passes through the device.
        unavoidable += sharded.largest_layer_bytes
    return WorkerFootprint(
        device=tracer.device,
        training=batches is not None,
        peak_bytes=trace.peak_bytes,
        allocator_bytes=unavoidable + trace.first_step_extra,
        reclaimable_bytes=reclaimable,
        untouched_bytes=0 if on_gpu else _untouched_bytes(trace),
        parameter_bytes=trace.bytes_of("parameters"),
        gradient_bytes=sum(local[each].nbytes for each in shaped if each.requires_grad),
        state_bytes=ps_state_bytes or trace.bytes_of("updater_state"),
        tensor_bytes=() if ps_state_bytes is None else tuple(each.nbytes for each in shaped),
        # A step's batches wait in RAM, and the next is collated while the last is still in use.
        waiting_batch_bytes=trace.bytes_of("batch") * ((batches or 1) + on_gpu),
        offloaded_bytes=_pinned_bytes(trace) + trace.bytes_of("offloaded_state"),
        interpreter_bytes=interpreter_bytes,
        building_bytes=tracer.building_bytes,
        saving_bytes=max((_saving_bytes(local[p], p.requires_grad) for p in shaped), default=0),
        largest_tensor_bytes=max((each.nbytes for each in local.values()), default=0),
        trainable=TrainableSizes(sum(trainable), max(trainable, default=0), len(trainable)),
        shards=len(sharded.groups.ranks) if sharded else None,
    )


def allocator_bytes(trace: Trace, device: str) -> tuple[int, int]:
    """Return what CUDA's allocator must hold beyond the peak, and what more it may cache."""
    if device != "cuda":
        return 0, 0
    least, unlimited = reserved_bytes(
        _allocator_requests(trace, trace.device_blocks), trace.peak_bytes
    )
    return max(0, least - trace.peak_bytes), unlimited - least


def _reserved_by_streams(trace: Trace) -> int:
    """FSDP2 makes the gradients' shards on its own stream, whose cached blocks no other can use."""
    gradients = [block for block in trace.device_blocks if block.role == "parameter_gradients"]
    others = [block for block in trace.device_blocks if block.role != "parameter_gradients"]
    _, on_main_stream = reserved_bytes(_allocator_requests(trace, others), trace.peak_bytes)
    return on_main_stream + int(trace.curve(gradients).max())


def _saving_bytes(parameter: Tensor, is_trainable: bool) -> int:
    """Saving copies a non-contiguous parameter, and makes a NaN mask for a trainable one."""
    if not parameter.is_contiguous():
        return parameter.nbytes
    return parameter.numel() if is_trainable else 0


def _pinned_bytes(trace: Trace) -> int:
    """torch rounds each block of pinned memory up to a power of two."""
    offloaded = [block for block in trace.blocks if block.role == "offloaded"]
    return int(
        trace.curve(replace(b, size=1 << (b.size - 1).bit_length()) for b in offloaded).max()
    )


def _untouched_bytes(trace: Trace) -> int:
    """Return the part of the peak that never becomes resident, as LSTMs do not write to it.

    An LSTM's forward pass writes only the gates and one state to its workspace. Its backward pass
    writes another third of the workspace.
    """
    idle = []
    for block in trace.device_blocks:
        signature = (
            trace.operators[block.allocated_at].signature
            if 0 <= block.allocated_at < len(trace.live_bytes)
            else None
        )
        if signature and signature.name == "mkldnn_rnn_layer":
            written = (
                5 * signature.results[0].nbytes * trace.batch_size // signature.inputs[0].shape[1]
            )
            if block.size > written:
                unwritten = block.size - written
                last = replace(
                    block, allocated_at=block.freed_at - 1, size=-min(block.size // 3, unwritten)
                )
                idle += [replace(block, size=unwritten), last]
    if not idle:
        return 0
    return max(0, int(trace.live_bytes.max() - (trace.live_bytes - trace.curve(idle)).max()))


def _allocator_requests(trace: Trace, blocks: list[Block]) -> list[Request]:
    """List two steps' requests. The optimizer's state arrives in the first step's update."""
    requests: list[Request] = []
    allocations: dict[int, list[Request]] = defaultdict(list)
    frees: dict[int, list[Request]] = defaultdict(list)
    state: list[Request] = []
    for block in blocks:
        if block.allocated_at >= 0:
            allocations[block.allocated_at].append((block, block.size))
            frees[max(block.freed_at - 1, block.allocated_at)].append((block, None))
        else:
            (state if block.role == "updater_state" else requests).append((block, block.size))
    has_update = any(operator.phase == UPDATE for operator in trace.operators)
    for index, operator in [*enumerate(trace.operators)] * 2:
        if operator.phase == UPDATE or not has_update:
            requests += state
            state = []
        requests += allocations.get(index, ())
        if operator.workspace:
            requests += [("workspace", operator.workspace), ("workspace", None)]
        requests += frees.get(index, ())
    return requests
