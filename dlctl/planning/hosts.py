"""Gets hosts ready for the trials of `dlctl plan`, and leaves out those that cannot be used."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.addresses import find_addresses, measure_link_speeds
from dlctl.hosts.checks import check_gpus
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.provision import Provisioner
from dlctl.launch.run_inputs import RunInputs
from dlctl.protocol.gpu_usage import ReadGpuUsage
from dlctl.spec.placement.resources import TRAIN_ON_CPU_HINT, gpus_for
from dlctl.spec.placement.roles import hosts_on_gpus
from dlctl.spec.run.config import RunConfig


class PlanProvisioner(Provisioner):
    """Provisions the hosts that answer, and claims all of their free GPUs.

    `check_memory` is called with the hosts ready, but before a model's weights are sent to them.
    """

    def __init__(
        self,
        fleet: Fleet,
        config: RunConfig,
        inputs: RunInputs,
        checks: Future[object],
        check_memory: Callable[[], None],
        on_progress: Callable[[str], None],
    ) -> None:
        super().__init__(
            fleet,
            inputs.code_manifest,
            inputs.model,
            gpu_hosts=hosts_on_gpus(config),
            cpu_hint=TRAIN_ON_CPU_HINT,
            distributed=True,
            on_progress=on_progress,
        )
        self.left_out: dict[str, str] = {}
        self.addresses: dict[str, str] = {}
        self.can_reach_each_other = True
        self._checks, self._check_memory = checks, check_memory

    def connect_and_probe(self) -> None:
        def connect(host: Host) -> None:
            self.connect_and_probe_host(host)
            check_gpus([host], self.gpu_hosts, TRAIN_ON_CPU_HINT)

        self._report_progress("connecting")
        _, errors = self.fleet.try_each(connect)
        self.fleet.result_of(self._checks)
        self._leave_out(errors)
        self._report_progress("shipping code")

    def place_tasks(self) -> None:
        """Choose the free GPUs. If any host has GPUs, the hosts without a free one are left out."""
        seen: set[tuple[str, str]] = set()
        free: dict[str, list[str]] = {}
        for host in (host for host in self.hosts if host.name in self.gpu_hosts):
            resources = host.resources
            if usable := gpus_for(host.settings, resources):
                unseen = [gpu for gpu in usable if resources.gpu_id(gpu) not in seen]
                seen |= set(map(resources.gpu_id, usable))
                usage = host.client.call(ReadGpuUsage(variables=host.variables))
                taken = {*resources.claimed, *(gpu["device"] for gpu in usage if gpu["is_busy"])}
                host.reserved_gpus = free[host.name] = [gpu for gpu in unseen if gpu not in taken]
        if free:
            self._leave_out([_no_free_gpu(h.name) for h in self.hosts if not free.get(h.name)])
        self.gpus = {name: gpus for name, gpus in free.items() if gpus}
        self._find_addresses()

    def check_memory(self) -> None:
        self._report_progress("checking memory")
        self._check_memory()

    def measure_links(self) -> dict[tuple[str, str], float]:
        """Return the bytes a second from each host to the next."""
        if not self.can_reach_each_other:
            return {}
        addresses = {host: self.addresses[host.name] for host in self.hosts}
        return self.fleet.result_of(run_in_thread(measure_link_speeds, addresses))

    def _find_addresses(self) -> None:
        try:
            self.addresses = self.fleet.result_of(run_in_thread(find_addresses, self.hosts))
        except HostError as error:
            self.can_reach_each_other = False
            self.warnings.append(f"only single hosts were tried: {error.message}")
            self.addresses = self.for_each(lambda host: find_addresses([host])[host.name])

    def _leave_out(self, errors: list[DlctlError]) -> None:
        for error in errors:
            if not error.host:
                raise error
            self.left_out[error.host] = error.message
        self.hosts = [host for host in self.hosts if host.name not in self.left_out]
        if not self.hosts:
            raise combine_errors(errors)


def _no_free_gpu(host: str) -> HostError:
    hint = f"`dlctl ps --hosts {host}` shows who is using its GPUs"
    return HostError(f"{host} has no free GPU", hint, TRAIN_ON_CPU_HINT, host=host)
