"""The values of `--gpus` and `--wait`, and the cluster that a run gets once GPUs are chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

from dlctl.errors import SpecError
from dlctl.spec.base import InvalidValue
from dlctl.spec.cluster.address import Address
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.roles import nproc_per_node, worker_jobs
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.units import parse_duration

Config = TypeVar("Config", bound=AnyConfig)


class GpuRequest(NamedTuple):
    """How many GPUs to take from any hosts, or None for those of the spec, and how long to wait."""

    gpus: int | None
    wait_seconds: float

    @classmethod
    def parse(cls, gpus: int | None, wait: float | str | None) -> GpuRequest | None:
        """Return None if neither flag is given."""
        if gpus is not None and (type(gpus) is not int or gpus < 1):
            raise SpecError(f"--gpus {gpus}: not a number of GPUs", "give 1 or more")
        if wait is None:
            return None if gpus is None else cls(gpus, 0)
        if wait == math.inf or str(wait).strip().lower() == "forever":
            return cls(gpus, math.inf)
        try:
            return cls(gpus, parse_duration(wait))
        except InvalidValue as problem:
            hint = "write it like 30s, 10m, 2h or forever"
            raise SpecError(f"--wait {wait}: {problem.text}", hint) from None

    def check(self, config: AnyConfig) -> None:
        """Refuse settings that contradict `--gpus`."""
        if self.gpus and nproc_per_node(config):
            problem = "--gpus and --nproc-per-node both give the number of workers"
            raise SpecError(problem, "keep one of them; --gpus starts a worker on each GPU")
        if self.gpus and isinstance(config, RunConfig) and config.training.device == "cpu":
            raise SpecError("--gpus is given, but training.device is cpu", "leave one of them out")


def with_workers(config: Config, counts: Mapping[str, int]) -> Config:
    """Return the settings with this many workers on each host. Other jobs stay as they are."""
    cluster, jobs = config.cluster, worker_jobs(config.cluster)
    users = {address.host: address.user for address in cluster.tasks().values()}
    texts = [str(Address(host, user=users[host])) for host, n in counts.items() for _ in range(n)]
    others = {job: tasks for job, tasks in cluster.jobs.items() if job not in jobs}
    cluster = cluster.model_copy(update={"jobs": {"worker": dict(enumerate(texts)), **others}})
    used = {address.host for address in cluster.tasks().values()}
    hosts = {host: settings for host, settings in cluster.hosts.items() if host in used}
    update = {"cluster": cluster.model_copy(update={"hosts": hosts})}
    return cast(Config, config.model_copy(update=update))


def on_gpus(config: Config, gpus: Mapping[str, Sequence[str]]) -> Config:
    """Return the settings with one worker for each of these GPUs, and no others."""
    config = with_workers(config, {host: len(devices) for host, devices in gpus.items()})
    cluster, hosts = config.cluster, dict(config.cluster.hosts)
    for host, settings in cluster.host_settings().items():
        if host in gpus and settings.devices:  # tasks would take the first that are listed
            own = hosts.get(host) or HostSettings()
            hosts[host] = own.model_copy(update={"devices": list(gpus[host])})
    update = {"cluster": cluster.model_copy(update={"hosts": hosts})}
    return cast(Config, config.model_copy(update=update))


def choose_gpus(
    free: Mapping[str, Sequence[str]], count: int, *, evenly: bool = False
) -> dict[str, list[str]] | None:
    """Return `count` of the free GPUs, on as few hosts as possible, or None if there are too few.

    The last host is the smallest that will do, which leaves whole hosts for larger runs. With
    `evenly`, all chosen hosts get the same number.
    """
    left, counts = sorted(free, key=lambda host: -len(free[host])), {}
    if evenly:
        shares = (share for share in range(count, 0, -1) if count % share == 0)
        for share in shares:
            able = sorted((h for h in free if len(free[h]) >= share), key=lambda h: len(free[h]))
            if len(able) * share >= count:
                counts = dict.fromkeys(able[: count // share], share)
                break
    while not evenly and left and (missing := count - sum(counts.values())):
        enough = (host for host in left if len(free[host]) >= missing)
        left.remove(host := min(enough, key=lambda host: len(free[host]), default=left[0]))
        counts[host] = min(len(free[host]), missing)
    if sum(counts.values()) < count:
        return None
    return {host: list(free[host][: counts[host]]) for host in free if counts.get(host)}
