"""This module builds a script run's settings from the script's name and the command line."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlctl.errors import SettingError, SpecError, did_you_mean
from dlctl.spec.load.overrides import Override
from dlctl.spec.load.spec_file import CliOverrides, PathLike, SpecFile, as_run_name, build_spec_file
from dlctl.spec.parse.document import Document
from dlctl.spec.run.script import ScriptConfig

ScriptFile = SpecFile[ScriptConfig]
_SET_BY_DLCTL = {"MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "TF_CONFIG"}


def script_flag_overrides(
    nproc_per_node: int | str | None,
    max_restarts: int | None,
    outputs: Sequence[PathLike],
    args: Sequence[object],
    keep_warm: float | str | None = None,
) -> list[Override]:
    """Turn the flags that stand for settings into overrides of a script's settings."""
    flags = [
        Override(("environment", "keep_warm"), keep_warm, "--keep-warm"),
        Override(("script", "nproc_per_node"), nproc_per_node, "--nproc-per-node"),
        Override(("recovery", "max_restarts"), max_restarts, "--max-restarts"),
        Override(("script", "outputs"), list(map(_relative, outputs)), "--outputs"),
        Override(("script", "args"), list(map(str, args)), "what follows --"),
    ]
    return [flag for flag in flags if flag.value not in (None, [])]


def run_file_flag_overrides(flags: Sequence[Override]) -> list[Override]:
    """Point those overrides at a run file's settings, and refuse flags that need a script."""
    remedies = {
        "outputs": "a hook writes into context.output_dir",
        "args": "change its settings with --set",
    }
    for flag in (flag for flag in flags if flag.key[1] in remedies):
        raise SpecError(f"{flag.flag} is for a script, not a run file", remedies[flag.key[1]])
    return [
        replace(flag, key=("training", *flag.key[1:])) if flag.key[0] == "script" else flag
        for flag in flags
    ]


def is_script(name: PathLike, is_module: bool, no_python: bool = False) -> bool:
    """Return whether the command line names a script, and not a run file."""
    return is_module or no_python or os.fspath(name).endswith(".py")


def load_script(name: str, is_module: bool, no_python: bool = False, **changes: Any) -> ScriptFile:
    """Build the settings for a script, module or program. The current folder is its project."""
    script: dict[str, object] = {"no_python": True} if no_python else {}
    is_in_project = Path(name).is_file() and Path(name).resolve().is_relative_to(Path.cwd())
    if is_module:
        script["module"] = name
    elif no_python and not is_in_project and (os.path.isabs(name) or "/" not in name):
        script["program"] = name
    else:
        _check_path(name)
        script["path"] = _relative(name)
    data = {
        "name": as_run_name(name if is_module else Path(name).stem),
        "script": script,
        "recovery": {"max_restarts": 0},  # as in torchrun, since a script may be unable to resume
    }
    document = Document("the command line", data)
    return build_spec_file(
        ScriptConfig, document, Path(), Path.cwd(), CliOverrides(**changes), check_script
    )


def check_script(config: ScriptConfig, project: Path) -> Iterator[SettingError]:
    for name in _SET_BY_DLCTL & {*config.environment.variables, *config.environment.forward}:
        problem = f"{name} would have no effect, as each start sets it"
        yield SettingError(("environment",), problem, "leave it out")
    if config.environment.keep_warm:
        problem = "is for run files, as a script must import torch itself, after its own set-up"
        yield SettingError(("environment", "keep_warm"), problem, "leave it out")
    if config.script.path and not (project / config.script.path).is_file():
        yield SettingError(("script", "path"), f"{project} has no {config.script.path}")


def _check_path(name: str) -> None:
    path = Path(name)
    if not path.is_file():
        hint = did_you_mean(name, map(str, path.parent.glob("*.py"))) or "check the path"
        raise SpecError(f"{name} does not exist", hint)
    if not path.resolve().is_relative_to(Path.cwd()):
        problem = f"{name} is not below the current folder, which is what hosts get"
        raise SpecError(problem, "run dlctl from the project's own folder")


def _relative(path: PathLike) -> str:
    """Make an absolute path inside the current folder relative. Leave any other path unchanged."""
    resolved = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    is_inside = os.path.isabs(path) and resolved.is_relative_to(Path.cwd())
    return os.path.relpath(resolved) if is_inside else os.fspath(path)
