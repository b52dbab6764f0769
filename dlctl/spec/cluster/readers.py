"""This module reads a cluster in any supported format, and detects the format by content."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dlctl.errors import SpecError, did_you_mean
from dlctl.spec.cluster.hostfile import is_hostfile, parse_hostfile
from dlctl.spec.parse.document import Document, parse_document, read_text
from dlctl.spec.parse.markdown import fence_error

_NATIVE_KEYS = {"jobs", "defaults", "hosts"}
_TEXT_PROTO = re.compile(
    r"(?m)^[^#\n\"']*\b(?:(?:job|cluster|tasks)\s*[{<]|tasks\s*:\s*[{<]\s*(?:key|value)\s*:)"
)
_USED_KEYS = ("cluster", "job", "task", "job_name", "task_index", "port")
_IGNORED_KEYS = (
    *("protocol", "default_session_config", "cluster_device_filters", "replica"),
    *("environment", "rpc_layer", "job_config", "session_master"),
)


def read_cluster(path: Path) -> Document:
    """Read a file, and convert it to dlctl's cluster format. A run file is returned unchanged."""
    text, name = read_text(path), str(path)
    if _TEXT_PROTO.search(text) or path.suffix.lower() in (".pbtxt", ".textproto", ".txtpb"):
        from dlctl.spec.cluster.text_proto import parse_text_proto  # protobuf is slow to import

        _refuse_fence(text, name)
        return from_tensorflow(parse_text_proto(text, name), name, text)
    if is_hostfile(text) and path.suffix.lower() not in (".json", ".toml"):
        _refuse_fence(text, name)
        return Document(name, parse_hostfile(text, name), text, is_converted=True)
    return to_native_format(parse_document(text, path))


def _refuse_fence(text: str, name: str) -> None:
    if error := fence_error(text, name):
        raise error


def to_native_format(document: Document) -> Document:
    """Convert a TensorFlow cluster, or a bare mapping of jobs, to dlctl's cluster format."""
    data = document.data
    if not isinstance(data, dict) or "model" in data or _NATIVE_KEYS & data.keys():
        return document
    if "slurm" in data and not (data["slurm"] and _is_tasks(data["slurm"])):  # it may name a job
        return document
    if isinstance(data.get("cluster"), dict) or _is_job_list(data.get("job")):
        return from_tensorflow(data, document.name, document.text)
    if data and all(map(_is_tasks, data.values())):
        document.data, document.is_converted = {"jobs": data}, True
    return document


def from_tensorflow(data: dict[str, Any], name: str, text: str) -> Document:
    """Convert a TF_CONFIG, or a ClusterDef or ServerDef in protobuf's JSON form."""
    data = {_known_key(key, name): value for key, value in data.items()}
    cluster = data.get("cluster", {"job": data.get("job", [])})
    if not isinstance(cluster, dict):
        raise SpecError(f"{name}: cluster is not a mapping of jobs", "like {worker: [gpu1, gpu2]}")
    if _NATIVE_KEYS & cluster.keys():
        hint = "put its jobs at the top of the file, or give a run file a model"
        raise SpecError(f"{name}: a cluster spec has no `cluster` heading", hint)
    is_definition = cluster.get("job") == [] or _is_job_list(cluster.get("job"))
    jobs = _jobs_of(cluster["job"], name) if is_definition else dict(cluster)
    task = data["task"] if isinstance(data.get("task"), dict) else {}
    server_task = {"job_name": task.get("type", data.get("job_name"))}
    server_task["task_index"] = task.get(
        "index", data.get("task_index", 0 if data.get("job_name") else None)
    )
    if "master" in jobs and "chief" not in jobs:  # TensorFlow's older name for chief
        jobs = {"chief" if job == "master" else job: tasks for job, tasks in jobs.items()}
        server_task["job_name"] = (
            "chief" if server_task["job_name"] == "master" else server_task["job_name"]
        )
    if data.get("port") and is_definition:
        _apply_port(jobs, server_task, data["port"])
    unused = [key for key in _IGNORED_KEYS if data.get(key) not in (None, "tcp")]
    return Document(
        name,
        {"jobs": jobs},
        text,
        is_converted=True,
        warnings=[f"{name}: no effect here: {', '.join(unused)}"] if unused else [],
        server_task={key: value for key, value in server_task.items() if value is not None},
    )


def _known_key(given: object, name: str) -> str:
    key = re.sub("(?<=.)([A-Z])", r"_\1", str(given)[:100]).lower()
    if key not in (*_USED_KEYS, *_IGNORED_KEYS):
        hint = did_you_mean(key, [*_USED_KEYS, *_IGNORED_KEYS]) or "remove it"
        raise SpecError(f"{name}: {key} is no part of a TF_CONFIG or a ServerDef", hint)
    return key


def _is_job_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(job, dict) for job in value)


def _is_tasks(value: Any) -> bool:
    if isinstance(value, dict):
        return all(re.fullmatch(r"-?[0-9]+", str(key)) for key in value)
    return isinstance(value, list | str)


def _jobs_of(definitions: list[dict[str, Any]], name: str) -> dict[str, Any]:
    jobs: dict[str, Any] = {}
    for definition in definitions:
        job, tasks = str(definition.get("name", "")), definition.get("tasks", {})
        for key in definition.keys() - {"name", "tasks"}:
            raise SpecError(f"{name}: {key} is no part of a job", "a job has a name and tasks")
        if job in jobs:
            raise SpecError(f"{name}: job {job} is given twice", "keep one of them")
        jobs[job] = _numbered(tasks, job, name) if _is_job_list(tasks) else tasks
    return jobs


def _numbered(entries: list[dict[str, Any]], job: str, name: str) -> dict[str, Any]:
    """Turn protobuf map entries into a dict. Protobuf printers omit a key that is 0."""
    tasks: dict[str, Any] = {}
    for entry in entries:
        if (key := str(entry.get("key", 0))) in tasks:
            raise SpecError(f"{name}: {job}:{key} is given twice", "keep one of them")
        tasks[key] = entry.get("value", "")
    return tasks


def _apply_port(jobs: dict[str, Any], server_task: dict[str, Any], port: object) -> None:
    """Write a ServerDef's `port` into its task's address, which that port overrides."""
    job = server_task["job_name"] or (next(iter(jobs)) if len(jobs) == 1 else None)
    tasks, index = jobs.get(str(job)), str(server_task["task_index"] or 0)
    if isinstance(tasks, dict) and isinstance(tasks.get(index), str):
        tasks[index] = f"{re.sub(r':[0-9]+$', '', tasks[index])}:{port}"
