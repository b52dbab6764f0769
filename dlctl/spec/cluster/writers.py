"""Writes a cluster in the forms that other tools read."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from dlctl.spec.cluster.address import Address, TaskName

if TYPE_CHECKING:
    from dlctl.spec.cluster.config import ClusterConfig


def as_tf_config(cluster: ClusterConfig, task: TaskName | None) -> str:
    jobs = {
        job: list(tasks.values()) if list(tasks) == list(range(len(tasks))) else tasks
        for job, tasks in _addresses(cluster).items()
    }
    own = {"task": {"type": task.job, "index": task.index}} if task else {}
    return json.dumps({"cluster": jobs, **own})


def as_definition(cluster: ClusterConfig, task: TaskName | None) -> dict[str, Any]:
    """A ClusterDef, or that task's ServerDef, in protobuf's JSON form."""
    jobs = [{"name": job, "tasks": tasks} for job, tasks in _addresses(cluster).items()]
    if task is None:
        return {"job": jobs}
    return {"cluster": {"job": jobs}, "jobName": task.job, "taskIndex": task.index}


def as_text_proto(cluster: ClusterConfig, task: TaskName | None) -> str:
    from dlctl.spec.cluster.text_proto import format_text_proto  # protobuf is slow to import

    definition = as_definition(cluster, task)
    for job in definition.get("cluster", definition)["job"]:
        job["tasks"] = [{"key": key, "value": value} for key, value in job["tasks"].items()]
    return format_text_proto(definition)


def _addresses(cluster: ClusterConfig) -> dict[str, dict[int, str]]:
    """Without the SSH user, which is no part of an address to them."""
    return {
        job: {n: str(dataclasses.replace(Address.parse(a), user=None)) for n, a in tasks.items()}
        for job, tasks in cluster.jobs.items()
    }
