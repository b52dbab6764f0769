"""Chooses the host, device and threads of each replica."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dlctl.errors import HostError
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import ClusterConfig, HostSettings
from dlctl.spec.placement.resources import Resources, gpus_for
from dlctl.spec.placement.tasks import PlacedTask, Placement, check_listed_devices
from dlctl.spec.units import format_size, pluralize

CPU_HINT = 'or serve on the CPU with --device cpu (device="cpu" in Python)'


def local_cluster(
    settings: InferenceSettings, here: Resources, own: HostSettings | None = None
) -> ClusterConfig:
    """Make a cluster on this machine, by default with one task for each GPU that it may take."""
    gpus = [] if settings.device == "cpu" else _gpus_to_take(own or HostSettings(), here)
    devices = max(1, len(gpus))
    count = settings.workers or devices
    if settings.inference_mode == "inplace":
        count = (settings.workers or 1) * devices
    return ClusterConfig(jobs={"worker": dict.fromkeys(range(count), LOCALHOST)})


def hosts_on_gpus(cluster: ClusterConfig, settings: InferenceSettings) -> list[str]:
    """Return the hosts on which the user did not ask for CPUs."""
    hosts = {} if settings.device == "cpu" else cluster.host_settings()
    return [name for name, own in hosts.items() if set(own.devices or ()) != {"cpu"}]


def place_replicas(
    cluster: ClusterConfig, probed: Mapping[str, Resources], settings: InferenceSettings
) -> Placement:
    """A host's replicas take its GPUs in turn, and share one if there are too few."""
    own, tasks = cluster.host_settings(), cluster.tasks()
    hosts = {name: probed[name].with_settings(each) for name, each in own.items()}
    offered = {name: _devices_of(cluster, name, own[name], probed[name], settings) for name in own}
    sharing: Counter[tuple[str, str]] = Counter()
    devices = []
    for address in tasks.values():
        identity_of = hosts[address.host].gpu_id
        devices.append(min(offered[address.host], key=lambda each: sharing[identity_of(each)]))
        sharing[identity_of(devices[-1])] += 1
    on_machine = Counter(hosts[address.host].machine for address in tasks.values())
    front = probed.get(LOCALHOST)
    placed: list[PlacedTask] = []
    for (name, address), device in zip(tasks.items(), devices, strict=True):
        host = hosts[address.host]
        free = (host.gpus or {}).get(device)
        # One core is for the process that answers HTTP.
        cores = (host.cores or 1) - bool(front and front.machine == host.machine)
        placed.append(
            PlacedTask(
                name=name,
                host=address.host,
                port=None,
                role="worker",
                rank=len(placed),
                local_rank=0,
                device=device,
                device_bytes=free and free // sharing[host.gpu_id(device)],
                threads=settings.threads or max(1, cores // on_machine[host.machine]),
            )
        )
    warnings: list[str] = []
    for host_name in hosts_on_gpus(cluster, settings):
        host = probed[host_name]
        used = [gpu for gpu in host.gpus or () if sharing[host.gpu_id(gpu)]]
        warnings += _gpu_warnings(host_name, own[host_name], host, used, settings)
    return Placement(placed, hosts, warnings)


def _gpus_to_take(own: HostSettings, host: Resources) -> list[str]:
    """Return the unclaimed GPUs, free ones first. If there is none, the claim will say so."""
    gpus = gpus_for(own, host)
    return [gpu for gpu in gpus if gpu not in host.claimed] or gpus


def _devices_of(
    cluster: ClusterConfig,
    name: str,
    own: HostSettings,
    host: Resources,
    settings: InferenceSettings,
) -> list[str]:
    if settings.device == "cpu":
        return ["cpu"]
    check_listed_devices(cluster, name, own.devices, 0, host, CPU_HINT)
    gpus = _gpus_to_take(own, host)
    if not gpus and settings.device == "cuda":
        problem = f"{name} has no usable GPU, and the device is cuda"
        hint = "check nvidia-smi there, and that its torch is a CUDA build"
        raise HostError(problem, hint, CPU_HINT, host=name)
    return gpus or ["cpu"]


def _gpu_warnings(
    name: str, own: HostSettings, host: Resources, used: Sequence[str], settings: InferenceSettings
) -> Iterator[str]:
    for gpu, reason in () if own.devices else host.unusable.items():
        yield f"{name}: {gpu} is left out: {reason}"
    idle = 0
    for gpu in gpus_for(own, host):
        if gpu in host.claimed:
            yield f"{name}: {gpu} is left out: another dlctl run is using it"
        elif gpu in host.busy and gpu in used:
            free = format_size((host.gpus or {}).get(gpu) or 0)
            yield f"another program is using {gpu} on {name}, which has {free} free"
        elif gpu not in host.busy and gpu not in used:
            idle += 1
    if idle and not settings.workers:  # with --workers, the user has chosen the count
        remedy = f"'{name}*{len(used) + idle}' in --hosts gives each a replica"
        yield f"{name} has {pluralize(idle, 'idle GPU')}: {remedy}"
