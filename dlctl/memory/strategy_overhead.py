"""The memory that a task holds because of its role and the run's strategy.

What a strategy adds to a worker is in its `StrategyTraits`. This module adds what ps tasks, the
evaluator's snapshots and NCCL take. It imports no torch.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.nccl import nccl_buffer_bytes
from dlctl.spec.placement.roles import Role, assign_to_shards
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.strategy import StrategySettings, WorkerSizes


@dataclass(frozen=True)
class TaskRole:
    """A task's role in its cluster, with the facts about the cluster that affect its memory."""

    role: Role = "worker"
    workers: int = 1
    strategy: StrategySettings = field(default_factory=StrategySettings)
    ps_tasks: int = 0
    """The number of ps tasks."""
    ps_index: int = 0
    """For a ps task, its index among the ps tasks."""
    shares_machine: bool = False
    """Whether some machine has several workers, which makes NCCL open more channels on all."""
    has_evaluator: bool = False
    is_first: bool = True
    """Whether the task is rank 0 of its role."""
    workers_on_host: int = 1
    hosts: int = 1
    """The number of hosts that have workers."""

    @classmethod
    def for_each_task(
        cls, placement: Placement, strategy: StrategySettings
    ) -> dict[PlacedTask, TaskRole]:
        ps_tasks = [task for task in placement.tasks if task.role == "ps"]
        has_evaluator = any(task.role == "evaluator" for task in placement.tasks)
        workers = len(placement.workers)
        machines = {placement.hosts[task.host].machine for task in placement.workers}
        workers_on = Counter(placement.worker_hosts)
        return {
            task: cls(
                role=task.role,
                workers=workers,
                strategy=strategy,
                ps_tasks=len(ps_tasks),
                ps_index=ps_tasks.index(task) if task.role == "ps" else 0,
                shares_machine=len(machines) < workers,
                has_evaluator=has_evaluator,
                is_first=task.rank == 0,
                workers_on_host=workers_on[task.host],
                hosts=len(workers_on),
            )
            for task in placement.tasks
        }


def on_device(footprint: WorkerFootprint, task: TaskRole) -> dict[str, int]:
    """Return what the task holds on its device at the peak of a step, by purpose."""
    step = {"tensors": _step_bytes(footprint)}
    if not footprint.training:
        return step
    if task.role == "ps":
        return _ps_task_memory(footprint, task)
    return step | task.strategy.traits.step_memory(_worker_sizes(footprint, task))


def between_steps(footprint: WorkerFootprint, task: TaskRole) -> dict[str, int]:
    """Return what a worker's strategy keeps on the device while no step runs."""
    return task.strategy.traits.idle_memory(_worker_sizes(footprint, task))


def nccl_bytes(footprint: WorkerFootprint, task: TaskRole) -> int:
    """Return the size of NCCL's buffers, for the strategies whose workers run collectives."""
    uses_nccl = footprint.training and task.role == "worker" and task.strategy.traits.uses_nccl
    if not uses_nccl:
        return 0
    shards = footprint.shards or task.workers
    between_replicas = nccl_buffer_bytes(task.workers // shards, shares_machine=False)
    return nccl_buffer_bytes(shards, task.shares_machine) + between_replicas


def in_ram(footprint: WorkerFootprint, task: TaskRole) -> dict[str, int]:
    """Return what the task holds in host RAM for messages to the evaluator and the ps tasks."""
    if not footprint.training:
        return {}
    # The first worker has one snapshot in transit and the next one waiting. The evaluator has one.
    snapshots = 2 * (task.has_evaluator and task.is_first) + (task.role == "evaluator")
    parts = {"snapshots": snapshots * footprint.parameter_bytes}
    if task.role == "worker" and task.ps_tasks and footprint.device != "cpu":
        parts["messages"] = _message_bytes(footprint, task)
    elif task.role == "worker" and footprint.device != "cpu":
        parts |= task.strategy.traits.ram_beside_gpu(_worker_sizes(footprint, task))
    return parts


def _step_bytes(footprint: WorkerFootprint) -> int:
    return footprint.peak_bytes - footprint.untouched_bytes


def _worker_sizes(footprint: WorkerFootprint, task: TaskRole) -> WorkerSizes:
    builds_messages_on_device = task.ps_tasks and footprint.device == "cpu"
    return WorkerSizes(
        workers=task.workers,
        step_bytes=_step_bytes(footprint),
        parameter_bytes=footprint.parameter_bytes,
        gradient_bytes=footprint.gradient_bytes,
        optimizer_state_bytes=footprint.state_bytes,
        message_bytes=_message_bytes(footprint, task) if builds_messages_on_device else 0,
        is_sharded=footprint.shards is not None,
        trainable=footprint.trainable,
        hosts=task.hosts,
        is_on_cpu=footprint.device == "cpu",
    )


def _ps_task_memory(footprint: WorkerFootprint, task: TaskRole) -> dict[str, int]:
    tensors = _tensor_bytes_by_shard(footprint, task)[task.ps_index]
    share = sum(tensors) / sum(footprint.tensor_bytes)
    parts = {
        "tensors": int(share * (footprint.parameter_bytes + footprint.state_bytes)),
        # Each worker has a gradient waiting here, or new weights in transit to it.
        "messages": int(share * footprint.gradient_bytes * (task.workers + 1)),
        "update": 2 * max(tensors, default=0),
    }
    # The optimizer's factory needs the full model, which stays until the shard's values arrive.
    building = footprint.parameter_bytes + sum(tensors)
    return parts | {"model_being_built": max(0, building - sum(parts.values()))}


def _message_bytes(footprint: WorkerFootprint, task: TaskRole) -> int:
    return min(max(map(sum, _tensor_bytes_by_shard(footprint, task))), footprint.gradient_bytes)


def _tensor_bytes_by_shard(footprint: WorkerFootprint, task: TaskRole) -> list[list[int]]:
    sizes = dict(enumerate(footprint.tensor_bytes))
    return [[sizes[index] for index in shard] for shard in assign_to_shards(sizes, task.ps_tasks)]
