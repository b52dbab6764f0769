"""The settings of a run that starts the user's own script on each task, as torchrun does."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator, model_validator

from dlctl.errors import SettingError
from dlctl.spec.address import Address
from dlctl.spec.base import Problem, Settings
from dlctl.spec.cluster import MAX_TASKS, ClusterConfig
from dlctl.spec.launch import LaunchConfig
from dlctl.spec.units import counted


def _processes(value: Any) -> int | str:
    text = str(value).strip().lower()
    if text == "gpu":
        return text
    if not re.fullmatch("[1-9][0-9]{0,3}", text):
        raise Problem(f"{value} is not a count of processes", "write gpu, or a number from 1")
    return int(text)


def _in_the_project(path: str) -> str:
    name = os.path.normpath(path)
    if "\0" in name or os.path.isabs(name) or name.split("/")[0] in (".", ".."):
        hint = "name a file or folder below the current folder, which is where the script runs"
        raise Problem(f"{path} is not inside the project", hint)
    return name


def _module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise Problem(f"{name} is not a module's name", "write it like package.train")
    return name


ProjectPath = Annotated[str, AfterValidator(_in_the_project)]


class ScriptSettings(Settings):
    path: ProjectPath | None = None
    module: Annotated[str, AfterValidator(_module)] | None = None
    args: list[str] = []
    nproc_per_node: Annotated[int | Literal["gpu"], PlainValidator(_processes)] | None = None
    outputs: list[ProjectPath] = []
    all_jobs: bool = False
    """Jobs beside the workers are started too, for a script that reads TF_CONFIG."""

    @model_validator(mode="after")
    def _one_program(self) -> ScriptSettings:
        if (self.path is None) == (self.module is None):
            raise Problem("needs a path or a module, and not both")
        return self

    @property
    def title(self) -> str:
        return self.path or self.module or ""

    @property
    def command(self) -> list[str]:
        """What follows `python`."""
        if self.module:
            return ["-m", self.module, *self.args]
        return [f"./{self.path}" if self.title.startswith("-") else self.title, *self.args]


class ScriptConfig(LaunchConfig):
    script: ScriptSettings

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> ScriptConfig:
        if self.recovery.hang_timeout != "auto":
            hint = "give init_process_group a timeout"
            problem = "has no effect, as a script's steps cannot be seen"
            raise Problem(problem, hint, at=["recovery", "hang_timeout"])
        return self


def with_processes(cluster: ClusterConfig, counts: Mapping[str, int]) -> ClusterConfig:
    """With so many training tasks on each host, and their ranks host by host."""
    jobs, key = cluster.training_jobs(), ("script", "nproc_per_node")
    listed = Counter(address.host for address in cluster.tasks(*jobs).values())
    if sum(counts.values()) > MAX_TASKS:
        raise SettingError(key, f"a job may have {MAX_TASKS:,} tasks at most")
    job = "worker" if jobs[-1] == "chief" else jobs[-1]
    own: dict[str, list[str]] = {host: [] for host in listed}
    users = {address.host: address.user for address in cluster.tasks().values()}
    for text in cluster.jobs.get(job, {}).values():
        own[Address.parse(text).host].append(text)
    for host, count in listed.items():
        if count > counts[host]:
            problem = f"gives {host} {counted(counts[host], 'task')}, and the cluster {count}"
            raise SettingError(key, problem, "leave it out, or name each host once")
        own[host] += [str(Address(host, user=users[host]))] * (counts[host] - count)
    workers = dict(enumerate(text for each in own.values() for text in each))
    return cluster.model_copy(update={"jobs": cluster.jobs | ({job: workers} if workers else {})})
