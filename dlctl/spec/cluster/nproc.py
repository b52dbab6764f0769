"""This module adds tasks to a cluster for `--nproc-per-node`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from dlctl.errors import KeyPath, SettingError
from dlctl.spec.base import InvalidValue
from dlctl.spec.cluster.address import Address
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.limits import MAX_TASKS
from dlctl.spec.units import pluralize


def _processes(value: Any) -> int | str:
    text = str(value).strip().lower()
    if text in ("gpu", "cpu", "auto"):
        return text
    if not re.fullmatch("[1-9][0-9]{0,3}", text):
        hint = "write gpu, cpu, auto, or a number from 1"
        raise InvalidValue(f"{value} is not a count of processes", hint)
    return int(text)


Processes = int | Literal["gpu", "cpu", "auto"]
"""A number, or one for each GPU or core. `auto` counts a host's GPUs, or else its cores."""
ProcessCount = Annotated[Processes, PlainValidator(_processes, Processes)]


def with_processes(
    cluster: ClusterConfig, counts: Mapping[str, int], key: KeyPath
) -> ClusterConfig:
    """Return the cluster with `counts[host]` training tasks on each host, ranked host by host.

    Errors name the setting `key`.
    """
    jobs = cluster.training_jobs()
    listed = Counter(address.host for address in cluster.tasks(*jobs).values())
    if sum(counts.values()) > MAX_TASKS:
        raise SettingError(key, f"a job may have {MAX_TASKS:,} tasks at most")
    job = "worker" if jobs[-1] == "chief" else jobs[-1]
    by_host: dict[str, list[str]] = {host: [] for host in listed}
    users = {address.host: address.user for address in cluster.tasks().values()}
    for text in cluster.jobs.get(job, {}).values():
        by_host[Address.parse(text).host].append(text)
    for host, count in listed.items():
        if count > counts[host]:
            problem = f"gives {host} {pluralize(counts[host], 'task')}, and the cluster {count}"
            raise SettingError(key, problem, "leave it out, or name each host once")
        by_host[host] += [str(Address(host, user=users[host]))] * (counts[host] - count)
    workers = dict(enumerate(text for each in by_host.values() for text in each))
    return cluster.model_copy(update={"jobs": cluster.jobs | ({job: workers} if workers else {})})
