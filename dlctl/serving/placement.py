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
    settings: InferenceSettings, resources: Resources, host_settings: HostSettings | None = None
) -> ClusterConfig:
    """Make a cluster on this machine, by default with one task for each available GPU."""
    gpus = (
        []
        if settings.device == "cpu"
        else _available_gpus(host_settings or HostSettings(), resources)
    )
    devices = max(1, len(gpus))
    count = settings.workers or devices
    if settings.inference_mode == "inplace":
        count = (settings.workers or 1) * devices
    return ClusterConfig(jobs={"worker": dict.fromkeys(range(count), LOCALHOST)})


def hosts_on_gpus(cluster: ClusterConfig, settings: InferenceSettings) -> list[str]:
    """Return the hosts on which the user did not ask for CPUs."""
    hosts = {} if settings.device == "cpu" else cluster.host_settings()
    return [
        name for name, host_settings in hosts.items() if set(host_settings.devices or ()) != {"cpu"}
    ]


def place_replicas(
    cluster: ClusterConfig, probed: Mapping[str, Resources], settings: InferenceSettings
) -> Placement:
    """Place one replica on each task. A host's replicas are spread evenly over its GPUs."""
    host_settings, tasks = cluster.host_settings(), cluster.tasks()
    hosts = {name: probed[name].with_settings(each) for name, each in host_settings.items()}
    available = {
        name: _available_devices(cluster, name, host_settings[name], probed[name], settings)
        for name in host_settings
    }
    replicas_on_device: Counter[tuple[str, str]] = Counter()
    devices = []
    for address in tasks.values():
        gpu_id = hosts[address.host].gpu_id
        devices.append(
            min(available[address.host], key=lambda each: replicas_on_device[gpu_id(each)])
        )
        replicas_on_device[gpu_id(devices[-1])] += 1
    replicas_on_machine = Counter(hosts[address.host].machine for address in tasks.values())
    server_host = probed.get(LOCALHOST)
    placed: list[PlacedTask] = []
    for (name, address), device in zip(tasks.items(), devices, strict=True):
        host = hosts[address.host]
        free_bytes = (host.gpus or {}).get(device)
        # On the server's own machine, one core is left for the server.
        cores = (host.cores or 1) - bool(server_host and server_host.machine == host.machine)
        placed.append(
            PlacedTask(
                name=name,
                host=address.host,
                port=None,
                role="worker",
                rank=len(placed),
                local_rank=0,
                device=device,
                device_bytes=free_bytes and free_bytes // replicas_on_device[host.gpu_id(device)],
                threads=settings.threads or max(1, cores // replicas_on_machine[host.machine]),
            )
        )
    warnings: list[str] = []
    for host_name in hosts_on_gpus(cluster, settings):
        host = probed[host_name]
        used = [gpu for gpu in host.gpus or () if replicas_on_device[host.gpu_id(gpu)]]
        warnings += _gpu_warnings(host_name, host_settings[host_name], host, used, settings)
    return Placement(placed, hosts, warnings)


def _available_gpus(host_settings: HostSettings, host: Resources) -> list[str]:
    """Return the unclaimed GPUs, free ones first.

    If every GPU is claimed, return them all, so that the attempt to claim them reports the error.
    """
    gpus = gpus_for(host_settings, host)
    return [gpu for gpu in gpus if gpu not in host.claimed] or gpus


def _available_devices(
    cluster: ClusterConfig,
    name: str,
    host_settings: HostSettings,
    host: Resources,
    settings: InferenceSettings,
) -> list[str]:
    if settings.device == "cpu":
        return ["cpu"]
    check_listed_devices(cluster, name, host_settings.devices, 0, host, CPU_HINT)
    gpus = _available_gpus(host_settings, host)
    if not gpus and settings.device == "cuda":
        problem = f"{name} has no usable GPU, and the device is cuda"
        hint = "check nvidia-smi there, and that its torch is a CUDA build"
        raise HostError(problem, hint, CPU_HINT, host=name)
    return gpus or ["cpu"]


def _gpu_warnings(
    name: str,
    host_settings: HostSettings,
    host: Resources,
    used: Sequence[str],
    settings: InferenceSettings,
) -> Iterator[str]:
    for gpu, reason in () if host_settings.devices else host.unusable.items():
        yield f"{name}: {gpu} is left out: {reason}"
    idle = 0
    for gpu in gpus_for(host_settings, host):
        if gpu in host.claimed:
            yield f"{name}: {gpu} is left out: another dlctl run is using it"
        elif gpu in host.busy and gpu in used:
            free_bytes = format_size((host.gpus or {}).get(gpu) or 0)
            yield f"another program is using {gpu} on {name}, which has {free_bytes} free"
        elif gpu not in host.busy and gpu not in used:
            idle += 1
    if idle and not settings.workers:  # with --workers, the user has chosen the count
        remedy = f"'{name}*{len(used) + idle}' in --hosts gives each a replica"
        yield f"{name} has {pluralize(idle, 'idle GPU')}: {remedy}"
