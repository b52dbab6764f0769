"""How fit a cluster's hosts are, and the links between them. It starts no task."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.addresses import find_addresses, measure_link_speeds
from dlctl.hosts.checks import check_gpus, host_warnings
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.environment.torch_selection import (
    check_builds_match,
    check_torch_is_recent,
    choose_torch,
)
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.protocol.frames import JsonObject
from dlctl.records.result import error_summary
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.placement.resources import CPU_HINT
from dlctl.spec.units import format_duration, format_size

GIGABIT = 125e6
"""Bytes a second."""
_SKEW_SECONDS, _LEAST_DISK_BYTES = 2, 5 << 30


@dataclass
class ClusterCheck:
    hosts: dict[str, JsonObject | None]
    """None for one that could not be probed."""
    links: dict[tuple[str, str], float] = field(default_factory=dict)
    """Bytes a second."""
    warnings: list[str] = field(default_factory=list)
    error: DlctlError | None = None
    builds_match: bool = False
    """Whether the torch builds of the fit hosts, and any that they would get, work together."""

    @property
    def strategy(self) -> dict[str, Any] | None:
        """A run file's `strategy`, by the slowest link."""
        if self.error:
            return None
        slowest = min(self.links.values(), default=float("inf")) / GIGABIT
        if slowest >= 5:
            return {"kind": "all-reduce"}
        halved = {"compression": "bf16"} if slowest < 0.5 else {}
        return {"kind": "parameter-averaging", "averaging_frequency": 32, **halved}

    def to_json(self) -> dict[str, Any]:
        links = self.links.items()
        return {
            "hosts": self.hosts,
            "links": [{"from": a, "to": b, "bytes_per_second": round(n)} for (a, b), n in links],
            "builds_match": self.builds_match,
            "strategy": self.strategy,
            "warnings": self.warnings,
            "error": self.error and error_summary(self.error),
        }


def check_cluster(cluster: ClusterConfig, dialer: Connector) -> ClusterCheck:
    """It goes on past each fault, so that the result names them all."""
    with Interrupts() as interrupts:
        fleet = Fleet(cluster.host_settings(), HostRequirements(), dialer, interrupts)
        with contextlib.closing(fleet):
            probed, errors = fleet.try_each(lambda host: _probe(fleet, host))
            found = ClusterCheck({name: probed.get(name) for name in fleet.hosts})
            hosts = [fleet.hosts[name] for name in probed]

            def check(work: Callable[..., None], *arguments: Any) -> None:
                try:
                    fleet.result_of(run_in_thread(work, *arguments))
                except HostError as error:
                    errors.append(error)

            on_gpus = _hosts_on_gpus(cluster)
            for host in hosts:
                check(_check_host, host, on_gpus, probed[host.name])
                found.warnings += [*_warnings(host.name, probed[host.name]), *host_warnings(host)]
            fit = [host for host in hosts if not probed[host.name]["problem"]]
            check(_check_together, fit, on_gpus, found)
            check(_measure_links, hosts, probed, found)
    found.error = combine_errors(errors) if errors else None
    return found


def _probe(fleet: Fleet, host: Host) -> JsonObject:
    began = time.monotonic()
    fleet.connect(host)
    seconds = time.monotonic() - began
    host.probe()
    facts, resources = host.facts, host.resources
    report, build = host.gpu_report, host.torch_build
    devices = [
        {"device": name, **gpu._asdict(), "usable": name in (resources.gpus or ())}
        for name, gpu in report.gpus.items()
    ]
    return {
        "ssh_seconds": round(seconds, 3),
        **{key: facts[key] for key in ("python", "python_version", "torch", "disk_bytes")},
        "lacks": host.requirements.missing(facts),
        "torch_backend": build and build.backend,
        "torch_to_install": None,
        "nccl": build and build.nccl,
        "driver": report.driver,
        "compat_driver": report.compat_driver,
        "devices": devices,
        "problem": None,
        "gpus": resources.gpus,
        "busy_gpus": resources.claimed,
        "cores": resources.cores,
        "memory_bytes": resources.memory_bytes,
        "clock_offset_seconds": round(-host.clock_offset(wall=True), 4),
        "address": None,
    }


def _hosts_on_gpus(cluster: ClusterConfig) -> list[str]:
    """All but those that run only ps tasks, or whose `devices` setting asks for CPUs."""
    settings = cluster.host_settings()
    hosts = {address.host for name, address in cluster.tasks().items() if name.job != "ps"}
    return [host for host in hosts if set(settings[host].devices or ()) != {"cpu"}]


def _check_host(host: Host, on_gpus: list[str], facts: JsonObject) -> None:
    try:
        check_torch_is_recent(host)
        check_gpus([host], on_gpus, CPU_HINT)
        choose_torch([host], on_gpus)
    except HostError as error:
        facts["problem"] = error.message.removeprefix(f"{host.name}: ")
        raise


def _check_together(hosts: list[Host], on_gpus: list[str], found: ClusterCheck) -> None:
    version = choose_torch(hosts, on_gpus)
    found.warnings += check_builds_match(hosts, {h.name: h.torch_build for h in hosts}, on_gpus)
    found.builds_match = True
    for host in hosts:
        if not host.keeps_torch and (facts := found.hosts[host.name]):
            facts["torch_to_install"] = version


def _measure_links(hosts: list[Host], probed: dict[str, JsonObject], found: ClusterCheck) -> None:
    addresses = find_addresses(hosts)
    for name, address in addresses.items():
        probed[name]["address"] = address
    found.links = measure_link_speeds({host: addresses[host.name] for host in hosts})


def _warnings(host: str, facts: JsonObject) -> list[str]:
    said = []
    if facts["lacks"]:
        said.append(f"{host} lacks {', '.join(facts['lacks'])}; its first run installs that")
    if facts["gpus"] and (idle := [gpu["device"] for gpu in facts["devices"] if not gpu["usable"]]):
        said.append(f"torch {facts['torch']} has no kernels for {', '.join(idle)} on {host}")
    if facts["busy_gpus"]:
        said.append(f"another dlctl run is using {', '.join(facts['busy_gpus'])} on {host}")
    if facts["disk_bytes"] < _LEAST_DISK_BYTES:
        said.append(f"{host} has only {format_size(facts['disk_bytes'])} free in ~/.cache")
    if abs(offset := facts["clock_offset_seconds"]) > _SKEW_SECONDS:
        skew = f"{format_duration(abs(offset))} {'ahead' if offset > 0 else 'behind'}"
        said.append(f"{host}'s clock is {skew}; dlctl allows for that, and your own logs may not")
    return said
