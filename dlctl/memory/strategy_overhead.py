"""The tensors that a task holds because of its role and the strategy. No torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlctl.memory.nccl import nccl_buffer_bytes
from dlctl.spec.placement.roles import Role, assign_to_shards
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.strategy import ALL_REDUCE, AVERAGING, StrategySettings

if TYPE_CHECKING:
    from dlctl.memory.accounting import WorkerFootprint


@dataclass(frozen=True)
class TaskRole:
    role: Role = "worker"
    workers: int = 1
    kind: str = ALL_REDUCE
    compressed: bool = False
    has_outer: bool = False
    averages_state: bool = False
    shards: int = 0
    shard: int = 0
    sends_snapshots: bool = False
    shares_machine: bool = False
    """Some machine has several workers, which makes NCCL open more channels for them all."""
    has_evaluator: bool = False
    is_first: bool = True
    """It is rank 0 of its role."""

    @classmethod
    def for_each_task(
        cls, placement: Placement, strategy: StrategySettings
    ) -> dict[PlacedTask, TaskRole]:
        holders = [task for task in placement.tasks if task.role == "ps"]
        has_evaluator = any(task.role == "evaluator" for task in placement.tasks)
        workers = len(placement.workers)
        machines = {placement.hosts[task.host].machine for task in placement.workers}
        return {
            task: cls(
                task.role,
                workers,
                strategy.kind,
                strategy.compression == "bf16",
                strategy.outer is not None,
                strategy.optimizer_state == "average",
                len(holders),
                holders.index(task) if task.role == "ps" else 0,
                has_evaluator and task.rank == 0,
                len(machines) < workers,
                has_evaluator,
                task.rank == 0,
            )
            for task in placement.tasks
        }


def on_device(needs: WorkerFootprint, duty: TaskRole) -> dict[str, int]:
    step = {"tensors": needs.peak_bytes - needs.untouched_bytes}
    gradients, weights = needs.gradient_bytes, needs.parameter_bytes
    halved = gradients // 2 * duty.compressed
    if not needs.training:
        return step
    if duty.role == "ps":
        return _holding(needs, duty)
    if duty.kind == ALL_REDUCE:
        return step | {"gradient_buckets": gradients + halved if duty.workers > 1 else 0}
    if duty.kind != AVERAGING:
        # A gradient leaves as one message for each ps task, once the activations are gone.
        sending = weights + gradients + _message_bytes(needs, duty) * (needs.device == "cpu")
        return step | {"messages": max(0, sending - step["tensors"])}
    flat = gradients + (needs.state_bytes if duty.averages_state else halved)
    averaging = weights + needs.state_bytes + flat * (duty.workers > 1 or duty.has_outer)
    return step | {
        "averaging_copies": gradients + max(0, averaging - step["tensors"]),
        "outer_momentum": gradients * duty.has_outer,
    }


def between_steps(needs: WorkerFootprint, duty: TaskRole) -> dict[str, int]:
    """Return what a worker's strategy keeps on the device while no step runs."""
    gradients = needs.gradient_bytes
    if duty.kind == AVERAGING:
        return {"averaging_copies": gradients, "outer_momentum": gradients * duty.has_outer}
    return {"gradient_buckets": gradients * (duty.kind == ALL_REDUCE and duty.workers > 1)}


def nccl_bytes(needs: WorkerFootprint, duty: TaskRole) -> int:
    """Return the size of NCCL's buffers, for the strategies whose workers run collectives."""
    uses_nccl = needs.training and duty.role == "worker" and duty.kind in (ALL_REDUCE, AVERAGING)
    return nccl_buffer_bytes(duty.workers, duty.shares_machine) if uses_nccl else 0


def in_ram(needs: WorkerFootprint, duty: TaskRole) -> dict[str, int]:
    if not needs.training:
        return {}
    # One snapshot is on its way while the next waits.
    snapshots = 2 * duty.sends_snapshots + (duty.role == "evaluator")
    parts = {"snapshots": snapshots * needs.parameter_bytes}
    if duty.role == "worker" and duty.shards and needs.device != "cpu":
        parts["messages"] = _message_bytes(needs, duty)
    return parts


def _holding(needs: WorkerFootprint, duty: TaskRole) -> dict[str, int]:
    own = _shards(needs, duty)[duty.shard]
    share = sum(own) / sum(needs.tensor_bytes)
    parts = {
        "tensors": int(share * (needs.parameter_bytes + needs.state_bytes)),
        # Each worker has a gradient waiting, or new weights on their way.
        "messages": int(share * needs.gradient_bytes * (duty.workers + 1)),
        "update": 2 * max(own, default=0),
    }
    # The optimizer's factory needs the whole model, until the shard's first values have come.
    building = needs.parameter_bytes + sum(own)
    return parts | {"model_being_built": max(0, building - sum(parts.values()))}


def _message_bytes(needs: WorkerFootprint, duty: TaskRole) -> int:
    return min(max(map(sum, _shards(needs, duty))), needs.gradient_bytes)


def _shards(needs: WorkerFootprint, duty: TaskRole) -> list[list[int]]:
    sizes = dict(enumerate(needs.tensor_bytes))
    return [[sizes[each] for each in own] for own in assign_to_shards(sizes, duty.shards)]
