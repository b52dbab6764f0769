"""This module has the settings of a run that starts the user's script, as torchrun does."""

from __future__ import annotations

import os
from typing import Annotated

from pydantic import AfterValidator, model_validator

from dlctl.spec.base import InvalidValue, Settings
from dlctl.spec.cluster.nproc import ProcessCount
from dlctl.spec.run.common import LaunchConfig
from dlctl.spec.run.config import RunConfig


def _in_the_project(path: str) -> str:
    name = os.path.normpath(path)
    if "\0" in name or os.path.isabs(name) or name.split("/")[0] in (".", ".."):
        hint = "name a file or folder below the current folder, which is where the script runs"
        raise InvalidValue(f"{path} is not inside the project", hint)
    return name


def _module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InvalidValue(f"{name} is not a module's name", "write it like package.train")
    return name


ProjectPath = Annotated[str, AfterValidator(_in_the_project)]


class ScriptSettings(Settings):
    """This is the `script` section: the script or module, its arguments and its outputs."""

    path: ProjectPath | None = None
    module: Annotated[str, AfterValidator(_module)] | None = None
    program: str | None = None
    """A program on the hosts' PATH, for `--no-python`."""
    no_python: bool = False
    """If true, `path` is started by itself, and not by Python."""
    watch: bool = True
    """If false, nothing is loaded into the script's process."""
    args: list[str] = []
    nproc_per_node: ProcessCount | None = None
    outputs: list[ProjectPath] = []
    all_jobs: bool = False
    """If true, jobs other than the workers are started too, for a script that reads TF_CONFIG."""

    @model_validator(mode="after")
    def _one_program(self) -> ScriptSettings:
        if [self.path, self.module, self.program].count(None) != 2:
            raise InvalidValue("needs a path or a module, and not both")
        if self.module and self.no_python:
            raise InvalidValue("a module needs Python", "drop -m or --no-python")
        return self

    @property
    def title(self) -> str:
        return self.path or self.module or self.program or ""

    @property
    def is_program(self) -> bool:
        return self.no_python or self.program is not None

    @property
    def command(self) -> list[str]:
        """Return the arguments that follow `python` or, for a program, the whole command."""
        if self.is_program:
            return [self.program or f"./{self.path}", *self.args]
        if self.module:
            return ["-m", self.module, *self.args]
        return [f"./{self.path}" if self.title.startswith("-") else self.title, *self.args]


class ScriptConfig(LaunchConfig):
    """This holds all the settings of a run that starts a script."""

    script: ScriptSettings

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> ScriptConfig:
        if self.recovery.hang_timeout != "auto" and not self.script.watch:
            hint = "leave script.watch on, or give init_process_group a timeout"
            problem = "has no effect, as the script's steps cannot be seen"
            raise InvalidValue(problem, hint, at=["recovery", "hang_timeout"])
        return self


AnyConfig = RunConfig | ScriptConfig
"""These are the settings of either kind of run."""
