"""The GPUs that a run may use on its hosts, whoever is using them at the moment."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection

from dlctl.agent.probe.nvidia_smi import Gpu
from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError, SpecError, combine_errors
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet, first_lease
from dlctl.hosts.host import Host
from dlctl.launch.gpu_queue.request import choose_gpus
from dlctl.signals import Interrupts
from dlctl.spec.placement.api import place_tasks, resolve_min_workers
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.roles import hosts_on_gpus, run_hosts
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.units import format_size, pluralize

Gpus = dict[str, list[str]]
"""Some GPUs, as the device names on each host."""


class GpuPool:
    """Short-lived agents on a run's hosts, which start no task. Close it to end them."""

    def __init__(
        self, config: AnyConfig, requirements: HostRequirements, connector: Connector
    ) -> None:
        lease = first_lease()
        lease["reconnect"] = 1  # a place in the queue ends with its launcher
        self.fleet = Fleet(run_hosts(config), requirements, connector, Interrupts(), lease=lease)
        self.fleet.safe_to_delete = set(self.fleet.hosts)
        self.config = config
        self.gpus: dict[str, dict[str, Gpu]] = {}
        """The usable GPUs of each host that answered, by their device names."""
        self.errors: list[DlctlError] = []
        """Why the other hosts did not."""

    def probe(self) -> None:
        """Find each host's GPUs. Of two names for one machine, only the first gets them."""
        self.fleet.allocate()
        probed, self.errors = self.fleet.try_each(self.connect)
        seen: set[str] = set()
        for name in probed:
            host = self.fleet.hosts[name]
            listed, resources = host.settings.devices, host.resources
            unusable = resources.unusable if host.keeps_torch else {}
            self.gpus[name] = {
                device: gpu
                for device, gpu in host.gpu_report.gpus.items()
                if device not in unusable and gpu.uuid not in seen
                if name in hosts_on_gpus(self.config) and (not listed or device in listed)
            }
            seen |= {gpu.uuid for gpu in self.gpus[name].values()}

    def connect(self, host: Host) -> None:
        self.fleet.connect(host)
        host.probe()

    def close(self) -> None:
        self.fleet.close()

    def size_of(self, host: str, device: str) -> float:
        declared = self.fleet.hosts[host].settings.device_memory
        return declared or self.gpus[host][device].total_bytes or float("inf")

    def at_least(self, size: float) -> Gpus:
        """Return the GPUs that have this much memory."""
        return {
            host: [device for device in gpus if self.size_of(host, device) >= size]
            for host, gpus in self.gpus.items()
        }

    @property
    def sizes(self) -> list[float]:
        """The GPUs' sizes, each once and the largest first."""
        sizes = {self.size_of(host, gpu) for host, gpus in self.gpus.items() for gpu in gpus}
        return sorted(sizes, reverse=True)

    def choose(self, among: Gpus, count: int) -> Gpus | None:
        config, evenly = self.config, False
        if isinstance(config, RunConfig) and config.sharding.over != "none":
            evenly = config.sharding.over == "host" or config.strategy.traits.syncs_in_rounds
        return choose_gpus(among, count, evenly=evenly)

    def largest(self, count: int) -> Gpus:
        """Return the best that `--gpus` could get, or raise if the cluster has too few."""
        for size in self.sizes:
            if chosen := self.choose(self.at_least(size), count):
                return chosen
        if self.errors:
            raise combine_errors(self.errors)
        counts = {host: len(gpus) for host, gpus in self.gpus.items()}
        for host in (self.fleet.hosts[name] for name in counts if not counts[name]):
            if cause := host.resources.gpu_error:
                raise HostError(f"{host.name}: {cause[0]}", *cause[1:], host=host.name)
        each = ", ".join(f"{n} on {host}" for host, n in list(counts.items())[:8] if n)
        total = sum(counts.values())
        has = pluralize(total, "usable GPU") + (f" ({each})" if each else "")
        if total >= count:
            has += ", and sharding needs the same number on each host"
        hint = (
            "ask for fewer, or name more hosts with --hosts"
            if total
            else "name GPU hosts with --hosts"
        )
        raise SpecError(f"--gpus {count}: the cluster has {has}", hint)

    def place_if_idle(self, config: AnyConfig, only: Gpus | None = None) -> Placement:
        """Place the tasks as if no one else were using the hosts' GPUs, or `only` these."""
        if missing := run_hosts(config).keys() - self.gpus.keys():
            raise combine_errors(
                [each for each in self.errors if each.host in missing] or self.errors
            )
        idle = {name: self._idle(name, (only or {}).get(name, ())) for name in run_hosts(config)}
        resolve_min_workers(config, idle)
        return place_tasks(config, idle)

    def describe(self, counts: Counter[str], required_bytes: int) -> str:
        """Say what a run needs: so many GPUs on these hosts, or on any if the host is empty."""
        parts = [
            pluralize(n, "GPU") + (f" on {host}" if host else "") for host, n in counts.items()
        ]
        has_smaller_gpus = any(size < required_bytes for size in self.sizes)
        return ", ".join(parts) + (
            f" of at least {format_size(required_bytes)}" if has_smaller_gpus else ""
        )

    def _idle(self, name: str, reserved: Collection[str]) -> Resources:
        host = self.fleet.hosts[name]
        unusable = host.resources.unusable if host.keeps_torch else {}
        gpus = {d: gpu for d, gpu in host.gpu_report.gpus.items() if d not in unusable}
        return dataclasses.replace(
            host.resources,
            gpus={device: gpu.total_bytes for device, gpu in gpus.items()},
            uuids={device: gpu.uuid for device, gpu in gpus.items()},
            gpu_error=() if gpus else host.resources.gpu_error,
            claimed=(),
            busy=(),
            reserved=list(reserved),
        )
