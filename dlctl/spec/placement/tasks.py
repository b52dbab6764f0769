"""This module gives each task of a run file its rank, device and thread count."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlctl.errors import DlctlError, HostError, SettingError, combine_errors
from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig, HostSettings
from dlctl.spec.placement.gpu_warnings import gpu_warnings
from dlctl.spec.placement.resources import CPU_HINT, TRAIN_ON_CPU_HINT
from dlctl.spec.placement.resources import Resources as Resources
from dlctl.spec.placement.roles import (
    Role,
    roles_of_jobs,
    run_hosts,
    run_tasks,
    unused_setting_warnings,
)
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import pluralize


@dataclass(frozen=True)
class PlacedTask:
    """This is one task with its host, role, rank and device."""

    name: TaskName
    host: str
    port: int | None
    role: Role
    rank: int | None
    """This is the rank among the workers, and None for other roles."""
    local_rank: int
    device: str
    device_bytes: int | None
    """This is the memory budget on the task's GPU. It is None on a CPU, or if unknown."""
    threads: int | None
    visible_gpus: tuple[str, ...] = ()
    """These are the GPUs in the task's CUDA_VISIBLE_DEVICES order, if that is not the host's."""

    @property
    def local_device(self) -> str:
        """Return the device's name inside the task, after CUDA_VISIBLE_DEVICES is applied."""
        if self.device in self.visible_gpus:
            return f"cuda:{self.visible_gpus.index(self.device)}"
        return self.device


@dataclass(frozen=True)
class Placement:
    """A placement is all the tasks of a run, with their hosts' resources."""

    tasks: list[PlacedTask]
    hosts: dict[str, Resources]
    warnings: list[str] = field(default_factory=list)

    @property
    def workers(self) -> list[PlacedTask]:
        return [task for task in self.tasks if task.role == "worker"]

    @property
    def worker_hosts(self) -> list[str]:
        """This is the host of each worker, in rank order."""
        return [task.host for task in self.workers]

    def by_host(self) -> dict[str, list[PlacedTask]]:
        """Group the tasks by host. Hosts are ordered by their lowest rank."""
        groups: dict[str, list[PlacedTask]] = {}
        for task in self.tasks:
            groups.setdefault(task.host, []).append(task)
        return groups

    def gpus_of(self, host: str) -> list[str]:
        return [task.device for task in self.tasks if task.host == host and task.device != "cpu"]

    def restricted_to(self, hosts: Collection[str]) -> Placement:
        """Return a placement of only these hosts' tasks, with the ranks renumbered from 0."""
        tasks = [task for task in self.tasks if task.host in hosts]
        ranked = [t if t.rank is None else replace(t, rank=n) for n, t in enumerate(tasks)]
        return replace(self, tasks=ranked)

    @property
    def device_type(self) -> str:
        return self.tasks[0].device.partition(":")[0]


def place_run_file(config: RunConfig, probed: Mapping[str, Resources]) -> Placement:
    config = expand_tasks(config, probed)
    tasks, settings, roles = run_tasks(config), run_hosts(config), roles_of_jobs(config)
    hosts = {host: probed[host].with_settings(settings[host]) for host in settings}
    warnings = list(unused_setting_warnings(config))
    computing = {name: address for name, address in tasks.items() if roles[name.job] != "ps"}
    workers = dict.fromkeys(name for name in tasks if roles[name.job] == "worker")
    devices = _devices(config, computing, workers, settings, hosts, warnings)
    sharing = Counter(hosts[address.host].machine for address in tasks.values())
    # Hosts that are one machine count their local ranks together, unless their GPUs differ.
    nodes = {name: (host.machine, *host.uuids.values()) for name, host in hosts.items()}
    local_ranks: Counter[tuple[str, ...]] = Counter()
    node_gpus = defaultdict(list)
    for name in (name for name in tasks if devices.get(name, "cpu") != "cpu"):
        node_gpus[nodes[tasks[name].host]].append(devices[name])
    visible = functools.cache(lambda host: visible_order(node_gpus[nodes[host]], hosts[host]))
    placed = []
    for rank, (name, address) in enumerate(tasks.items()):
        host, device = hosts[address.host], devices.get(name, "cpu")
        node, threads = nodes[address.host], config.training.threads
        share = host.cores and max(1, host.cores // sharing[host.machine])
        budget = settings[address.host].device_memory or (host.gpus or {}).get(device)
        placed.append(
            PlacedTask(
                name=name,
                host=address.host,
                port=address.port,
                role=roles[name.job],
                rank=rank if rank < len(workers) else None,
                local_rank=local_ranks[node],
                device=device,
                device_bytes=None if device == "cpu" else budget,
                threads=share if threads == "auto" else threads,
                visible_gpus=() if device == "cpu" else visible(address.host),
            )
        )
        local_ranks[node] += 1
    if config.training.device != "cpu":
        warnings += gpu_warnings(gpus_by_host(placed), settings, {h: probed[h] for h in hosts})
    placement = Placement(placed, hosts, warnings)
    _check_sharding(config, placement)
    return placement


def _check_sharding(config: RunConfig, placement: Placement) -> None:
    sharding, hosts = config.sharding, placement.worker_hosts
    can_only_use_host = not sharding.scopes(hosts, config.strategy.traits.syncs_in_rounds)
    counts = Counter(hosts)
    if (sharding.over == "host" or can_only_use_host) and len(set(counts.values())) > 1:
        (most, many), *_, (least, few) = counts.most_common()
        others = "" if config.strategy.traits.syncs_in_rounds else ", or set sharding.over: all"
        raise SettingError(
            ("sharding", "over"),
            f"needs equal workers on each host, but {most} has {many} and {least} has {few}",
            f"run {pluralize(few, 'worker')} on each host{others}",
        )
    if sharding.offload and placement.device_type == "cpu":
        text = "sharding.offload has no effect on a CPU, where host RAM is the device's"
        placement.warnings.append(text)


def visible_order(first: Sequence[str], resources: Resources) -> tuple[str, ...]:
    """Order a host's GPUs with the tasks' first, so that each task uses cuda:LOCAL_RANK.

    The result is empty if the host's order already is that order.
    """
    if list(first) == [f"cuda:{index}" for index in range(len(first))]:
        return ()
    return tuple(dict.fromkeys([*first, *(resources.gpus or ())]))


def gpus_by_host(tasks: Sequence[PlacedTask]) -> dict[str, list[str]]:
    """Map each host that has a worker to the GPUs that its tasks get."""
    gpus: dict[str, list[str]] = {task.host: [] for task in tasks if task.role == "worker"}
    for task in (task for task in tasks if task.host in gpus and task.device != "cpu"):
        gpus[task.host].append(task.device)
    return gpus


def _devices(
    config: RunConfig,
    tasks: Mapping[TaskName, Address],
    workers: Collection[TaskName],
    settings: Mapping[str, HostSettings],
    hosts: Mapping[str, Resources],
    warnings: list[str],
) -> dict[TaskName, str]:
    """Give each worker a GPU, or put all on CPUs, since a process group cannot mix the two.

    An evaluator takes a GPU that is left over, if there is one.
    """
    wanted = config.training.device
    if wanted == "cpu":
        return dict.fromkeys(tasks, "cpu")
    counts = Counter(tasks[name].host for name in workers)
    for host, count in counts.items():
        listed = settings[host].devices
        check_listed_devices(config.cluster, host, listed, count, hosts[host], TRAIN_ON_CPU_HINT)

    devices: dict[TaskName, str] = {}
    taken: set[tuple[str, str]] = set()
    left: dict[str, deque[str]] = {}
    for name, address in tasks.items():
        resources, host_settings = hosts[address.host], settings[address.host]
        if address.host not in left:
            offered = host_settings.devices or resources.gpus_by_preference()
            if (
                not offered
                and resources.gpus is None
                and (wanted == "cuda" or host_settings.device_memory)
            ):
                offered = [f"cuda:{index}" for index in range(counts[address.host])]
            left[address.host] = deque(offered)
        gpus = left[address.host]
        while gpus and resources.gpu_id(gpus[0]) in taken:
            gpus.popleft()
        devices[name] = gpus[0] if gpus else "cpu"
        if name not in workers and devices[name] in resources.claimed:
            devices[name] = "cpu"
        if name not in workers and resources.gpu_error and not host_settings.devices:
            warnings.append(f"{name} runs on the CPU of {address.host}: {resources.gpu_error[0]}")
        if devices[name] != "cpu":
            taken.add(resources.gpu_id(devices[name]))

    short = list(dict.fromkeys(tasks[name].host for name in workers if devices[name] == "cpu"))
    if not short:
        return devices
    if wanted == "cuda":
        raise combine_errors([_too_few_gpus(host, counts[host], hosts[host]) for host in short])
    if any(devices[name] != "cpu" for name in workers):
        warnings.append(f"training on CPUs: not every task on {', '.join(short)} has a GPU")
    return dict.fromkeys(tasks, "cpu")


def check_listed_devices(
    cluster: ClusterConfig,
    host: str,
    listed: list[str] | None,
    tasks: int,
    resources: Resources,
    cpu_hint: str = CPU_HINT,
) -> None:
    """Raise unless the host can use its GPUs. Do not call this if the user asked for CPUs."""
    gpus = [device for device in listed or [] if device != "cpu"]
    if gpus and len(listed or []) < tasks:
        is_per_host = host in cluster.hosts and cluster.hosts[host].devices
        raise SettingError(
            ("cluster", "hosts", host, "devices")
            if is_per_host
            else ("cluster", "defaults", "devices"),
            f"{pluralize(len(gpus), 'GPU')} for the {tasks} tasks on {host}",
            "list one for each task",
        )
    resources.check_gpus(host, listed, cpu_hint)


def _too_few_gpus(host: str, tasks: int, resources: Resources) -> DlctlError:
    return HostError(
        f"{host} has {pluralize(len(resources.gpus or []), 'usable GPU')} "
        f"for {pluralize(tasks, 'task')}, and training.device is cuda",
        "check nvidia-smi, the devices setting, and that its torch is a CUDA build",
        TRAIN_ON_CPU_HINT,
        host=host,
    )
