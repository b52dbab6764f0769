"""`dlctl cluster check`: tests a cluster's hosts and the links between them. It starts no task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.addresses import find_addresses, measure_link_speeds
from dlctl.hosts.checks import check_gpus, host_warnings
from dlctl.hosts.environment.torch_selection import (
    check_builds_match,
    check_torch_is_recent,
    choose_torch,
)
from dlctl.hosts.host import Host
from dlctl.hosts.provision import connected_fleet
from dlctl.protocol.host_facts import GpuFacts
from dlctl.records.result import error_summary
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.placement.resources import CPU_HINT
from dlctl.spec.units import format_duration, format_size

GIGABIT = 125e6
"""One Gbit/s, in bytes a second."""
_MAX_CLOCK_SKEW_SECONDS = 2
_MIN_FREE_DISK_BYTES = 5 << 30


class DeviceReport(GpuFacts):
    """One GPU in the output of `cluster check --json`. The keys are frozen."""

    device: str
    usable: bool
    """Whether the host's torch can use it."""


class HostReport(TypedDict):
    """One host in the output of `cluster check --json`. The keys are frozen."""

    ssh_seconds: float
    python: str
    python_version: str
    torch: str | None
    disk_bytes: int
    lacks: list[str]
    """The packages that the host's first run would install."""
    torch_backend: str | None
    torch_to_install: str | None
    nccl: str | None
    driver: str | None
    compat_driver: str | None
    devices: list[DeviceReport]
    problem: str | None
    """Why a run would refuse the host."""
    gpus: Mapping[str, int | None] | None
    """The free bytes of each usable GPU."""
    busy_gpus: list[str]
    """The GPUs that another dlctl run has claimed."""
    cores: int | None
    memory_bytes: int | None
    clock_offset_seconds: float
    """How far the host's clock is ahead of the launcher's."""
    address: str | None
    """Where its peers reach it."""


@dataclass
class ClusterCheck:
    """The result of `dlctl cluster check`."""

    hosts: dict[str, HostReport | None]
    """The report on each host, or None for a host that could not be probed."""
    links: dict[tuple[str, str], float] = field(default_factory=dict)
    """The speed of each link that was measured, in bytes a second."""
    warnings: list[str] = field(default_factory=list)
    error: DlctlError | None = None
    builds_match: bool = False
    """Whether the torch builds that the usable hosts have, or would get, work together."""

    @property
    def strategy(self) -> dict[str, Any] | None:
        """The `strategy` setting that suits the slowest link."""
        if self.error:
            return None
        gigabits = min(self.links.values(), default=float("inf")) / GIGABIT
        if gigabits >= 5:
            return {"kind": "all-reduce"}
        compression = {"compression": "bf16"} if gigabits < 0.5 else {}
        return {"kind": "parameter-averaging", "averaging_frequency": 32, **compression}

    def to_json(self) -> dict[str, Any]:
        return {
            "hosts": self.hosts,
            "links": [
                {"from": source, "to": target, "bytes_per_second": round(speed)}
                for (source, target), speed in self.links.items()
            ],
            "builds_match": self.builds_match,
            "strategy": self.strategy,
            "warnings": self.warnings,
            "error": self.error and error_summary(self.error),
        }


def check_cluster(cluster: ClusterConfig, connector: Connector) -> ClusterCheck:
    """Run every check, even after one has failed, so that the result names all problems."""
    with connected_fleet(cluster, connector, _probe) as (fleet, reports, errors):
        result = ClusterCheck({name: reports.get(name) for name in fleet.hosts})
        hosts, gpu_hosts = [fleet.hosts[name] for name in reports], _gpu_hosts(cluster)

        def run_check(check: Callable[..., None], *arguments: object) -> None:
            try:
                fleet.result_of(run_in_thread(check, *arguments))
            except HostError as error:
                errors.append(error)

        for host in hosts:
            run_check(_check_host, host, gpu_hosts, reports[host.name])
            result.warnings += [*_warnings(host.name, reports[host.name]), *host_warnings(host)]
        usable_hosts = [host for host in hosts if not reports[host.name]["problem"]]
        run_check(_check_torch_builds, usable_hosts, gpu_hosts, reports, result)
        run_check(_measure_links, hosts, reports, result)
    result.error = combine_errors(errors) if errors else None
    return result


def _probe(host: Host) -> HostReport:
    host.probe()
    facts, resources, build = host.facts, host.resources, host.torch_build
    nvidia = facts["nvidia"]
    return HostReport(
        ssh_seconds=round(host.connect_seconds, 3),
        python=facts["python"],
        python_version=facts["python_version"],
        torch=facts["torch"],
        disk_bytes=facts["disk_bytes"],
        lacks=host.missing_packages,
        torch_backend=build.backend if build else None,
        torch_to_install=None,
        nccl=build.nccl if build else None,
        driver=nvidia["driver"],
        compat_driver=nvidia["compat_driver"],
        devices=[
            {"device": name, **gpu, "usable": name in (resources.gpus or ())}
            for name, gpu in nvidia["gpus"].items()
        ],
        problem=None,
        gpus=resources.gpus,
        busy_gpus=list(resources.claimed),
        cores=resources.cores,
        memory_bytes=resources.memory_bytes,
        clock_offset_seconds=round(-host.clock_offset(wall=True), 4),
        address=None,
    )


def _gpu_hosts(cluster: ClusterConfig) -> list[str]:
    """Return all hosts but those that run only ps tasks, or whose `devices` asks for CPUs."""
    settings = cluster.host_settings()
    hosts = {address.host for name, address in cluster.tasks().items() if name.job != "ps"}
    return [host for host in hosts if set(settings[host].devices or ()) != {"cpu"}]


def _check_host(host: Host, gpu_hosts: list[str], report: HostReport) -> None:
    try:
        check_torch_is_recent(host)
        check_gpus([host], gpu_hosts, CPU_HINT)
        choose_torch([host], gpu_hosts)
    except HostError as error:
        report["problem"] = error.message.removeprefix(f"{host.name}: ")
        raise


def _check_torch_builds(
    hosts: list[Host], gpu_hosts: list[str], reports: dict[str, HostReport], result: ClusterCheck
) -> None:
    version = choose_torch(hosts, gpu_hosts)
    builds = {host.name: host.torch_build for host in hosts}
    result.warnings += check_builds_match(hosts, builds, gpu_hosts)
    result.builds_match = True
    for host in hosts:
        if not host.keeps_torch:
            reports[host.name]["torch_to_install"] = version


def _measure_links(hosts: list[Host], reports: dict[str, HostReport], result: ClusterCheck) -> None:
    addresses = find_addresses(hosts)
    for name, address in addresses.items():
        reports[name]["address"] = address
    result.links = measure_link_speeds({host: addresses[host.name] for host in hosts})


def _warnings(host: str, report: HostReport) -> Iterator[str]:
    if report["lacks"]:
        yield f"{host} lacks {', '.join(report['lacks'])}; its first run installs that"
    unusable = [gpu["device"] for gpu in report["devices"] if not gpu["usable"]]
    if report["gpus"] and unusable:
        yield f"torch {report['torch']} has no kernels for {', '.join(unusable)} on {host}"
    if report["busy_gpus"]:
        yield f"another dlctl run is using {', '.join(report['busy_gpus'])} on {host}"
    if report["disk_bytes"] < _MIN_FREE_DISK_BYTES:
        yield f"{host} has only {format_size(report['disk_bytes'])} free in ~/.cache"
    if abs(offset := report["clock_offset_seconds"]) > _MAX_CLOCK_SKEW_SECONDS:
        skew = f"{format_duration(abs(offset))} {'ahead' if offset > 0 else 'behind'}"
        yield f"{host}'s clock is {skew}; dlctl allows for that, and your own logs may not"
