"""The rank, device and threads of each task of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlctl.errors import DlctlError, HostError, SettingError, together
from dlctl.spec.address import Address, TaskName
from dlctl.spec.cluster import ClusterConfig, HostSettings
from dlctl.spec.roles import Role, roles_of_jobs, run_hosts, run_tasks, unused_by
from dlctl.spec.run import RunConfig
from dlctl.spec.units import counted


@dataclass(frozen=True)
class Resources:
    """What a host has to offer. None is unknown, as for a host that was not contacted."""

    machine: str
    """The same for hosts that are one machine under two names, and so share all of this."""
    cores: int | None = None
    memory_bytes: int | None = None
    gpus: Mapping[str, int | None] | None = None
    """The free bytes of each usable GPU, by device name (`cuda:0`)."""
    claimed: Sequence[str] = ()
    """Those of them that another run holds."""

    def declared(self, settings: HostSettings) -> Resources:
        """With what the spec says in place of what was probed."""
        gpus = self.gpus
        if gpus is not None and settings.device_memory:
            gpus = dict.fromkeys(gpus, settings.device_memory)
        return replace(self, memory_bytes=settings.memory or self.memory_bytes, gpus=gpus)


@dataclass(frozen=True)
class PlacedTask:
    name: TaskName
    host: str
    port: int | None
    role: Role
    rank: int | None
    """Among the workers."""
    local_rank: int
    device: str
    device_bytes: int | None
    """The budget on its GPU; None on a CPU, or where unknown."""
    threads: int | None


@dataclass(frozen=True)
class Placement:
    tasks: list[PlacedTask]
    hosts: dict[str, Resources]
    warnings: list[str] = field(default_factory=list)

    @property
    def workers(self) -> list[PlacedTask]:
        return [task for task in self.tasks if task.role == "worker"]

    def by_host(self) -> dict[str, list[PlacedTask]]:
        """In the order of their first ranks."""
        own: dict[str, list[PlacedTask]] = {}
        for task in self.tasks:
            own.setdefault(task.host, []).append(task)
        return own

    def gpus_of(self, host: str) -> list[str]:
        return [task.device for task in self.tasks if task.host == host and task.device != "cpu"]

    def within(self, hosts: Collection[str]) -> Placement:
        """Only these hosts' tasks, with their ranks closed up."""
        tasks = [task for task in self.tasks if task.host in hosts]
        ranked = [t if t.rank is None else replace(t, rank=n) for n, t in enumerate(tasks)]
        return replace(self, tasks=ranked)

    @property
    def device_type(self) -> str:
        return self.tasks[0].device.partition(":")[0]


def place(config: RunConfig, probed: Mapping[str, Resources]) -> Placement:
    tasks, settings, roles = run_tasks(config), run_hosts(config), roles_of_jobs(config)
    hosts = {host: probed[host].declared(settings[host]) for host in settings}
    warnings = list(unused_by(config))
    computing = {name: address for name, address in tasks.items() if roles[name.job] != "ps"}
    workers = [name for name in tasks if roles[name.job] == "worker"]
    devices = _devices(config, computing, workers, settings, hosts, warnings)
    sharing = Counter(hosts[address.host].machine for address in tasks.values())
    local_ranks: Counter[str] = Counter()
    placed = []
    for rank, (name, address) in enumerate(tasks.items()):
        host, device = hosts[address.host], devices.get(name, "cpu")
        threads = config.training.threads
        share = host.cores and max(1, host.cores // sharing[host.machine])
        budget = settings[address.host].device_memory or (host.gpus or {}).get(device)
        placed.append(
            PlacedTask(
                name=name,
                host=address.host,
                port=address.port,
                role=roles[name.job],
                rank=rank if rank < len(workers) else None,
                local_rank=local_ranks[host.machine],
                device=device,
                device_bytes=None if device == "cpu" else budget,
                threads=share if threads == "auto" else threads,
            )
        )
        local_ranks[host.machine] += 1
    return Placement(placed, hosts, warnings)


def _devices(
    config: RunConfig,
    tasks: Mapping[TaskName, Address],
    workers: Sequence[TaskName],
    settings: Mapping[str, HostSettings],
    hosts: Mapping[str, Resources],
    warnings: list[str],
) -> dict[TaskName, str]:
    """One GPU for each worker, or the CPU for all: one process group cannot mix them.

    An evaluator takes a GPU that is left over, if there is one.
    """
    wanted = config.training.device
    if wanted == "cpu":
        return dict.fromkeys(tasks, "cpu")
    counts = Counter(tasks[name].host for name in workers)
    for host, count in counts.items():
        check_listed_devices(config.cluster, host, settings[host].devices, count, hosts[host])

    devices: dict[TaskName, str] = {}
    taken: set[tuple[str, str]] = set()
    for name, address in tasks.items():
        resources, own = hosts[address.host], settings[address.host]
        offered = own.devices or sorted(resources.gpus or [], key=resources.claimed.__contains__)
        if not offered and resources.gpus is None and (wanted == "cuda" or own.device_memory):
            offered = [f"cuda:{index}" for index in range(counts[address.host])]
        free = (gpu for gpu in offered if (resources.machine, gpu) not in taken)
        devices[name] = next(free, "cpu")
        if name not in workers and devices[name] in resources.claimed:
            devices[name] = "cpu"
        if devices[name] != "cpu":
            taken.add((resources.machine, devices[name]))

    short = list(dict.fromkeys(tasks[name].host for name in workers if devices[name] == "cpu"))
    if not short:
        return devices
    if wanted == "cuda":
        raise together([_too_few_gpus(host, counts[host], hosts[host]) for host in short])
    if any(devices[name] != "cpu" for name in workers):
        warnings.append(f"training on CPUs: not every task on {', '.join(short)} has a GPU")
    return dict.fromkeys(tasks, "cpu")


def check_listed_devices(
    cluster: ClusterConfig, host: str, listed: list[str] | None, tasks: int, resources: Resources
) -> None:
    gpus = [device for device in listed or [] if device != "cpu"]
    if gpus and len(listed or []) < tasks:
        own = host in cluster.hosts and cluster.hosts[host].devices
        raise SettingError(
            ("cluster", "hosts", host, "devices") if own else ("cluster", "defaults", "devices"),
            f"{counted(len(gpus), 'GPU')} for the {tasks} tasks on {host}",
            "list one for each task",
        )
    if resources.gpus is not None and (absent := [g for g in gpus if g not in resources.gpus]):
        raise HostError(
            f"{host} has no {absent[0]} that its torch can use",
            f"it has {', '.join(resources.gpus) or 'no usable GPU'}; correct its devices setting",
            host=host,
        )


def _too_few_gpus(host: str, tasks: int, resources: Resources) -> DlctlError:
    return HostError(
        f"{host} has {counted(len(resources.gpus or []), 'usable GPU')} "
        f"for {counted(tasks, 'task')}, and training.device is cuda",
        "check nvidia-smi, the devices setting, and that its torch is a CUDA build",
        "or train on CPUs with --set training.device=cpu",
        host=host,
    )
