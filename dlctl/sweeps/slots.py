"""Divides a cluster into slots, in each of which one variant runs at a time."""

from __future__ import annotations

import math
from collections import Counter
from itertools import zip_longest
from typing import TypedDict

from dlctl.errors import SpecError, combine_errors
from dlctl.launch.gpu_queue.pool import GpuPool
from dlctl.launch.gpu_queue.request import GpuRequest, on_gpus, with_workers
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.placement.roles import run_hosts, worker_jobs
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.units import pluralize


class Slot(TypedDict):
    """The cluster of one variant at a time, as JSON, and what it asks of the GPU queue."""

    cluster: str
    request: GpuRequest | None


def host_groups(
    config: AnyConfig, hosts_per_run: int | None, hosts: list[str]
) -> list[ClusterConfig]:
    """Return the clusters that can be used side by side. One with other jobs is not divided."""
    cluster = config.cluster
    if len(cluster.jobs) > 1:
        if hosts_per_run:
            problem = (
                f"--hosts-per-run cannot divide a cluster with the jobs {', '.join(cluster.jobs)}"
            )
            raise SpecError(problem, "leave it out, and each variant takes the whole cluster")
        return [cluster]
    counts, size = Counter(each.host for each in cluster.tasks().values()), hosts_per_run or 1
    groups = [hosts[start : start + size] for start in range(0, len(hosts) - size + 1, size)]
    return [
        with_workers(config, {host: counts[host] for host in group}).cluster for group in groups
    ]


def shape_of(config: AnyConfig, request: GpuRequest | None, hosts_per_run: int | None) -> object:
    """Return what decides a variant's workers, and so its result. The hosts' names do not."""
    cluster = config.cluster
    if request and request.gpus:
        return request.gpus
    if len(cluster.jobs) > 1 or cluster.slurm:
        return {job: len(tasks) for job, tasks in cluster.jobs.items()}
    counts = Counter(each.host for each in cluster.tasks(*worker_jobs(cluster)).values())
    return [hosts_per_run or 1, sorted(set(counts.values()))]


def find_slots(
    pool: GpuPool, request: GpuRequest | None, hosts_per_run: int | None
) -> tuple[list[Slot], list[ClusterConfig]]:
    """Return the slots, and the clusters on which a variant must fit."""
    config, wait = pool.config, request.wait_seconds if request else 0
    if request and (count := request.gpus):
        best, total = pool.largest(count), sum(map(len, pool.gpus.values()))
        slot = Slot(
            cluster=config.cluster.model_dump_json(exclude_unset=True),
            request=GpuRequest(count, wait or math.inf),
        )
        at_once = total // count if len(config.cluster.jobs) == 1 else 1
        return [slot] * at_once, [on_gpus(config, best).cluster]
    groups = host_groups(config, hosts_per_run, [h for h in run_hosts(config) if h in pool.gpus])
    if not groups:
        has = pluralize(len(run_hosts(config)), "host")
        too_many = SpecError(f"--hosts-per-run {hosts_per_run}: the cluster has {has}", "lower it")
        raise combine_errors(pool.errors or [too_many])
    slots_by_group: list[list[Slot]] = []
    for cluster in groups:
        placement = pool.place_if_idle(config.model_copy(update={"cluster": cluster}))
        has_gpus = placement.device_type == "cuda"
        slot = Slot(
            cluster=cluster.model_dump_json(exclude_unset=True),
            request=GpuRequest(None, wait or math.inf) if has_gpus else None,
        )
        slots_by_group.append([slot] * (_runs_at_once(pool, placement) if has_gpus else 1))
    # Each host gets one variant before any gets a second.
    return [slot for each in zip_longest(*slots_by_group) for slot in each if slot], groups


def _runs_at_once(pool: GpuPool, placement: Placement) -> int:
    """Return how many such runs the hosts' GPUs hold. Fixed ports allow only one."""
    if any(task.port for task in placement.tasks):
        return 1
    workers = Counter(placement.worker_hosts)
    return max(1, min(len(pool.gpus[host]) // count for host, count in workers.items()))
