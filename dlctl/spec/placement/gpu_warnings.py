"""This module warns of GPUs that a run leaves idle, shares with a program, or cannot use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.resources import Resources, gpus_for
from dlctl.spec.units import format_size, pluralize


def gpu_warnings(
    taken: Mapping[str, Sequence[str]],
    settings: Mapping[str, HostSettings],
    hosts: Mapping[str, Resources],
) -> Iterator[str]:
    """Yield the warnings. `taken` maps each host that has a worker to the GPUs that tasks get."""
    for host, gpus in taken.items():
        resources = hosts[host]
        for gpu, reason in () if settings[host].devices else resources.unusable.items():
            yield f"{host}: {gpu} is left out: {reason}"
        for gpu in (gpu for gpu in gpus if gpu in resources.busy and gpu not in resources.claimed):
            free = format_size((resources.gpus or {}).get(gpu) or 0)
            yield f"another program is using {gpu} on {host}, which has {free} free"
    yield from _idle_gpus(taken, settings, hosts)


def _idle_gpus(
    taken: Mapping[str, Sequence[str]],
    settings: Mapping[str, HostSettings],
    hosts: Mapping[str, Resources],
) -> Iterator[str]:
    used = {hosts[host].gpu_id(gpu) for host, gpus in taken.items() for gpu in gpus}
    offered = {host: gpus_for(settings[host], hosts[host]) for host in taken}
    available = {
        host: [
            g
            for g in gpus
            if g in taken[host] or g not in (*hosts[host].busy, *hosts[host].claimed)
        ]
        for host, gpus in offered.items()
    }
    idle = {hosts[host].gpu_id(gpu) for host in taken for gpu in available[host]} - used
    if not idle or not used:
        return
    fewest = min(map(len, available.values()))
    if available == offered:
        remedy = "add --nproc-per-node gpu to use them"
    elif fewest > max(map(len, taken.values())):  # `gpu` would also take those that are in use
        remedy = f"add --nproc-per-node {fewest} to use more"
    else:
        counts = ",".join(f"{host}*{len(gpus)}" for host, gpus in available.items() if gpus)
        remedy = f"--hosts '{counts}' uses them, and --nproc-per-node gpu the busy ones too"
    verb = "is" if len(idle) == 1 else "are"
    yield f"this run uses {pluralize(len(used), 'GPU')}, and {len(idle)} more {verb} idle: {remedy}"
