"""This module decides whether tracing with another torch release could change the verdict."""

from __future__ import annotations

from dlctl.memory.report import MemoryReport
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.run.environment import RequirementsFile, parse_requirement

# The largest difference that was measured between releases is 60%, for an LSTM on a CPU.
_SAFE_FACTOR = 2


def same_release(version: str, other: str) -> bool:
    """Compare the major and minor numbers, so that 2.6.0+cu124 and 2.6.1 are one release."""
    return version.split(".")[:2] == other.split(".")[:2]


def depends_on_release(report: MemoryReport) -> bool:
    """Return whether a task is over its budget, or so near it that another release might be."""
    return any(
        requirement.budget_bytes is not None
        and _SAFE_FACTOR * requirement.required_bytes > requirement.budget_bytes
        for task in report.tasks
        for requirement in task.requirements
    )


def other_release_warning(report: MemoryReport, tasks_torch: str) -> str:
    return (
        f"memory was traced with torch {report.torch_version}, but the tasks run {tasks_torch}, "
        "which may need more or less"
    )


def pin_warnings(report: MemoryReport, run: RunFile) -> list[str]:
    """Warn if the verdict is close and the run's requirements exclude the torch that traced it."""
    if not depends_on_release(report):
        return []
    for pin in map(parse_requirement, RequirementsFile(run.config.environment, run.project).lines):
        if pin is None or pin.name.lower() != "torch":
            continue
        exact = [each.version for each in pin.specifier if each.operator in ("==", "===")]
        allowed = pin.specifier.contains(report.torch_version, prereleases=True)
        if not allowed and not any(same_release(each, report.torch_version) for each in exact):
            return [other_release_warning(report, f"torch{pin.specifier}")]
    return []
