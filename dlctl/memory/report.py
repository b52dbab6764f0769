"""This module compares an estimate with the budgets of a cluster's tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlctl.errors import DoesNotFitError
from dlctl.memory import nccl
from dlctl.memory.accounting import (
    POOLED_TENSOR_BYTES,
    MemoryRequirement,
    TaskBudget,
    task_requirements,
)
from dlctl.memory.messages import Estimate
from dlctl.spec.parse.yaml_io import dump_yaml
from dlctl.spec.units import format_size

NO_BUDGET_HINT = "declare the hosts' memory or device_memory in the cluster spec"
_STEP_PHASES = ("training", "inference")


@dataclass(frozen=True)
class TaskMemory:
    """One task's memory requirements, with its budget."""

    budget: TaskBudget
    requirements: list[MemoryRequirement]
    """The requirement on the task's device, and then on RAM if the device is a GPU."""

    @property
    def task(self) -> str:
        return self.budget.task

    @property
    def host(self) -> str:
        return self.budget.host

    @property
    def required_bytes(self) -> int:
        return self.requirements[0].required_bytes

    @property
    def tightest(self) -> MemoryRequirement:
        """The requirement that does not fit, or else the one on the task's device."""
        return next(
            (requirement for requirement in self.requirements if requirement.fits is False),
            self.requirements[0],
        )

    @property
    def fits(self) -> bool | None:
        return self.tightest.fits

    def describe(self) -> str:
        requirement = self.tightest
        needs = f"{self.task} on {self.host} needs {format_size(requirement.required_bytes)}"
        when = "" if requirement.phase in _STEP_PHASES else f" for {requirement.phase}"
        if requirement.budget_bytes is None:
            return needs + when
        budget = format_size(requirement.budget_bytes)
        if requirement.memory != "RAM":
            return f"{needs}{when}, and {requirement.memory} has {budget} free"
        tasks = self.budget.tasks_on_machine
        if tasks == 1:
            return f"{needs} of RAM{when}, and has {budget}"
        return f"{needs} of RAM{when}, and has {budget} as one of {tasks} tasks there"

    def to_json(self) -> dict[str, Any]:
        device, ram = self.requirements[0], self.requirements[-1]
        return {
            "task": self.task,
            "host": self.host,
            "device": self.budget.device,
            "required_bytes": device.required_bytes,
            "budget_bytes": device.budget_bytes,
            "fits": self.fits,
            "phase": device.phase,
            "phases": device.phases,
            "parts": device.parts,
            "pools_memory": device.parts.get("tensors", 0) <= POOLED_TENSOR_BYTES,
            "host_required_bytes": ram.required_bytes,
            "host_budget_bytes": ram.budget_bytes,
        }


def _urgency(task: TaskMemory) -> tuple[bool, bool, float]:
    """Rank a task for the verdict: one that does not fit, then a worker, then the least room."""
    is_worker = task.budget.task_role.role == "worker"
    return task.fits is False, is_worker, task.tightest.excess(headroom=False)


class MemoryReport:
    """The memory that a run needs, and whether it fits.

    The attributes are the keys of `dlctl memory-report --json`.
    """

    def __init__(self, estimate: Estimate, budgets: Sequence[TaskBudget]) -> None:
        footprint = estimate.footprint
        self.mode = estimate.mode
        self.device = footprint.device
        self.batch_size = estimate.batch_size
        self.parameters = estimate.parameters
        self.trainable_parameters = estimate.trainable_parameters
        self.evaluation_peak_bytes = (
            footprint.evaluation.peak_bytes if footprint.evaluation else None
        )
        self.evaluation_batch_size = (
            footprint.evaluation.batch_size if footprint.evaluation else None
        )
        self.method = estimate.method
        self.torch_version = estimate.torch_version
        self.peak_bytes = footprint.peak_bytes
        self.by_type = estimate.by_type
        self.per_example_bytes = estimate.per_example_bytes
        self.fixed_bytes = None
        if self.per_example_bytes is not None:
            self.fixed_bytes = self.peak_bytes - self.batch_size * self.per_example_bytes
        self.layers = estimate.layers
        self.timeline = estimate.timeline
        self.assumptions = [*estimate.assumptions]
        self.plan = estimate.plan
        self.sharding = estimate.sharding
        self.measured_peak_bytes = estimate.measured_peak_bytes

        self.tasks = [
            TaskMemory(budget, task_requirements(footprint, budget)) for budget in budgets
        ]
        if any("nccl" in task.requirements[0].parts for task in self.tasks):
            self.assumptions.append(nccl.ASSUMPTION)
        self.tightest = max(self.tasks, key=_urgency)
        on_device = self.tightest.requirements[0]
        self.required_bytes = on_device.required_bytes
        self.phase = self.tightest.tightest.phase
        self.reclaimable_bytes = footprint.reclaimable_bytes
        self.headroom_bytes = on_device.headroom_bytes
        self.budget_bytes = on_device.budget_bytes
        self.fits = self.tightest.fits
        self.max_batch_size = None if self.fits is None else estimate.max_batch_size
        self.remedies = estimate.remedies if self.fits is False else []
        if self.fits is False and self.tightest.budget.task_role.role == "ps":
            self.remedies = ["add ps tasks to share the parameters, or give it more memory"]
        self.warnings = [*estimate.warnings, *self._budget_warnings()]

    @property
    def hosts_without_budget(self) -> list[str]:
        return list(dict.fromkeys(task.host for task in self.tasks if task.fits is None))

    @property
    def plan_yaml(self) -> str | None:
        """The plan of `cache.default: auto` as YAML, to paste into the run file."""
        return dump_yaml({"cache": self.plan.cache.model_dump()}) if self.plan else None

    def does_not_fit_error(self) -> DoesNotFitError:
        task = self.tightest
        short = format_size(task.tightest.excess(headroom=False))
        others = sum(each.fits is False for each in self.tasks) - 1
        also = f"{others} more of the {len(self.tasks)} tasks would not fit" if others else ""
        message = f"{task.describe()}: {short} short"
        if self.phase not in _STEP_PHASES:
            message = f"{self.phase} does not fit: {message}"
        return DoesNotFitError(message, also, *self.remedies, task=task.task, host=task.host)

    def to_json(self) -> dict[str, Any]:
        plain = (
            *("mode", "device", "batch_size", "parameters", "peak_bytes", "by_type"),
            *("fixed_bytes", "per_example_bytes", "required_bytes", "headroom_bytes"),
            *("budget_bytes", "fits", "max_batch_size", "method", "measured_peak_bytes"),
            *("remedies", "warnings", "assumptions", "reclaimable_bytes", "torch_version"),
            *("trainable_parameters", "evaluation_peak_bytes", "evaluation_batch_size", "phase"),
        )
        return {name: getattr(self, name) for name in plain} | {
            "plan": self.plan and self.plan.model_dump(),
            "sharding": self.sharding and self.sharding.model_dump(),
            "tasks": [task.to_json() for task in self.tasks],
            "layers": [layer.model_dump() for layer in self.layers],
        }

    def __repr__(self) -> str:
        return f"<MemoryReport: {self.tightest.describe()}>"

    def _budget_warnings(self) -> list[str]:
        warnings = []
        if hosts := self.hosts_without_budget:
            named = ", ".join(hosts[:5]) + (", ..." if hosts[5:] else "")
            warnings.append(f"no memory budget for {named}, so no verdict: {NO_BUDGET_HINT}")
        if self.fits and self.tightest.tightest.excess(headroom=True) > 0:
            warnings.append(
                f"a close fit: {self.tightest.describe()}, "
                f"but the estimate may be {format_size(self.headroom_bytes)} low"
            )
        return warnings
