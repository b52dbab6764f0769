"""Loads a run for `--resume`, and refuses the changes of settings that it cannot survive."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from dlctl.errors import SettingError, SpecError
from dlctl.protocol.files import remove_tree
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import AlreadySupervisedError
from dlctl.records.folder import RunFolder
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.load.script import check_script, run_file_flag_overrides
from dlctl.spec.load.spec_file import AnyFile, CliOverrides, PathLike, build_spec_file
from dlctl.spec.parse.document import read_document
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.roles import nproc_per_node, run_hosts, worker_jobs
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig, ScriptConfig

# Changing one of these would alter the meaning of a checkpoint's parts or its place in the epoch.
_FIXED_SETTINGS = (
    ("strategy", "kind"),
    ("strategy", "mode"),
    ("training", "seed"),
    ("model", "revision"),
    ("model", "task"),
    ("model", "labels"),
    ("model", "dtype"),
    ("lora", "rank"),
    ("lora", "alpha"),
    ("lora", "targets"),
    ("data", "pack"),
    ("data", "shuffle"),
    ("data", "prebatched"),
)


@dataclass(frozen=True)
class PreviousRun:
    """A run that is being resumed, with the settings that it had."""

    folder: RunFolder
    config: AnyConfig
    project: Path
    """The folder that the run was first started from."""
    updates_code: bool
    """Whether `--update-code` replaces the saved code with the project's."""
    workers: int | None = None
    """How many workers the run had. It is None for a script, or if it is not known."""

    def check_workers(self, config: AnyConfig, workers: int) -> None:
        """Refuse a new number of workers if the data may not be repartitioned."""
        is_fixed = isinstance(config, RunConfig) and config.data.repartition == "never"
        if is_fixed and self.workers not in (None, workers):
            problem = f"is never, and {workers} workers cannot keep the shares of {self.workers}"
            hint = "add --set data.repartition=on-resize"
            raise SettingError(("data", "repartition"), problem, hint)

    def has_same_data(self, config: AnyConfig) -> bool:
        """Return whether data that was exported for the previous launch can be reused."""
        old = self.config
        if self.updates_code or not (isinstance(config, RunConfig) and isinstance(old, RunConfig)):
            return False
        return old.data == config.data and old.training.steps == config.training.steps

    def folder_for(self, run_dir: Path | None) -> RunFolder:
        """Return the run's own folder or, if `run_dir` is given, a new copy of it there."""
        if run_dir is None:
            return self.folder
        try:
            shutil.copytree(self.folder.path, run_dir, symlinks=True, dirs_exist_ok=True)
        except OSError as error:
            hint = "choose another --run-dir"
            raise SpecError(f"cannot copy the run to {run_dir}: {error}", hint) from None
        return RunFolder(run_dir.absolute())

    def remove_copy(self, copy: RunFolder) -> None:
        """Undo `folder_for`, but keep any other files that were already in that folder."""
        names = {copy.report.name, copy.logs.name, *os.listdir(self.folder.path)}
        for path in (copy.path / name for name in names):
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            copy.path.rmdir()


def load_staged(folder: RunFolder) -> tuple[AnyFile, PreviousRun]:
    """Like `load_resumed`, with the settings and code that `Launcher.staged` has put there."""
    file, previous = load_resumed(folder.path, False, flags=[])
    if (staged := RunFolder(folder.staged)).run_file.exists():
        code = (staged.code if staged.code.exists() else folder.code).resolve()
        document = read_document(staged.run_file)
        kind = type(file.config)
        file = cast(
            AnyFile, build_spec_file(kind, document, folder.path, code, CliOverrides(), None)
        )
        previous = replace(previous, updates_code=staged.code.exists())
    return file, previous


def load_resumed(run: PathLike, update_code: bool, **changes: Any) -> tuple[AnyFile, PreviousRun]:
    """Return the run's stored settings with `changes` applied, and the run as it was."""
    folder = RunFolder.find(run)
    state = read_state(folder)
    is_detached = state.detached and state.launches and not state.is_left_running
    if folder.is_supervised or (is_detached and not state.has_ended):
        hint = "watch it with `dlctl attach`, or first end it with `dlctl stop`"
        raise AlreadySupervisedError(f"{folder.path.name} is running", hint)
    folder.read_run_file()  # this raises if the folder has none
    project = Path(state.project or folder.code)
    if update_code and not state.project:
        hint = f"copy the new code into {folder.code}, and resume without --update-code"
        raise SpecError(f"--update-code: {folder.events} no longer says where the project is", hint)
    if not update_code and not folder.code.is_dir():
        raise SpecError(f"{folder.code} is missing", "add --update-code to use the project's code")
    if update_code and not project.is_dir():
        hint = "resume without --update-code to run the saved code"
        raise SpecError(f"--update-code: the project is no longer at {project}", hint)
    code = (project if update_code else folder.code).resolve()
    document = read_document(folder.run_file)
    if "script" in document.data:
        file = build_spec_file(
            ScriptConfig, document, folder.path, code, CliOverrides(**changes), check_script
        )
        return file, PreviousRun(folder, file.config, project, update_code)
    changes["flags"] = run_file_flag_overrides(changes["flags"])
    config = build_spec_file(RunConfig, document, folder.path, code, CliOverrides(), None).config
    changed = load_run_file(folder.run_file, project=code, **changes)
    recorded = {name: Resources(**host["resources"]) for name, host in state.hosts.items()}
    with changed.locating_errors():
        previous = PreviousRun(
            folder, config, project, update_code, _count_workers(config, recorded)
        )
        _check_changes(config, changed.config)
        if workers := _count_workers(changed.config, {}):
            previous.check_workers(changed.config, workers)
    return changed, previous


def _count_workers(config: RunConfig, probed: Mapping[str, Resources]) -> int | None:
    """Count the workers. Returns None if that depends on a host not in `probed`."""
    if isinstance(nproc_per_node(config), str) and not probed.keys() >= run_hosts(config).keys():
        return None
    cluster = expand_tasks(config, probed).cluster
    return len(cluster.tasks(*worker_jobs(cluster)))


def _check_changes(stored: RunConfig, config: RunConfig) -> None:
    for key in _FIXED_SETTINGS:
        before, now = (getattr(getattr(each, key[0]), key[1], None) for each in (stored, config))
        if before != now:
            was = str(before).lower() if before is None or isinstance(before, bool) else before
            problem = f"cannot change from {was} when a run is resumed"
            raise SettingError(key, problem, "leave it as it was, or start a new run")
    if (stored.data.repartition == "always") != (config.data.repartition == "always"):
        problem = "cannot change to or from always when a run is resumed"
        raise SettingError(("data", "repartition"), problem, "leave it as it was")
