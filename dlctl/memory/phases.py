"""What a task holds in each phase of a run: training, evaluation, saving and loading. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dlctl.memory import strategy_overhead
from dlctl.memory.strategy_overhead import TaskRole

if TYPE_CHECKING:
    from dlctl.memory.accounting import EvaluationFootprint, WorkerFootprint


@dataclass(frozen=True)
class Phase:
    """This is the memory that a task holds at the fullest moment of one phase, by its parts."""

    on_device: dict[str, int]
    allocator_bytes: int = 0
    in_ram: dict[str, int] = field(default_factory=dict)
    beside_gpu: dict[str, int] = field(default_factory=dict)
    """What RAM holds only because the device is a GPU."""


def phases_of(needs: WorkerFootprint, duty: TaskRole) -> dict[str, Phase]:
    """Return the phases that a task of this duty goes through, its main one first."""
    if duty.role == "ps":
        return {"training": Phase(strategy_overhead.on_device(needs, duty))}
    if not needs.training:
        return {"inference": _step(needs, duty), "loading": _loading(needs, 0)}
    if duty.role == "evaluator":
        return {"evaluation": _on_evaluator(needs, duty), "loading": _loading(needs, 0)}
    state = 0 if duty.shards else needs.state_bytes
    phases = {"training": _step(needs, duty)}
    if needs.evaluation and not duty.has_evaluator:
        phases["evaluation"] = _on_worker(needs, needs.evaluation, duty)
    return phases | {"saving": _saving(needs, duty, state), "loading": _loading(needs, state)}


def _step(needs: WorkerFootprint, duty: TaskRole) -> Phase:
    in_ram = strategy_overhead.in_ram(needs, duty) | {"batches": needs.waiting_batch_bytes}
    offloaded = {"offloaded": needs.offloaded_bytes}
    return Phase(strategy_overhead.on_device(needs, duty), needs.allocator_bytes, in_ram, offloaded)


def _on_worker(needs: WorkerFootprint, evaluation: EvaluationFootprint, duty: TaskRole) -> Phase:
    batches = evaluation.waiting_batch_bytes + needs.waiting_batch_bytes * evaluation.during_epoch
    return Phase(
        {"tensors": evaluation.peak_bytes} | strategy_overhead.between_steps(needs, duty),
        evaluation.allocator_bytes,
        {"batches": batches, "metric_outputs": _metric_bytes(evaluation, duty.workers, duty)},
        {"offloaded": needs.offloaded_bytes},  # torch keeps pinned memory once it has it
    )


def _on_evaluator(needs: WorkerFootprint, duty: TaskRole) -> Phase:
    evaluation, snapshots = needs.evaluation, strategy_overhead.in_ram(needs, duty)
    if evaluation is None:  # it could not be traced, and a report warns of that
        return Phase({"tensors": needs.parameter_bytes}, in_ram=snapshots)
    outputs = _metric_bytes(evaluation, 1, duty)
    return Phase(
        {"tensors": evaluation.peak_bytes - evaluation.state_bytes},
        evaluation.allocator_bytes,
        snapshots | {"batches": evaluation.waiting_batch_bytes, "metric_outputs": outputs},
    )


def _metric_bytes(evaluation: EvaluationFootprint, scorers: int, duty: TaskRole) -> int:
    """Each task keeps its outputs and serialises them, and the first one joins everybody's."""
    own = evaluation.output_bytes // scorers
    if not duty.is_first:
        return 4 * own  # safetensors copies them twice while it makes its one string of bytes
    return 2 * own + evaluation.output_bytes + evaluation.joined_output_bytes


def _saving(needs: WorkerFootprint, duty: TaskRole, state_bytes: int) -> Phase:
    """Checkpoints and the trained model are written one tensor at a time, with no full copy."""
    tensors = needs.parameter_bytes + state_bytes + needs.saving_bytes
    return Phase(
        {"tensors": tensors} | strategy_overhead.between_steps(needs, duty),
        in_ram=strategy_overhead.in_ram(needs, duty) | {"batches": needs.waiting_batch_bytes},
        beside_gpu={
            "offloaded": needs.offloaded_bytes,
            "tensor_being_saved": needs.largest_tensor_bytes,
        },
    )


def _loading(needs: WorkerFootprint, state_bytes: int) -> Phase:
    """The model is built in RAM and then moved. A checkpoint is mapped, and copied into place."""
    building = max(needs.building_bytes, needs.parameter_bytes)
    restored = needs.parameter_bytes + state_bytes
    tensors = max(restored, building) if needs.device == "cpu" else restored
    return Phase({"tensors": tensors}, beside_gpu={"model_being_built": building})
