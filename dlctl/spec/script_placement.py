"""The tasks of a script's run. Each sees all of its host's devices, and chooses for itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dlctl.errors import HostError, together
from dlctl.spec.cluster import HostSettings
from dlctl.spec.placement import PlacedTask, Placement, Resources, check_listed_devices
from dlctl.spec.roles import roles_of_jobs, run_hosts, run_tasks, unused_by, worker_jobs
from dlctl.spec.script import ScriptConfig, with_processes


def gpus_for(settings: HostSettings, resources: Resources) -> list[str]:
    listed = settings.devices
    return [name for name in listed if name != "cpu"] if listed else list(resources.gpus or ())


def with_own_tasks(config: ScriptConfig, probed: Mapping[str, Resources]) -> ScriptConfig:
    """With the tasks that --nproc-per-node asks for. A host whose GPUs are unknown gets one."""
    if not (wanted := config.script.nproc_per_node):
        return config
    settings, cluster = run_hosts(config), config.cluster
    hosts = dict.fromkeys(each.host for each in cluster.tasks(*worker_jobs(cluster)).values())
    gpus = {host: len(gpus_for(settings[host], probed[host])) for host in hosts}
    if wanted == "gpu" and (
        bare := [h for h in hosts if not gpus[h] and probed[h].gpus is not None]
    ):
        hints = ("check nvidia-smi there, and that its torch is a CUDA build", "or give a number")
        problem = "{} has no usable GPU, and --nproc-per-node is gpu"
        raise together([HostError(problem.format(host), *hints, host=host) for host in bare])
    counts = {host: max(1, gpus[host]) if wanted == "gpu" else wanted for host in hosts}
    return config.model_copy(update={"cluster": with_processes(cluster, counts)})


def place_script(config: ScriptConfig, probed: Mapping[str, Resources]) -> Placement:
    config = with_own_tasks(config, probed)
    settings, roles = run_hosts(config), roles_of_jobs(config)
    for host, own in settings.items():
        check_listed_devices(config.cluster, host, own.devices, 0, probed[host])
    tasks = sorted(run_tasks(config).items(), key=lambda each: roles[each[0].job] != "worker")
    local_ranks: Counter[str] = Counter()
    placed = []
    for rank, (name, address) in enumerate(tasks):
        host, role = address.host, roles[name.job]
        gpus = gpus_for(settings[host], probed[host])[local_ranks[host] :]
        placed.append(
            PlacedTask(
                name=name,
                host=host,
                port=address.port,
                role=role,
                rank=rank if role == "worker" else None,
                local_rank=local_ranks[host],
                device=gpus[0] if gpus and role == "worker" else "cpu",  # by torchrun's custom
                device_bytes=None,
                threads=None,
            )
        )
        local_ranks[host] += 1
    return Placement(placed, dict(probed), list(unused_by(config)))
