"""The checks that a run must pass before it trains: of its settings, its data and its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

from dlctl.errors import SettingError
from dlctl.hf.packages import check_installed, packages_for
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.launch.fine_tuning import Inspection, Inspector
from dlctl.launch.preflight import AnyMemoryCheck
from dlctl.launch.script_memory import ScriptMemoryCheck
from dlctl.memory.argument_check import check_project_factories, start_library_check
from dlctl.memory.precheck import MemoryCheck
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.load.spec_file import AnyFile
from dlctl.spec.run.config import RunConfig
from dlctl.views.trackers.listener import check_trackers_installed


def check_settings(file: AnyFile) -> None:
    """Make the checks that start no process, and raise for the first one that fails."""
    config = file.config
    if isinstance(config, RunConfig) and config.data.train is None:
        hint = "add it, like data: {train: data.py:train_set}"
        raise SettingError(("data", "train"), "is required for training", hint)
    check_trackers_installed(config.track)
    if isinstance(config, RunConfig):
        check_project_factories(cast(RunFile, file))
        if config.pretrained:
            check_installed(packages_for(config))


def start_memory_check(
    file: AnyFile, files: Collection[str], *, require_fit: bool, budget: int | None
) -> AnyMemoryCheck | None:
    """Start the process that traces the run. `files` are those that hosts get.

    A script is traced only with `require_fit` or `budget`, as that runs it once more.
    """
    if isinstance(file.config, RunConfig):
        return MemoryCheck(cast(RunFile, file), require_fit=require_fit, budget=budget)
    if not (require_fit or budget):
        return None
    return ScriptMemoryCheck(
        file.config, file.project, files, require_fit=require_fit, budget=budget
    )


def start_input_checks(
    file: AnyFile,
    first_project: Path,
    requirements: HostRequirements,
    memory_check: AnyMemoryCheck | None,
    cleanup: contextlib.ExitStack,
) -> Callable[[], Inspection | None]:
    """Return a function that checks a pretrained run's data, and the factories' arguments.

    Exported data is read in `first_project`, the folder that the run was first started from.
    """
    config = file.config
    if not isinstance(config, RunConfig):
        return lambda: None
    check_arguments = (
        memory_check.check_arguments
        if isinstance(memory_check, MemoryCheck)
        else start_library_check(cast(RunFile, file), cleanup)
    )
    inspector = None
    if config.pretrained:
        project = first_project if config.data.delivery == "export" else file.project
        inspector = Inspector(config, project, requirements, cleanup)

    def check() -> Inspection | None:
        inspection = inspector.run() if inspector else None
        check_arguments()
        return inspection

    return check
