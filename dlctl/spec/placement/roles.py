"""This module decides which of a cluster's tasks a run starts, and in which roles."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from typing import Literal, TypeVar

from dlctl.errors import SettingError, did_you_mean
from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig, HostSettings
from dlctl.spec.cluster.nproc import Processes
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig, ScriptConfig
from dlctl.spec.run.strategy import StrategySettings
from dlctl.spec.units import pluralize

Role = Literal["worker", "ps", "evaluator"]
Key = TypeVar("Key")


def roles_of_jobs(config: AnyConfig) -> dict[str, Role]:
    cluster = config.cluster
    roles: dict[str, Role] = dict.fromkeys(worker_jobs(cluster), "worker")
    if isinstance(config, ScriptConfig):
        others = [job for job in cluster.jobs if job not in roles and config.script.all_jobs]
        return roles | {job: "ps" if job == "ps" else "evaluator" for job in others}
    if config.strategy.traits.uses_ps_tasks:
        check_parameter_server(
            cluster, config.strategy, lists_all_workers=not nproc_per_node(config)
        )
        roles["ps"] = "ps"
    if "evaluator" in cluster.jobs and config.data.eval:
        roles.setdefault("evaluator", "evaluator")
    return roles


def run_tasks(config: AnyConfig) -> dict[TaskName, Address]:
    """Return the tasks that a run starts, with the workers first and in rank order."""
    return config.cluster.tasks(*roles_of_jobs(config))


def run_hosts(config: AnyConfig) -> dict[str, HostSettings]:
    addresses = {address.host: address for address in run_tasks(config).values()}
    return {host: config.cluster.settings_for(address) for host, address in addresses.items()}


def worker_jobs(cluster: ClusterConfig) -> list[str]:
    if jobs := cluster.training_jobs():
        return jobs
    misspelt = [job for job in cluster.jobs if did_you_mean(job, ["worker"])]
    hint = f"rename {misspelt[0]} to worker" if misspelt else "name the job that trains worker"
    raise SettingError(("cluster", "jobs"), "there is no worker or chief job", hint)


def nproc_per_node(config: AnyConfig) -> Processes | None:
    """Return the value of --nproc-per-node."""
    return (config.script if isinstance(config, ScriptConfig) else config.training).nproc_per_node


def hosts_on_gpus(config: AnyConfig) -> list[str]:
    """Return the workers' hosts, except those where the user asked for CPUs."""
    if isinstance(config, RunConfig) and config.training.device == "cpu":
        return []
    cluster, settings = config.cluster, run_hosts(config)
    hosts = dict.fromkeys(each.host for each in cluster.tasks(*worker_jobs(cluster)).values())
    return [host for host in hosts if set(settings[host].devices or ()) != {"cpu"}]


def has_several_workers(config: RunConfig) -> bool:
    if nproc_per_node(config) not in (None, 1):
        return True
    return sum(len(config.cluster.jobs[job]) for job in config.cluster.training_jobs()) > 1


def check_parameter_server(
    cluster: ClusterConfig, strategy: StrategySettings, *, lists_all_workers: bool = True
) -> None:
    jobs = worker_jobs(cluster)
    if "ps" not in cluster.jobs or "ps" in jobs:
        raise SettingError(
            ("strategy", "kind"),
            f"{strategy.kind} needs a ps job beside the workers, and the cluster has none",
            "write the cluster like jobs: {worker: [gpu1, gpu2], ps: [cpu1]}",
        )
    workers = len(cluster.tasks(*jobs))
    if lists_all_workers and strategy.backup_workers >= workers:
        raise SettingError(
            ("strategy", "backup_workers"),
            f"{strategy.backup_workers} of {pluralize(workers, 'worker')} leaves none to wait for",
            f"use {workers - 1} at most, or add workers",
        )


def min_workers(config: AnyConfig) -> int:
    """Return the fewest workers with which the run keeps training."""
    key, fewest = ("recovery", "min_workers"), config.recovery.min_workers
    workers = len(config.cluster.tasks(*worker_jobs(config.cluster)))
    if fewest and fewest > workers:
        problem = f"{fewest} is more than the cluster's {pluralize(workers, 'worker')}"
        raise SettingError(key, problem, "lower it, or leave it out to need them all")
    is_fixed = isinstance(config, RunConfig) and config.data.repartition == "never"
    if fewest and fewest < workers and is_fixed:
        problem = "a lost worker's examples must be dealt anew, and data.repartition is never"
        raise SettingError(key, problem, "set data.repartition: on-resize")
    return fewest or workers


def assign_to_shards(sizes: Mapping[Key, int], shards: int) -> list[list[Key]]:
    """Assign tensors to ps tasks, largest first, each to the task with the fewest bytes so far."""
    keys: list[list[Key]] = [[] for _ in range(shards)]
    loads = [(0, shard) for shard in range(shards)]
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        load, shard = loads[0]
        keys[shard].append(key)
        heapq.heapreplace(loads, (load + sizes[key], shard))
    return keys


def unused_setting_warnings(config: AnyConfig) -> Iterator[str]:
    """Yield a warning for each job or setting that this run does not use."""
    roles = roles_of_jobs(config)
    weighted = any(settings.weight for settings in run_hosts(config).values())
    if isinstance(config, ScriptConfig):
        for job in (job for job in config.cluster.jobs if job not in roles):
            yield f"job {job} is not started: torchrun has workers alone (see script.all_jobs)"
        if weighted:
            yield "the hosts' weights have no effect on a script, which divides its own data"
        return
    for job in config.cluster.jobs:
        if job == "evaluator" and job not in roles:
            yield "job evaluator is not started: there is no data.eval to score"
        elif job not in roles:
            yield f"job {job} is not started: {config.strategy.kind} has no use for it"
    if weighted and config.data.partition != "weighted":
        yield "the hosts' weights have no effect without data.partition: weighted"
    elif not weighted and config.data.partition == "weighted":
        yield "data.partition is weighted, but no host has a weight, so all get the same share"
    if config.sharding.layers != "auto" and config.sharding.over == "none":
        yield "sharding.layers has no effect while sharding.over is none"
