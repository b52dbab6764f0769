"""This module writes a cluster in TensorFlow's formats."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Protocol

from dlctl.spec.cluster.address import Address, TaskName


class Cluster(Protocol):
    """This is the part of ClusterConfig that is written. ClusterConfig imports this module."""

    @property
    def jobs(self) -> dict[str, dict[int, str]]: ...


def as_tf_config(cluster: Cluster, task: TaskName | None) -> str:
    jobs = {
        job: list(tasks.values()) if list(tasks) == list(range(len(tasks))) else tasks
        for job, tasks in _addresses(cluster).items()
    }
    task_entry = {"task": {"type": task.job, "index": task.index}} if task else {}
    return json.dumps({"cluster": jobs, **task_entry})


def as_definition(cluster: Cluster, task: TaskName | None) -> dict[str, Any]:
    """Return a ClusterDef, or the ServerDef of `task`, in protobuf's JSON form."""
    jobs = [{"name": job, "tasks": tasks} for job, tasks in _addresses(cluster).items()]
    if task is None:
        return {"job": jobs}
    return {"cluster": {"job": jobs}, "jobName": task.job, "taskIndex": task.index}


def as_text_proto(cluster: Cluster, task: TaskName | None) -> str:
    from dlctl.spec.cluster.text_proto import format_text_proto  # protobuf is slow to import

    definition = as_definition(cluster, task)
    for job in definition.get("cluster", definition)["job"]:
        job["tasks"] = [{"key": key, "value": value} for key, value in job["tasks"].items()]
    return format_text_proto(definition)


def _addresses(cluster: Cluster) -> dict[str, dict[int, str]]:
    """Return the tasks' addresses without SSH users, which TensorFlow's formats do not allow."""
    return {
        job: {n: str(dataclasses.replace(Address.parse(a), user=None)) for n, a in tasks.items()}
        for job, tasks in cluster.jobs.items()
    }
