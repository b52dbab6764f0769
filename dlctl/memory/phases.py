"""This module lists what a task holds during training, evaluation, saving and loading."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlctl.memory import strategy_overhead
from dlctl.memory.footprint import EvaluationFootprint, WorkerFootprint
from dlctl.memory.strategy_overhead import TaskRole


@dataclass(frozen=True)
class Phase:
    """The memory that a task holds at the peak of one phase of a run, by purpose."""

    on_device: dict[str, int]
    allocator_bytes: int = 0
    in_ram: dict[str, int] = field(default_factory=dict)
    in_ram_for_gpu: dict[str, int] = field(default_factory=dict)
    """The RAM that is needed only if the device is a GPU."""


def phases_of(footprint: WorkerFootprint, task_role: TaskRole) -> dict[str, Phase]:
    """Return the phases that a task with this role goes through, starting with its main phase."""
    if footprint.is_script:
        tensors, in_ram = {"tensors": footprint.peak_bytes}, {"data": footprint.offloaded_bytes}
        first = {"tensors": footprint.first_step_bytes}
        return {
            "training": Phase(tensors, footprint.allocator_bytes, in_ram_for_gpu=in_ram),
            "starting": Phase(first, in_ram_for_gpu=in_ram),
            "loading": _loading(footprint, 0),
        }
    if task_role.role == "ps":
        return {"training": Phase(strategy_overhead.on_device(footprint, task_role))}
    if not footprint.training:
        return {"inference": _step(footprint, task_role), "loading": _loading(footprint, 0)}
    if task_role.role == "evaluator":
        return {
            "evaluation": _evaluation_on_evaluator(footprint, task_role),
            "loading": _loading(footprint, 0),
        }
    state = 0 if task_role.strategy.traits.uses_ps_tasks else footprint.state_bytes
    phases = {"training": _step(footprint, task_role)}
    if footprint.evaluation and not task_role.has_evaluator:
        phases["evaluation"] = _evaluation_on_worker(footprint, footprint.evaluation, task_role)
    return phases | {
        "saving": _saving(footprint, task_role, state),
        "loading": _loading(footprint, state, task_role.workers_on_host if footprint.shards else 1),
    }


def _step(footprint: WorkerFootprint, task_role: TaskRole) -> Phase:
    in_ram = strategy_overhead.in_ram(footprint, task_role) | {
        "batches": footprint.waiting_batch_bytes
    }
    offloaded = {"offloaded": footprint.offloaded_bytes}
    return Phase(
        strategy_overhead.on_device(footprint, task_role),
        footprint.allocator_bytes,
        in_ram,
        offloaded,
    )


def _evaluation_on_worker(
    footprint: WorkerFootprint, evaluation: EvaluationFootprint, task_role: TaskRole
) -> Phase:
    batches = (
        evaluation.waiting_batch_bytes + footprint.waiting_batch_bytes * evaluation.during_epoch
    )
    return Phase(
        {"tensors": evaluation.peak_bytes} | strategy_overhead.between_steps(footprint, task_role),
        evaluation.allocator_bytes,
        {
            "batches": batches,
            "metric_outputs": _metric_bytes(evaluation, task_role.workers, task_role),
        },
        {"offloaded": footprint.offloaded_bytes},  # torch never gives pinned memory back
    )


def _evaluation_on_evaluator(footprint: WorkerFootprint, task_role: TaskRole) -> Phase:
    evaluation, snapshots = footprint.evaluation, strategy_overhead.in_ram(footprint, task_role)
    if evaluation is None:  # evaluation could not be traced, and the report warns of that
        return Phase({"tensors": footprint.parameter_bytes}, in_ram=snapshots)
    outputs = _metric_bytes(evaluation, 1, task_role)
    return Phase(
        {"tensors": evaluation.peak_bytes - evaluation.state_bytes},
        evaluation.allocator_bytes,
        snapshots | {"batches": evaluation.waiting_batch_bytes, "metric_outputs": outputs},
    )


def _metric_bytes(evaluation: EvaluationFootprint, evaluators: int, task_role: TaskRole) -> int:
    """Each task keeps and serialises its outputs, and the first task concatenates all of them."""
    local = evaluation.output_bytes // evaluators
    if not task_role.is_first:
        return 4 * local  # safetensors copies the outputs twice while it serialises them
    return 2 * local + evaluation.output_bytes + evaluation.joined_output_bytes


def _saving(footprint: WorkerFootprint, task_role: TaskRole, state_bytes: int) -> Phase:
    """Checkpoints and the trained model are written one tensor at a time, with no full copy."""
    tensors = footprint.parameter_bytes + state_bytes + footprint.saving_bytes
    return Phase(
        {"tensors": tensors} | strategy_overhead.between_steps(footprint, task_role),
        in_ram=strategy_overhead.in_ram(footprint, task_role)
        | {"batches": footprint.waiting_batch_bytes},
        in_ram_for_gpu={
            "offloaded": footprint.offloaded_bytes,
            "tensor_being_saved": footprint.largest_tensor_bytes,
        },
    )


def _loading(footprint: WorkerFootprint, state_bytes: int, builders: int = 1) -> Phase:
    """The model is built in RAM and then moved. A checkpoint is mapped, and copied into place.

    Under sharding, a host's `builders` take turns, so each is charged its share of one build.
    """
    building = max(footprint.building_bytes, footprint.parameter_bytes)
    if footprint.shards:
        finished = footprint.parameter_bytes if footprint.device == "cpu" else 0
        building = (building + (builders - 1) * finished) // builders
    restored = footprint.parameter_bytes + state_bytes
    tensors = max(restored, building) if footprint.device == "cpu" else restored
    return Phase({"tensors": tensors}, in_ram_for_gpu={"model_being_built": building})
