"""This module places a script's tasks. Each sees all of its host's GPUs, and picks one itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.gpu_warnings import gpu_warnings
from dlctl.spec.placement.resources import Resources, gpus_for
from dlctl.spec.placement.roles import (
    roles_of_jobs,
    run_hosts,
    run_tasks,
    unused_setting_warnings,
    worker_jobs,
)
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.placement.tasks import PlacedTask, Placement, check_listed_devices, gpus_by_host
from dlctl.spec.run.script import ScriptConfig


def place_script(config: ScriptConfig, probed: Mapping[str, Resources]) -> Placement:
    config = expand_tasks(config, probed)
    settings, roles = run_hosts(config), roles_of_jobs(config)
    training = {each.host for each in config.cluster.tasks(*worker_jobs(config.cluster)).values()}
    for host, host_settings in settings.items():
        if host in training or host_settings.devices:
            check_listed_devices(config.cluster, host, host_settings.devices, 0, probed[host])
    tasks = sorted(run_tasks(config).items(), key=lambda each: roles[each[0].job] != "worker")
    local_ranks: Counter[str] = Counter()
    placed = []
    for rank, (name, address) in enumerate(tasks):
        host, role = address.host, roles[name.job]
        gpus = gpus_for(settings[host], probed[host])[local_ranks[host] :]
        device = gpus[0] if gpus and role == "worker" else "cpu"  # cuda:LOCAL_RANK
        budget = settings[host].device_memory or (probed[host].gpus or {}).get(device)
        placed.append(
            PlacedTask(
                name=name,
                host=host,
                port=address.port,
                role=role,
                rank=rank if role == "worker" else None,
                local_rank=local_ranks[host],
                device=device,
                device_bytes=None if device == "cpu" else budget,
                threads=None,
            )
        )
        local_ranks[host] += 1
    warnings = [
        *unused_setting_warnings(config),
        *gpu_warnings(gpus_by_host(placed), settings, probed),
    ]
    return Placement(placed, dict(probed), warnings)


def visible_gpus_for_script(settings: HostSettings, resources: Resources) -> list[str] | None:
    """Return the GPUs that a script sees, free ones first, or None to leave them as they are."""
    gpus = gpus_for(settings, resources)
    is_as_found = gpus == list(resources.gpus or ()) and not resources.unusable
    return None if is_as_found and not settings.devices else gpus
