"""From one worker's tensors to what each task of the cluster needs, by its role. No torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dlctl.memory import strategy_overhead
from dlctl.memory.phases import phases_of
from dlctl.memory.strategy_overhead import TaskRole
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig

MIB = 1 << 20
CUDA_CONTEXT_BYTES = 1343 * MIB
CUBLAS_WORKSPACE_BYTES = 2 * 8_519_680
CUDA_HEADROOM = 0.15
CUDA_LIBRARIES_RAM_BYTES = 1024 * MIB
CPU_HEADROOM = 0.12
# Up to here a task keeps freed memory, which makes small steps much faster.
POOLED_TENSOR_BYTES = 96 * MIB


@dataclass(frozen=True)
class EvaluationFootprint:
    """This is what scoring data.eval holds on a worker."""

    batch_size: int
    peak_bytes: int
    """With the weights and the optimizer's state."""
    state_bytes: int
    """The optimizer's part of that peak, which an evaluator does not hold."""
    allocator_bytes: int
    waiting_batch_bytes: int
    output_bytes: int
    """The outputs and targets of all examples, which are kept in RAM for metrics."""
    joined_output_bytes: int
    """What joining those takes: they are padded, and half precision is widened."""
    during_epoch: bool
    """Training's batches are then waiting too."""


@dataclass(frozen=True)
class WorkerFootprint:
    """What one worker holds, whatever cluster it is in."""

    device: str
    training: bool
    peak_bytes: int
    allocator_bytes: int
    """What the device's allocator cannot avoid holding beyond the peak, or the first step adds."""
    reclaimable_bytes: int
    """What CUDA's allocator caches on top of that, and frees when the GPU is full."""
    untouched_bytes: int
    """The part of the peak that is never written, and so takes no RAM."""
    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int
    """The optimizer's, wherever it is held."""
    tensor_bytes: tuple[int, ...]
    """Each parameter's, where ps tasks share them."""
    waiting_batch_bytes: int
    offloaded_bytes: int
    interpreter_bytes: int
    building_bytes: int = 0
    """The most that the model's factory holds, as when it loads or converts weights."""
    saving_bytes: int = 0
    """The largest temporary on the device while weights are written, one tensor at a time."""
    largest_tensor_bytes: int = 0
    evaluation: EvaluationFootprint | None = None


@dataclass(frozen=True)
class TaskBudget:
    """A task's place, with the memory that it may have. None is unknown."""

    task: str
    host: str
    device: str
    device_bytes: int | None
    ram_bytes: int | None
    """Its equal share of the machine's RAM."""
    sharing: int
    """The tasks on its machine."""
    duty: TaskRole = field(default_factory=TaskRole)


@dataclass(frozen=True)
class MemoryRequirement:
    """This is what a task needs of one memory, in the phase of the run that needs most."""

    memory: str
    parts: dict[str, int]
    headroom_bytes: int
    budget_bytes: int | None
    phase: str
    phases: dict[str, int]
    """What each phase needs: training or inference, evaluation, saving and loading."""

    @property
    def required_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        return None if self.budget_bytes is None else self.required_bytes <= self.budget_bytes

    def excess(self, *, headroom: bool) -> float:
        """Bytes beyond the budget; negative where there is room."""
        if self.budget_bytes is None:
            return float("-inf")
        return self.required_bytes + headroom * self.headroom_bytes - self.budget_bytes


def task_budgets(
    placement: Placement, config: RunConfig, budget: int | None = None
) -> list[TaskBudget]:
    """`budget` is for each task's device, in place of what the placement says."""
    sharing = Counter(placement.hosts[task.host].machine for task in placement.tasks)
    settings, duty_of = (
        config.cluster.host_settings(),
        TaskRole.for_each_task(placement, config.strategy),
    )
    seats = []
    for task in placement.tasks:
        host = placement.hosts[task.host]
        tasks = sharing[host.machine]
        ram = host.memory_bytes
        if ram is not None:
            ram = (settings[task.host].memory or _steadied(ram)) // tasks
        if task.device != "cpu":
            if host.gpus is None and not settings[task.host].memory:
                ram = None  # a GPU is planned for on a machine that has none, and will not train
            own = budget or task.device_bytes
            seats.append(
                TaskBudget(str(task.name), task.host, task.device, own, ram, tasks, duty_of[task])
            )
        else:
            if budget and placement.device_type == "cpu":
                ram, tasks = budget, 1
            seats.append(
                TaskBudget(str(task.name), task.host, "cpu", None, ram, tasks, duty_of[task])
            )
    return seats


def task_requirements(needs: WorkerFootprint, seat: TaskBudget) -> list[MemoryRequirement]:
    """The task's claim on its device, then on host RAM if that is another memory."""
    phases = phases_of(needs, seat.duty)
    interpreter = {"interpreter": needs.interpreter_bytes}
    if seat.device == "cpu":
        parts = {}
        for name, phase in phases.items():
            allocator = phase.allocator_bytes + _malloc_bytes(phase.on_device["tensors"])
            parts[name] = phase.on_device | {"allocator": allocator} | interpreter | phase.in_ram
        return [_claim("RAM", parts, CPU_HEADROOM, seat.ram_bytes)]
    context = {
        "context": CUDA_CONTEXT_BYTES + CUBLAS_WORKSPACE_BYTES,
        "nccl": strategy_overhead.nccl_bytes(needs, seat.duty),
    }
    on_gpu = {
        name: phase.on_device | {"allocator": phase.allocator_bytes} | context
        for name, phase in phases.items()
    }
    libraries = interpreter | {"cuda_libraries": CUDA_LIBRARIES_RAM_BYTES}
    in_ram = {name: libraries | phase.in_ram | phase.beside_gpu for name, phase in phases.items()}
    return [
        _claim(seat.device, on_gpu, CUDA_HEADROOM, seat.device_bytes),
        _claim("RAM", in_ram, CUDA_HEADROOM, seat.ram_bytes),
    ]


def worst_excess(needs: WorkerFootprint, seats: Sequence[TaskBudget], *, headroom: bool) -> float:
    """The worst shortfall in the cluster: zero or less if every task fits."""
    distinct = {(seat.device_bytes, seat.ram_bytes, seat.duty): seat for seat in seats}.values()
    every = (claim for seat in distinct for claim in task_requirements(needs, seat))
    return max(claim.excess(headroom=headroom) for claim in every)


def _steadied(probed: int) -> int:
    """Free RAM is never the same twice. Rounded down by under 2%, it gives the same report."""
    dropped = max(0, probed.bit_length() - 7)
    return probed >> dropped << dropped


def _malloc_bytes(peak: int) -> int:
    """What malloc holds beyond the tensors, under the policy of training.footprint."""
    return int(0.3 * peak if peak <= POOLED_TENSOR_BYTES else 0.02 * peak + 16 * MIB)


def _claim(
    memory: str, by_phase: dict[str, dict[str, int]], uncertainty: float, budget: int | None
) -> MemoryRequirement:
    totals = {phase: sum(parts.values()) for phase, parts in by_phase.items()}
    phase = max(totals, key=totals.__getitem__)
    present = {name: size for name, size in by_phase[phase].items() if size}
    return MemoryRequirement(
        memory, present, int(uncertainty * totals[phase]), budget, phase, totals
    )
