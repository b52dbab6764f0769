"""This module defines the cluster spec: its jobs, their tasks, and the hosts they run on."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from dlctl.errors import SpecError, did_you_mean
from dlctl.spec.base import Count, Index, InvalidValue, Positive, Settings, Variables, one_of
from dlctl.spec.cluster.address import JOB_NAME, LOCALHOST, USER_NAME, Address, TaskName
from dlctl.spec.cluster.host_ranges import expand_range
from dlctl.spec.cluster.readers import from_tensorflow, read_cluster
from dlctl.spec.cluster.slurm import SlurmSettings, jobs_for_any_nodes
from dlctl.spec.cluster.writers import as_definition, as_text_proto, as_tf_config
from dlctl.spec.limits import MAX_CHARACTERS, MAX_JOBS, MAX_NAME_LENGTH, MAX_TASKS
from dlctl.spec.parse.document import Document, parse_document
from dlctl.spec.parse.validation import validate
from dlctl.spec.units import Size

_SINGLE_TASK_JOBS = ("chief", "evaluator")


def _device(value: Any) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"cpu|cuda:[0-9]+", text):
        raise InvalidValue(f"{value} is not a device", "write it like cuda:0 or cpu")
    return text


def _distinct_gpus(devices: list[str]) -> list[str]:
    first: dict[str, int] = {}
    for position, device in enumerate(devices):
        if device != "cpu" and first.setdefault(device, position) != position:
            raise InvalidValue(f"{device} is listed twice", "a GPU serves one task", at=[position])
    return devices


def _user(name: str) -> str:
    if not USER_NAME.fullmatch(name):
        raise InvalidValue(f"{name!r} is not a user name")
    return name


def _host_only(text: str) -> str:
    address = Address.parse(text)
    if address.port or address.user:
        raise InvalidValue(
            f"{text} is more than a host", f"write {address.host}; ports go under jobs"
        )
    return address.host


Devices = Annotated[list[Annotated[str, BeforeValidator(_device)]], AfterValidator(_distinct_gpus)]


class HostSettings(Settings):
    """These settings say how to reach and use one host. ~/.ssh/config fills in the rest."""

    user: Annotated[str, AfterValidator(_user)] | None = None
    ssh_port: Annotated[Count, Field(le=65535)] | None = None
    identity_file: str | None = None
    transport: Annotated[Literal["paramiko", "openssh"], one_of("paramiko", "openssh")] = "paramiko"
    python: str | None = None
    address: Annotated[str, AfterValidator(_host_only)] | None = None
    devices: Devices | None = None
    memory: Size | None = None
    device_memory: Size | None = None
    weight: Positive | None = None
    variables: Variables = {}


class ClusterConfig(Settings):
    """A cluster spec maps each job's name to its numbered tasks, and each task to an address."""

    jobs: dict[str, dict[int, str]] = Field(examples=["{worker: [gpu1, gpu2]}"])
    defaults: HostSettings = Field(default_factory=HostSettings)
    hosts: dict[Annotated[str, AfterValidator(_host_only)], HostSettings] = {}
    slurm: SlurmSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_slurms_nodes(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "slurm" not in data or "jobs" in data:
            return data
        nodes = 1
        with contextlib.suppress(ValidationError):  # the field's own validation reports it
            nodes = SlurmSettings.model_validate(data["slurm"]).nodes
        return {**data, "slurm": data["slurm"] or {}, "jobs": jobs_for_any_nodes(nodes)}

    @field_validator("hosts", mode="before")
    @classmethod
    def _expand_ranges(cls, hosts: Any) -> Any:
        """Give each host of a range its settings. Later entries add to earlier ones."""
        if not isinstance(hosts, dict):
            return hosts
        expanded: dict[Any, Any] = {}
        for key, settings in hosts.items():
            try:
                names = expand_range(key) if isinstance(key, str) else [key]
            except InvalidValue as problem:
                raise InvalidValue(problem.text, *problem.hints, at=[key]) from None
            for name in names:
                earlier = expanded.get(name)
                can_merge = isinstance(earlier, dict) and isinstance(settings, dict)
                expanded[name] = earlier | settings if can_merge else settings
            if len(expanded) > MAX_TASKS:
                raise InvalidValue(f"more than {MAX_TASKS:,} hosts are named", "check the ranges")
        return expanded

    @property
    def takes_any_nodes(self) -> bool:
        """Whether the spec leaves the choice of hosts to Slurm."""
        return self.slurm is not None and self.jobs == jobs_for_any_nodes(self.slurm.nodes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ClusterConfig:
        return cls.from_document(read_cluster(Path(path)), Path(path).parent)

    @classmethod
    def from_document(cls, document: Document, folder: Path) -> ClusterConfig:
        """Validate a parsed spec. Relative `identity_file` paths are resolved against `folder`."""
        if isinstance(document.data, dict) and "model" in document.data:
            raise SpecError(
                f"{document.name} is a run file, not a cluster spec", "name its cluster's file"
            )
        cluster = validate(cls, document)

        def with_absolute_key(settings: HostSettings) -> HostSettings:
            key = settings.identity_file
            if key is None or key.startswith("~"):
                return settings
            return settings.model_copy(update={"identity_file": os.path.abspath(folder / key)})

        hosts = {name: with_absolute_key(settings) for name, settings in cluster.hosts.items()}
        return cluster.model_copy(
            update={"defaults": with_absolute_key(cluster.defaults), "hosts": hosts}
        )

    @field_validator(
        "jobs", mode="before", json_schema_input_type=dict[str, list[str] | dict[str, str] | str]
    )
    @classmethod
    def _number_tasks(cls, jobs: Any) -> dict[str, dict[int, str]]:
        if not isinstance(jobs, dict) or not jobs:
            raise InvalidValue(
                "expected jobs with their hosts", "like jobs: {worker: [gpu1, gpu2]}"
            )
        if len(jobs) > MAX_JOBS:
            raise InvalidValue(
                f"a cluster may have {MAX_JOBS:,} jobs at most", "list hosts under a job"
            )
        owners: dict[tuple[str, int], TaskName] = {}
        numbered: dict[str, dict[int, str]] = {}
        total = 0
        for job, entries in jobs.items():
            _check_job_name(job)
            tasks = numbered[job] = {}
            for place, numbers, address in _tasks_of(job, entries):
                if (total := total + len(numbers)) > MAX_TASKS:
                    problem = f"a cluster may have {MAX_TASKS:,} tasks at most"
                    raise InvalidValue(problem, "check the counts after *", at=[job, place])
                text = str(address)
                for index in numbers:
                    if index in tasks:
                        problem = f"{job}:{index} is given twice"
                        raise InvalidValue(problem, "keep one of them", at=[job, place])
                    if address.port:
                        name = TaskName(job, index)
                        owner = owners.setdefault((address.host.lower(), address.port), name)
                        if owner is not name:
                            raise InvalidValue(
                                f"{owner} and {name} both have the address {address}",
                                "give each its own port, or leave the port out to get a free one",
                                at=[job, place],
                            )
                    tasks[index] = text
            if job in _SINGLE_TASK_JOBS and len(tasks) > 1:
                hint = "move the others to the worker job"
                raise InvalidValue(
                    f"a cluster has one {job} at most, not {len(tasks)}", hint, at=[job]
                )
        return {job: dict(sorted(tasks.items())) for job, tasks in numbered.items()}

    @model_validator(mode="after")
    def _hosts_are_consistent(self) -> ClusterConfig:
        users: dict[str, str | None] = {}
        written = (
            (job, text)
            for job, tasks in self.jobs.items()
            for text in dict.fromkeys(tasks.values())
        )
        for job, text in written:
            address = Address.parse(text)
            if users.setdefault(address.host, address.user) != address.user:
                raise InvalidValue(
                    f"{address.host} is given with different users",
                    f"name the user once, under hosts.{address.host}.user",
                    at=["jobs", job],
                )
        for host in self.hosts:
            if host not in users:
                is_quick = len(users) * len(host) ** 2 < 2_000_000  # difflib is slow
                hint = did_you_mean(host, users if is_quick else ())
                hint = hint or "add it to a job, or remove its settings"
                raise InvalidValue(f"no task runs on {host}", hint, at=["hosts", host])
        defaults = str(self.defaults.model_dump(exclude_defaults=True))
        if len(users) * len(defaults) > MAX_CHARACTERS:
            problem = f"{len(defaults):,} characters are too many to give to {len(users):,} hosts"
            raise InvalidValue(
                problem, "move long values into a file of the project", at=["defaults"]
            )
        return self

    def tasks(self, *jobs: str) -> dict[TaskName, Address]:
        """Return the tasks of these jobs, or of all, in rank order: chief, workers, other jobs."""
        for job in jobs:
            if job not in self.jobs:
                hint = did_you_mean(job, self.jobs) or f"its jobs are {', '.join(self.jobs)}"
                raise SpecError(f"the cluster has no job named {job}", hint)
        order = sorted(
            set(jobs or self.jobs), key=lambda job: (job != "chief", job != "worker", job)
        )
        return {
            TaskName(job, index): Address.parse(address)
            for job in order
            for index, address in self.jobs[job].items()
        }

    def training_jobs(self) -> list[str]:
        """Return the jobs whose tasks get ranks. A cluster's only job trains, whatever its name."""
        if len(self.jobs) == 1:
            return list(self.jobs)
        return [job for job in ("chief", "worker") if job in self.jobs]

    def settings_for(self, address: Address) -> HostSettings:
        """Return the host's settings, merged over the cluster's defaults."""
        if address.host not in self.hosts and address.host != LOCALHOST and not address.user:
            return self.defaults
        overrides = self.hosts.get(address.host) or HostSettings()
        given = overrides.model_dump(exclude_unset=True, exclude_none=True)
        if address.host == LOCALHOST:  # the defaults' SSH settings do not apply to localhost
            given = {"user": None, "ssh_port": None} | given
        given["variables"] = self.defaults.variables | overrides.variables
        if address.user:
            given["user"] = address.user
        return self.defaults.model_copy(update=given)

    def to_data(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, as a cluster spec writes them."""
        data = self.model_dump(exclude_defaults=True, exclude={"defaults"})
        if self.takes_any_nodes:
            del data["jobs"]
        defaults = self.defaults.model_dump(exclude_defaults=True)
        for host, overrides in self.hosts.items():
            # Even "paramiko" may override the cluster's defaults.
            if "transport" in overrides.model_fields_set:
                data["hosts"][host]["transport"] = overrides.transport
        return data | ({"defaults": defaults} if defaults else {})

    def host_settings(self) -> dict[str, HostSettings]:
        addresses = {address.host: address for address in self.tasks().values()}
        return {host: self.settings_for(address) for host, address in addresses.items()}

    def server_def(self, job_name: str | None = None, task_index: int | None = None) -> ServerDef:
        """Return one task's ServerDef. The job or task may be left out if there is only one."""
        given = {"job_name": job_name, "task_index": task_index}
        data = {"cluster": self} | {key: value for key, value in given.items() if value is not None}
        return validate(ServerDef, Document("server_def", data))


def _check_job_name(job: Any) -> None:
    name = str(job)
    if len(name) > MAX_NAME_LENGTH:
        problem = f"a job's name may have {MAX_NAME_LENGTH} characters, not {len(name):,}"
        raise InvalidValue(problem, "check for a missing quote or line break")
    if isinstance(job, bool | None):
        problem = f"YAML reads this job's name as {json.dumps(job)}, and not as text"
        raise InvalidValue(problem, "choose another name, like worker", at=[name])
    if name[:1].isdigit():
        problem = "a job's name must start with a letter, not a digit"
        numbers = f"task numbers go under a job, like worker: {{{name}: gpu1}}"
        raise InvalidValue(
            problem, f"call it job{name}", numbers if name.isdigit() else "", at=[name]
        )
    if not isinstance(job, str) or not JOB_NAME.fullmatch(job):
        hint = "start with a letter from a to z, and go on with letters, digits, _ and -"
        raise InvalidValue("not a job's name", hint, at=[name])


def _tasks_of(job: str, entries: Any) -> Iterator[tuple[str | int, range, Address]]:
    """Yield each entry's key or list index, the indexes of its tasks, and their address."""
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, list | tuple | dict) or not entries:
        raise InvalidValue("expected a list of hosts", f"like {job}: [gpu1, gpu2]", at=[job])
    next_index = 0
    for place, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
        try:
            first = _task_number(place) if isinstance(entries, dict) else next_index
            addresses, count = _repeated_addresses(entry)
        except InvalidValue as problem:
            raise InvalidValue(problem.text, *problem.hints, at=[job, place]) from None
        for address in addresses:
            yield place, range(first, first + count), address
            first = next_index = first + count


def _task_number(key: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(key)):
        raise InvalidValue(
            f"{key} is not a task number", "number tasks from 0, or give a list of hosts"
        )
    return int(key)


def _repeated_addresses(entry: Any) -> tuple[list[Address], int]:
    if not isinstance(entry, str):
        raise InvalidValue(f"{entry} is not an address", "write it like gpu1:2222, with no space")
    text, star, count = entry.partition("*")
    if star and not re.fullmatch(r"[1-9][0-9]{0,8}", count.strip()):
        raise InvalidValue(f"{entry} has no count of tasks after *", f"write it like {text}*8")
    return list(map(Address.parse, expand_range(text))), int(count) if star else 1


class ServerDef(Settings):
    """A ServerDef names one task of a cluster. `dlctl.Server` is built from it."""

    cluster: ClusterConfig
    job_name: str
    task_index: Index
    protocol: Annotated[Literal["tcp"], one_of("tcp")] = "tcp"
    port: Annotated[Index, Field(le=65535)] | None = None
    """This overrides the port in the task's address. 0 asks for a free port."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ServerDef:
        """Read a ServerDef in text protobuf or JSON, or a TF_CONFIG file."""
        return cls._from_cluster(read_cluster(Path(path)), Path(path).parent)

    @classmethod
    def from_tf_config(cls, text: str) -> ServerDef:
        if text.lstrip().startswith("{"):
            config = parse_document(text, Path("TF_CONFIG"), ".json").data
            if isinstance(config.get("cluster"), dict):
                return cls._from_cluster(from_tensorflow(config, "TF_CONFIG", ""), Path())
        raise SpecError(
            "TF_CONFIG is not a JSON object with a cluster",
            'like {"cluster": {"worker": ["gpu1:2222"]}, "task": {"type": "worker", "index": 0}}',
        )

    @classmethod
    def _from_cluster(cls, document: Document, folder: Path) -> ServerDef:
        data = {"cluster": ClusterConfig.from_document(document, folder), **document.server_task}
        return validate(cls, Document(document.name, data))

    def to_tf_config(self) -> str:
        return as_tf_config(self._cluster_with_port(), self.task)

    def to_pbtxt(self) -> str:
        return as_text_proto(self._cluster_with_port(), self.task)

    def to_json(self) -> dict[str, Any]:
        return as_definition(self._cluster_with_port(), self.task)

    def _cluster_with_port(self) -> ClusterConfig:
        address = dataclasses.replace(self.address, port=self.port or self.address.port)
        tasks = self.cluster.jobs[self.job_name] | {self.task_index: str(address)}
        return self.cluster.model_copy(update={"jobs": self.cluster.jobs | {self.job_name: tasks}})

    @model_validator(mode="before")
    @classmethod
    def _default_job_and_task(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "cluster" not in data:
            return data
        data = {**data, "cluster": ClusterConfig.model_validate(data["cluster"])}
        jobs = data["cluster"].jobs
        if len(jobs) == 1:
            data.setdefault("job_name", next(iter(jobs)))
        if len(tasks := jobs.get(str(data.get("job_name")), {})) == 1:
            data.setdefault("task_index", next(iter(tasks)))
        return data

    @model_validator(mode="after")
    def _task_exists(self) -> ServerDef:
        jobs = self.cluster.jobs
        if self.job_name not in jobs:
            hint = did_you_mean(self.job_name, jobs) or f"its jobs are {', '.join(jobs)}"
            raise InvalidValue(f"the cluster has no job named {self.job_name}", hint)
        if self.task_index not in jobs[self.job_name]:
            numbers = ", ".join(map(str, list(jobs[self.job_name])[:20]))
            raise InvalidValue(
                f"the cluster has no {self.task}", f"{self.job_name} has tasks {numbers}"
            )
        return self

    @property
    def task(self) -> TaskName:
        return TaskName(self.job_name, self.task_index)

    @property
    def address(self) -> Address:
        return Address.parse(self.cluster.jobs[self.job_name][self.task_index])
