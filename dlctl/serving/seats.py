"""The host, device and threads of each replica."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dlctl.errors import HostError
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.address import LOCALHOST
from dlctl.spec.cluster import ClusterConfig, HostSettings
from dlctl.spec.placement import PlacedTask, Placement, Resources, check_listed_devices
from dlctl.spec.script_placement import gpus_for


def local_cluster(settings: InferenceSettings, here: Resources) -> ClusterConfig:
    devices = max(1, len(here.gpus or ()) if settings.device != "cpu" else 0)
    count = settings.workers or devices
    if settings.inference_mode == "inplace":
        count = (settings.workers or 1) * devices
    return ClusterConfig(jobs={"worker": dict.fromkeys(range(count), LOCALHOST)})


def seat_replicas(
    cluster: ClusterConfig, probed: Mapping[str, Resources], settings: InferenceSettings
) -> Placement:
    """A host's replicas take its GPUs in turn, and share one if there are too few."""
    own, tasks = cluster.host_settings(), cluster.tasks()
    hosts = {name: probed[name].declared(each) for name, each in own.items()}
    offered = {name: _devices_of(cluster, name, own[name], hosts[name], settings) for name in own}
    taken: Counter[str] = Counter()
    places = []
    for address in tasks.values():
        machine, devices = hosts[address.host].machine, offered[address.host]
        places.append((machine, devices[taken[machine] % len(devices)]))
        taken[machine] += 1
    sharing, front = Counter(places), probed.get(LOCALHOST)
    placed: list[PlacedTask] = []
    for (name, address), (machine, device) in zip(tasks.items(), places, strict=True):
        host = hosts[address.host]
        free = (host.gpus or {}).get(device)
        cores = (host.cores or 1) - bool(front and front.machine == machine)  # one is the front's
        placed.append(
            PlacedTask(
                name=name,
                host=address.host,
                port=None,
                role="worker",
                rank=len(placed),
                local_rank=0,
                device=device,
                device_bytes=free and free // sharing[machine, device],
                threads=settings.threads or max(1, cores // taken[machine]),
            )
        )
    return Placement(placed, hosts)


def _devices_of(
    cluster: ClusterConfig,
    name: str,
    own: HostSettings,
    host: Resources,
    settings: InferenceSettings,
) -> list[str]:
    if settings.device == "cpu":
        return ["cpu"]
    check_listed_devices(cluster, name, own.devices, 0, host)
    gpus = sorted(gpus_for(own, host), key=host.claimed.__contains__)
    if not gpus and settings.device == "cuda":
        hint = "check nvidia-smi there, and that its torch is a CUDA build; or serve on the CPU"
        raise HostError(f"{name} has no usable GPU, and the device is cuda", hint, host=name)
    return gpus or ["cpu"]
