"""This module works out each task's memory budget, and what the task requires of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlctl.errors import SpecError
from dlctl.memory import strategy_overhead
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.phases import phases_of
from dlctl.memory.strategy_overhead import TaskRole
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.run.strategy import StrategySettings
from dlctl.spec.units import parse_size_flag

MIB = 1 << 20
CUDA_CONTEXT_BYTES = 1343 * MIB
CUBLAS_WORKSPACE_BYTES = 2 * 8_519_680
CUDA_HEADROOM = 0.15
CUDA_LIBRARIES_RAM_BYTES = 1024 * MIB
CPU_HEADROOM = 0.12
# A task whose tensors peak below this size keeps freed memory, which makes small steps much faster.
POOLED_TENSOR_BYTES = 96 * MIB
_POOLED_SHARE, _ROOM_FOR_POOLING = 0.3, 2


@dataclass(frozen=True)
class TaskBudget:
    """A task's host and device, with the memory that it may use. A size of None is unknown."""

    task: str
    host: str
    device: str
    device_bytes: int | None
    ram_bytes: int | None
    """The task's equal share of the machine's RAM."""
    tasks_on_machine: int
    task_role: TaskRole = field(default_factory=TaskRole)


@dataclass(frozen=True)
class MemoryRequirement:
    """What a task requires of one memory (RAM or a GPU), in the phase that requires the most."""

    memory: str
    parts: dict[str, int]
    headroom_bytes: int
    budget_bytes: int | None
    phase: str
    phases: dict[str, int]
    """The requirement in each phase: training or inference, evaluation, saving and loading."""

    @property
    def required_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        return None if self.budget_bytes is None else self.required_bytes <= self.budget_bytes

    def excess(self, *, headroom: bool) -> float:
        """Return the bytes over the budget. The result is negative if there is room."""
        if self.budget_bytes is None:
            return float("-inf")
        return self.required_bytes + headroom * self.headroom_bytes - self.budget_bytes


def parse_budget(budget: int | str | None) -> int | None:
    """Return the bytes of `--budget`."""
    if isinstance(budget, str) and budget.isdecimal() and int(budget) < 1024:
        raise SpecError(f"--budget {budget} is a count of bytes", f"did you mean {budget}GiB?")
    return None if budget is None else parse_size_flag("--budget", budget)


def task_budgets(
    placement: Placement, config: AnyConfig, device_budget: int | None = None
) -> list[TaskBudget]:
    """Return every task's budget. `device_budget` overrides the memory of each task's device."""
    tasks_on_machine = Counter(placement.hosts[task.host].machine for task in placement.tasks)
    settings = config.cluster.host_settings()
    strategy = config.strategy if isinstance(config, RunConfig) else StrategySettings()
    roles = TaskRole.for_each_task(placement, strategy)
    budgets = []
    for task in placement.tasks:
        host = placement.hosts[task.host]
        tasks = tasks_on_machine[host.machine]
        ram, gpu_bytes = host.memory_bytes, None
        if ram is not None:
            ram = (settings[task.host].memory or _round_down(ram)) // tasks
        if task.device != "cpu":
            gpu_bytes = device_budget or task.device_bytes
            if host.gpus is None and not settings[task.host].memory:
                ram = None  # this machine only plans for a GPU that it lacks, and will not train
        elif device_budget and placement.device_type == "cpu":
            ram, tasks = device_budget, 1
        budgets.append(
            TaskBudget(str(task.name), task.host, task.device, gpu_bytes, ram, tasks, roles[task])
        )
    return budgets


def task_requirements(footprint: WorkerFootprint, budget: TaskBudget) -> list[MemoryRequirement]:
    """Return the task's requirement on its device, and then on RAM if the device is a GPU."""
    phases = phases_of(footprint, budget.task_role)
    interpreter = {"interpreter": footprint.interpreter_bytes}
    if budget.device == "cpu":
        parts = {}
        for name, phase in phases.items():
            allocator = phase.allocator_bytes + _malloc_bytes(phase.on_device["tensors"])
            parts[name] = phase.on_device | {"allocator": allocator} | interpreter | phase.in_ram
        return [_requirement("RAM", parts, CPU_HEADROOM, budget.ram_bytes)]
    context = {
        "context": CUDA_CONTEXT_BYTES + CUBLAS_WORKSPACE_BYTES,
        "nccl": strategy_overhead.nccl_bytes(footprint, budget.task_role),
    }
    on_gpu = {
        name: phase.on_device | {"allocator": phase.allocator_bytes} | context
        for name, phase in phases.items()
    }
    libraries = interpreter | {"cuda_libraries": CUDA_LIBRARIES_RAM_BYTES}
    in_ram = {
        name: libraries | phase.in_ram | phase.in_ram_for_gpu for name, phase in phases.items()
    }
    return [
        _requirement(budget.device, on_gpu, CUDA_HEADROOM, budget.device_bytes),
        _requirement("RAM", in_ram, CUDA_HEADROOM, budget.ram_bytes),
    ]


def worst_excess(
    footprint: WorkerFootprint, budgets: Sequence[TaskBudget], *, headroom: bool
) -> float:
    """Return the largest shortfall in the cluster, which is zero or less if every task fits."""
    distinct = {(each.device_bytes, each.ram_bytes, each.task_role): each for each in budgets}
    return max(
        requirement.excess(headroom=headroom)
        for budget in distinct.values()
        for requirement in task_requirements(footprint, budget)
    )


def pooling_if_roomy(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a CPU task's entry in the report, changed to keep freed memory if there is room.

    Returning each large block to the system makes a transformer's step about 1.6 times as long.
    """
    is_roomy = _ROOM_FOR_POOLING * entry["required_bytes"] <= (entry["budget_bytes"] or 0)
    if entry["device"] != "cpu" or entry.get("pools_memory") or not is_roomy:
        return dict(entry)
    kept = int(_POOLED_SHARE * entry["parts"].get("tensors", 0))
    return {**entry, "pools_memory": True, "required_bytes": entry["required_bytes"] + kept}


def _round_down(probed: int) -> int:
    """Round free RAM down by under 2%, so that its small variations give the same report."""
    dropped = max(0, probed.bit_length() - 7)
    return probed >> dropped << dropped


def _malloc_bytes(peak: int) -> int:
    """Return malloc's overhead, under the settings of training/runtime/allocator.py."""
    return int(_POOLED_SHARE * peak if peak <= POOLED_TENSOR_BYTES else 0.02 * peak + 16 * MIB)


def _requirement(
    memory: str,
    by_phase: dict[str, dict[str, int]],
    headroom_share: float,
    budget_bytes: int | None,
) -> MemoryRequirement:
    totals = {phase: sum(parts.values()) for phase, parts in by_phase.items()}
    phase = max(totals, key=totals.__getitem__)
    present = {name: size for name, size in by_phase[phase].items() if size}
    return MemoryRequirement(
        memory, present, int(headroom_share * totals[phase]), budget_bytes, phase, totals
    )
