"""Provisioning: the steps that take hosts from names in a cluster spec to ready to start tasks.

`Provisioner.provision` lists the steps. Training (launch/preflight.py), serving
(serving/preflight.py) and a host that rejoins (`Reprovisioner`) all run that one list. `cluster
check` and `clean` need only its first two steps, and get them from `connected_fleet`.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from dlctl.agent.probe.torch_builds import base_version
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, SpecError
from dlctl.hosts.checks import check_gpus, host_warnings
from dlctl.hosts.environment.install import check_installable, install
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.environment.torch_selection import check_builds_match, choose_torch
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.gpu_claims import claim_all_or_none
from dlctl.hosts.host import Host
from dlctl.hosts.pretrained import PretrainedFiles
from dlctl.hosts.sync.manifest import LazyManifest, dlctl_manifest
from dlctl.protocol.paths import CODE
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.placement.resources import CPU_HINT

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Provisioner:
    """Gets a fleet's hosts ready to start tasks. A subclass fills in the steps that it needs.

    `code` is the project to ship, and `model` any pretrained model. `gpu_hosts` names the hosts
    that must be able to use their GPUs, and `cpu_hint` tells the user how to do without them.
    `distributed` says whether the tasks use torch.distributed, for which the hosts' builds of torch
    must match.
    """

    _skips_queue = False

    def __init__(
        self,
        fleet: Fleet,
        code: LazyManifest | None = None,
        model: PretrainedFiles | None = None,
        *,
        gpu_hosts: Collection[str] = (),
        cpu_hint: str = CPU_HINT,
        distributed: bool = False,
        on_progress: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.fleet = fleet
        self.hosts = list(fleet.hosts.values())
        self.gpu_hosts = gpu_hosts
        self.torch_version: str | None = None
        """The version to install on hosts that need a torch. `check_hosts` chooses it."""
        self.gpus: Mapping[str, Sequence[str]] = {}
        """The GPUs to claim on each host. `place_tasks` chooses them."""
        self.shipped_bytes: dict[str, int] = {}
        self.warnings: list[str] = []
        self._model = model
        self._code, self._cpu_hint, self._distributed = code, cpu_hint, distributed
        self._on_progress, self._progress_lock = on_progress, threading.Lock()

    def provision(self) -> None:
        """Run the steps. Each finishes on all hosts before the next begins."""
        steps = (
            self.allocate_hosts,
            self.connect_and_probe,
            self.check_hosts,
            self.ship_code,
            self.install_packages,
            self.place_tasks,
            self.restore_earlier_launches,
            self.claim_gpus,
            self.report_hosts,
            self.check_memory,
            self.ship_weights,
            self.ship_data,
            self.wait_for_forkservers,
        )
        for step in steps:
            started = time.monotonic()
            step()
            logger.debug("step %s took %.2f s", step.__name__, time.monotonic() - started)

    def allocate_hosts(self) -> None:
        """Get the hosts from their backends."""
        self.fleet.allocate()

    def connect_and_probe(self) -> None:
        """Start an agent on each host, and find out what the host has."""
        self.for_each(self.connect_and_probe_host)

    def check_hosts(self) -> None:
        """Refuse hosts whose GPUs or torch cannot do the job, before they get the project."""
        check_gpus(self.hosts, self.gpu_hosts, self._cpu_hint)
        self.torch_version = choose_torch(self.hosts, self.gpu_hosts, distributed=self._distributed)

    def ship_code(self) -> None:
        """Copy the project to each host. This precedes installing, as it may hold packages."""
        if code := self._code:
            self.shipped_bytes = self.for_each(lambda host: code.get().ship(host.client, CODE))
        if self._model:
            self.for_each(self._model.ship_config)

    def install_packages(self) -> None:
        """Install what each host lacks, and check that the resulting torch builds match."""

        def install_on(host: Host) -> None:
            if host.missing_packages:
                install(host, self.torch_version, self._report_progress)
                host.start_forkserver()

        self.for_each(install_on)
        builds = {host.name: host.torch_build for host in self.hosts}
        self.warnings += check_builds_match(
            self.hosts, builds, self.gpu_hosts, distributed=self._distributed
        )
        self.warnings += [warning for host in self.hosts for warning in host_warnings(host)]

    def place_tasks(self) -> None:
        """Give each task a device, and set `gpus`."""

    def restore_earlier_launches(self) -> None:
        """Give a resumed run its files back, and end any earlier agent that holds its GPUs."""

    def claim_gpus(self) -> None:
        """Claim all of `gpus`, or none."""
        claims = {host: self.gpus.get(host.name, ()) for host in self.hosts}
        claim_all_or_none(claims, self.for_each, skips_queue=self._skips_queue)

    def report_hosts(self) -> None:
        """Tell the user, or the run's record, what was found on the hosts."""

    def check_memory(self) -> None:
        """Refuse a job that does not fit in its devices' memory."""

    def ship_weights(self) -> None:
        """Get a pretrained model's weights onto the hosts, now that the model is known to fit."""
        if (model := self._model) and model.needs_weights:
            self._report_progress("getting the model's weights")
            self.for_each(lambda host: model.ship_weights(host, self._report_progress))

    def ship_data(self) -> None:
        """Copy to the hosts the data that only the launcher has."""

    def wait_for_forkservers(self) -> None:
        """Wait until every host has imported torch."""
        self.for_each(Host.wait_for_forkserver)

    def connect_and_probe_host(self, host: Host) -> None:
        self.fleet.connect(host)
        run_in_thread(dlctl_manifest)  # hashed while the host is probed
        host.probe()
        check_installable(host)
        if not host.missing_packages:  # torch is imported while the later steps run
            host.start_forkserver()

    def for_each(self, work: Callable[[Host], Result]) -> dict[str, Result]:
        return self.fleet.for_each(work, self.hosts)

    def _report_progress(self, line: str) -> None:
        with self._progress_lock:
            if not self.fleet.closed.is_set():
                self._on_progress(line)


class Reprovisioner(Provisioner):
    """Provisions one host again after it has lost its agent, with the torch that it had before."""

    _skips_queue = True  # a waiter may need this run's other GPUs too, and would block it for ever

    def __init__(
        self,
        fleet: Fleet,
        host: Host,
        code: LazyManifest | None = None,
        model: PretrainedFiles | None = None,
        *,
        torch_version: str | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        super().__init__(fleet, code, model)
        self.host, self.hosts = host, [host]
        self.torch_version = torch_version and base_version(torch_version)
        self.gpus = {host.name: gpus}

    def allocate_hosts(self) -> None:
        """Do nothing, as the host is still allocated."""

    def check_hosts(self) -> None:
        """Do nothing, as torch has been chosen, and `claim_gpus` notices a missing GPU."""

    def for_each(self, work: Callable[[Host], Result]) -> dict[str, Result]:
        # A signal must not interrupt this: a run that is stopping needs the host's checkpoints.
        return {self.host.name: work(self.host)}


@contextlib.contextmanager
def connected_fleet(
    cluster: ClusterConfig, connector: Connector, work: Callable[[Host], Result]
) -> Iterator[tuple[Fleet, dict[str, Result], list[DlctlError]]]:
    """Start an agent on each host, and call `work` there, for a command that starts no task.

    A host that fails does not stop the others. The block gets the fleet, the results by host, and
    the errors. The agents end with the block.
    """

    if cluster.takes_any_nodes:
        raise SpecError("the cluster has `slurm` settings, and no hosts", "name hosts with --hosts")

    def connect_and_work(host: Host) -> Result:
        fleet.connect(host)
        return work(host)

    with Interrupts() as interrupts:
        fleet = Fleet(cluster.host_settings(), HostRequirements(), connector, interrupts)
        with contextlib.closing(fleet):
            fleet.allocate()
            yield fleet, *fleet.try_each(connect_and_work)
