"""What a run asks of its hosts, read from its settings and its project."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from dlctl.errors import SettingError
from dlctl.hosts.environment.requirements import LIBRARIES, TRAINING_VARIABLES, HostRequirements
from dlctl.hosts.sync.file_selection import FileSelection, select_files
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.files import is_within
from dlctl.spec.load.references import named_paths
from dlctl.spec.placement.roles import AnyConfig
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.environment import RequirementsFile
from dlctl.spec.run.script import ScriptConfig

_IMPORTS_DLCTL = re.compile(rb"(?m)^\s*(from dlctl\b|import [\w., ]*\bdlctl\b)")
_KNOWS_JOBS = re.compile(_IMPORTS_DLCTL.pattern + b"|TF_CONFIG")


def select_project_files(config: AnyConfig, project: Path) -> FileSelection:
    packages = RequirementsFile(config.environment, project)
    named = packages.files | packages.local - {"."}
    if isinstance(config, RunConfig):
        sources = {key: each.source for key, each in config.factories() if each.is_file}
        named |= named_paths(config, project)
    else:
        script = config.script
        sources = {("script", "path"): script.path} if script.path else {}
        named |= {script.path or script.title.replace(".", "/") + ".py"}
    selection = select_files(project, named, config.environment.max_project_size)
    for key, source in sources.items():
        for path in (Path(source), *Path(source).parents):
            if reason := selection.excluded.get(path.as_posix()):
                hint = "move that code to an ordinary file of the project"
                raise SettingError(key, f"{source} cannot be shipped: {reason}", hint)
    return selection


def with_all_jobs_inferred(
    config: ScriptConfig, project: Path, files: Collection[str]
) -> ScriptConfig:
    """A ps or evaluator task is of use only to a script that can tell that it is one."""
    if "all_jobs" in config.script.model_fields_set:
        return config
    found = {"all_jobs": _mentions(project, files, _KNOWS_JOBS)}
    return config.model_copy(update={"script": config.script.model_copy(update=found)})


def requirements_for(
    config: AnyConfig, variables: Mapping[str, str], project: Path, files: Collection[str]
) -> HostRequirements:
    environment = config.environment
    packages = RequirementsFile(environment, project)
    local = [name for name in files if is_within(name, packages.local)]
    outfit = HostRequirements(
        variables=variables,
        secret_names=environment.forward,
        lines=packages.lines,
        local_digest=FileManifest(project, local).digest if local else "",
        may_install=environment.install,
    )
    if isinstance(config, RunConfig):
        return replace(outfit, variables=TRAINING_VARIABLES | dict(variables))
    libraries = LIBRARIES if _mentions(project, files, _IMPORTS_DLCTL) else {"torch": ()}
    return replace(
        outfit, libraries=libraries, preload_modules=["dlctl.agent.tasks.script_wrapper"]
    )


def _mentions(project: Path, files: Collection[str], words: re.Pattern[bytes]) -> bool:
    for name in files:
        with contextlib.suppress(OSError):
            if name.endswith(".py") and words.search((project / name).read_bytes()):
                return True
    return False
