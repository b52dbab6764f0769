"""This module expands `--nproc-per-node` into tasks, once the hosts' GPUs are known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar, cast

from dlctl.errors import HostError, combine_errors
from dlctl.spec.cluster.nproc import with_processes
from dlctl.spec.placement.resources import Resources, gpus_for
from dlctl.spec.placement.roles import hosts_on_gpus, nproc_per_node, run_hosts, worker_jobs
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig

Config = TypeVar("Config", bound=AnyConfig)


def expand_tasks(config: Config, probed: Mapping[str, Resources]) -> Config:
    """Return the settings with every task listed in the cluster.

    A host whose GPUs or cores are unknown keeps the tasks that the cluster gives it.
    """
    if not (wanted := nproc_per_node(config)):
        return config
    cluster = config.cluster
    listed = Counter(each.host for each in cluster.tasks(*worker_jobs(cluster)).values())
    counts: Mapping[str, int | None]
    if isinstance(wanted, int):
        counts = dict.fromkeys(listed, wanted)
    elif wanted == "gpu":
        counts = _gpu_counts(config, probed, listed)
    else:
        settings, on_gpus = run_hosts(config), hosts_on_gpus(config) if wanted == "auto" else []
        gpus = {host: len(gpus_for(settings[host], probed[host])) for host in on_gpus}
        counts = {host: gpus.get(host) or probed[host].cores for host in listed}
    known = {host: counts[host] or count for host, count in listed.items()}
    if not isinstance(config, RunConfig):
        cluster = with_processes(cluster, known, ("script", "nproc_per_node"))
        return cast(Config, config.model_copy(update={"cluster": cluster}))
    training = {
        "nproc_per_node": None if all(counts.values()) else wanted,
        "device": "cuda" if wanted == "gpu" else config.training.device,
    }
    changes = {
        "cluster": with_processes(cluster, known, ("training", "nproc_per_node")),
        "training": config.training.model_copy(update=training),
    }
    return cast(Config, config.model_copy(update=changes))


def _gpu_counts(
    config: AnyConfig, probed: Mapping[str, Resources], hosts: Mapping[str, int]
) -> dict[str, int | None]:
    settings, errors = run_hosts(config), []
    counts = {host: len(gpus_for(settings[host], probed[host])) or None for host in hosts}
    for host in hosts:
        if not counts[host] and (probed[host].gpus is not None or settings[host].devices):
            problem, *hints = probed[host].gpu_error or [
                "",
                "check nvidia-smi there, CUDA_VISIBLE_DEVICES and its devices setting",
            ]
            cause = f": {problem}" if problem else ""
            message = f"{host} has no usable GPU, and --nproc-per-node is gpu{cause}"
            errors.append(HostError(message, *hints, "or give a number", host=host))
    if errors:
        raise combine_errors(errors)
    return counts
