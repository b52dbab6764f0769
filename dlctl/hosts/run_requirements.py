"""Works out, from a run's settings and project, which files and packages its hosts need."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from dlctl.errors import SettingError
from dlctl.hf.hub import TOKEN_VARIABLE
from dlctl.hf.packages import packages_for
from dlctl.hosts.environment.requirements import (
    FINE_TUNING_MODULES,
    LIBRARIES,
    SCRIPT_MODULES,
    TRAINING_MODULES,
    TRAINING_VARIABLES,
    HostRequirements,
)
from dlctl.hosts.sync.file_selection import FileSelection, select_files
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.files import is_within
from dlctl.spec.load.references import named_paths
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.environment import RequirementsFile
from dlctl.spec.run.script import AnyConfig, ScriptConfig

_IMPORTS_DLCTL = re.compile(rb"(?m)^\s*(from dlctl\b|import [\w., ]*\bdlctl\b)")
_READS_JOB_NAME = re.compile(_IMPORTS_DLCTL.pattern + b"|TF_CONFIG")


def select_project_files(config: AnyConfig, project: Path) -> FileSelection:
    """Choose the files to ship. Raise SettingError if the run's own code cannot be shipped."""
    packages = RequirementsFile(config.environment, project)
    named = packages.files | packages.local - {"."}
    if isinstance(config, RunConfig):
        sources = {key: each.source for key, each in config.factories() if each.is_file}
        named |= named_paths(config, project)
    else:
        script = config.script
        sources = {("script", "path"): script.path} if script.path else {}
        named |= {script.path or script.title.replace(".", "/") + ".py"}
    model = config.pretrained if isinstance(config, RunConfig) else None
    model_folder = model.folder(project) if model else None
    selection = select_files(project, named, config.environment.max_project_size, model_folder)
    for key, source in sources.items():
        for path in (Path(source), *Path(source).parents):
            if reason := selection.excluded.get(path.as_posix()):
                hint = "move that code to an ordinary file of the project"
                raise SettingError(key, f"{source} cannot be shipped: {reason}", hint)
    return selection


def with_all_jobs_inferred(
    config: ScriptConfig, project: Path, files: Collection[str]
) -> ScriptConfig:
    """Set `script.all_jobs`, unless the user has, by whether the project reads its job name.

    Only a script that imports dlctl or reads TF_CONFIG can tell that it is a ps or evaluator task.
    """
    if "all_jobs" in config.script.model_fields_set:
        return config
    update = {"all_jobs": _any_source_matches(project, files, _READS_JOB_NAME)}
    return config.model_copy(update={"script": config.script.model_copy(update=update)})


def requirements_for(
    config: AnyConfig, variables: Mapping[str, str], project: Path, files: Collection[str]
) -> HostRequirements:
    """Return what each host needs for this run. `files` are the project files that are shipped."""
    environment = config.environment
    packages = RequirementsFile(environment, project)
    local = [name for name in files if is_within(name, packages.local)]
    requirements = HostRequirements(
        variables=variables,
        secret_names=environment.forward,
        lines=packages.lines,
        local_digest=FileManifest(project, local).digest if local else "",
        may_install=environment.install,
    )
    if isinstance(config, RunConfig):
        if config.pretrained:
            requirements = _with_hugging_face(requirements, config)
        modules = [*TRAINING_MODULES, *(FINE_TUNING_MODULES if config.pretrained else ())]
        variables = TRAINING_VARIABLES | dict(requirements.variables)
        return replace(requirements, variables=variables, warm_modules=modules)
    # A script that does not import dlctl needs only torch, in any version.
    libraries = LIBRARIES if _any_source_matches(project, files, _IMPORTS_DLCTL) else {"torch": ()}
    return replace(requirements, libraries=libraries, preload_modules=SCRIPT_MODULES)


def _with_hugging_face(requirements: HostRequirements, config: RunConfig) -> HostRequirements:
    """Add the packages of a pretrained run, and let hosts reach the Hub as this machine does."""
    if TOKEN_VARIABLE in config.environment.variables:
        raise SettingError(
            ("environment", "variables", TOKEN_VARIABLE),
            "is a secret, and would be stored in the run folder",
            f"export {TOKEN_VARIABLE} in your shell instead, and hosts get it from there",
        )
    hub = {name: os.environ[name] for name in (TOKEN_VARIABLE, "HF_ENDPOINT") if name in os.environ}
    return replace(
        requirements,
        lines=[*requirements.lines, *packages_for(config)],
        variables=hub | dict(requirements.variables),
        secret_names=[*requirements.secret_names, *hub.keys() & {TOKEN_VARIABLE}],
    )


def _any_source_matches(project: Path, files: Collection[str], pattern: re.Pattern[bytes]) -> bool:
    for name in files:
        with contextlib.suppress(OSError):
            if name.endswith(".py") and pattern.search((project / name).read_bytes()):
                return True
    return False
