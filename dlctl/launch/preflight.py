"""Provisions the hosts of a training run, and records each step in the run's events.

hosts/provision.py has the list of steps. This file has what training adds to them.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from typing import Any

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.addresses import find_addresses, reserve_ports
from dlctl.hosts.checks import rocm_warnings
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.provision import Provisioner
from dlctl.hosts.remote_call import call_on_host
from dlctl.launch.fine_tuning import Inspection
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.script_memory import ScriptMemoryCheck
from dlctl.memory.precheck import MemoryCheck, MemoryCheckResult
from dlctl.protocol import rpc
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.events import HostEvent
from dlctl.records.event_writer import EventWriter
from dlctl.signals import POLL_SECONDS, Interrupts
from dlctl.spec.placement.api import place_tasks
from dlctl.spec.placement.resources import CPU_HINT, TRAIN_ON_CPU_HINT
from dlctl.spec.placement.roles import hosts_on_gpus, nproc_per_node, run_tasks
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.run.sharding import check_torch_can_shard

AnyMemoryCheck = MemoryCheck | ScriptMemoryCheck

_ARGUMENT_CHECK_WAIT_SECONDS = 10


def prepare_cluster(
    config: AnyConfig,
    inputs: RunInputs,
    project_copy: Future[Any],
    argument_check: Future[Inspection | None],
    memory_check: AnyMemoryCheck | None,
    fleet: Fleet,
    events: EventWriter,
    interrupts: Interrupts,
) -> PreparedCluster:
    """Get all hosts ready to start the run's tasks, or raise before any task has started.

    Two jobs run in the background while the hosts connect, and must succeed before the project is
    shipped. `project_copy` copies the project into the run folder, and `argument_check` checks the
    arguments of the run file's factories, and a pretrained run's data.
    """
    if not nproc_per_node(config):  # with it, the number of workers is not known yet
        inputs.start_export()
    provisioner = _TrainingProvisioner(
        config, inputs, project_copy, argument_check, memory_check, fleet, events, interrupts
    )
    try:
        provisioner.provision()
    finally:
        wait([project_copy])  # or it would still be writing while the run folder is discarded
    return PreparedCluster.from_state(provisioner.config, events.state)


class _TrainingProvisioner(Provisioner):
    """Adds addresses, ports, resuming, the memory check and data to the provisioning steps."""

    _addresses: dict[str, str]
    _inspection: Inspection | None
    _placement: Placement

    def __init__(
        self,
        config: AnyConfig,
        inputs: RunInputs,
        project_copy: Future[Any],
        argument_check: Future[Inspection | None],
        memory_check: AnyMemoryCheck | None,
        fleet: Fleet,
        events: EventWriter,
        interrupts: Interrupts,
    ) -> None:
        super().__init__(
            fleet,
            inputs.code_manifest,
            inputs.model,
            gpu_hosts=hosts_on_gpus(config),
            cpu_hint=TRAIN_ON_CPU_HINT if isinstance(config, RunConfig) else CPU_HINT,
            distributed=True,
            on_progress=self._record_phase,
        )
        self.config = config
        """The run's settings. The memory check fills in those that were `auto`."""
        self._inputs, self._memory_check = inputs, memory_check
        self._project_copy, self._argument_check = project_copy, argument_check
        self._events, self._interrupts = events, interrupts

    def allocate_hosts(self) -> None:
        self._record_phase("connecting")
        super().allocate_hosts()

    def connect_and_probe(self) -> None:
        try:
            self._connect_and_reserve_ports()
        except HostError:
            self._raise_argument_error()
            raise
        self._project_copy.result()
        if self._inputs.model:
            self._record_phase("reading the data")
        self._inspection = self._interrupts.result_of(self._argument_check)
        if self._inspection and self._inspection.preview:
            self._events.write({"type": "preview", "preview": self._inspection.preview})

    def ship_code(self) -> None:
        self._record_phase("shipping code")
        super().ship_code()

    def place_tasks(self) -> None:
        resources = {host.name: host.resources for host in self.hosts}
        self._placement = place_tasks(self.config, resources)
        self.gpus = {name: self._placement.gpus_of(name) for name in resources}
        if isinstance(self.config, RunConfig):
            self.warnings += rocm_warnings(self.hosts, self.gpu_hosts)
        self.warnings += self._placement.warnings

    def restore_earlier_launches(self) -> None:
        if isinstance(self.config, RunConfig):
            self.for_each(lambda host: self._inputs.ship_outputs(host, self._placement))
        # This comes second, as outputs that were never fetched are newer than the run folder's.
        state = self._events.state
        if earlier := state.launches[:-1]:
            self.for_each(lambda host: host.adopt_checkpoints(earlier, state.ended_launches))
            # The hosts may have started generations that the launcher never heard of.
            listings = self.for_each(lambda host: host.client.call(rpc.ListCheckpoints()))
            names = (CheckpointId.parse(name) for each in listings.values() for name in each)
            state.generation = max([state.generation, *(n.generation for n in names if n)])

    def report_hosts(self) -> None:
        for host in self.hosts:
            event = HostEvent(
                type="host",
                host=host.name,
                shipped_bytes=self.shipped_bytes[host.name],
                python=host.facts["python"],
                python_version=host.facts["python_version"],
                torch=host.facts["torch"],
                address=self._addresses[host.name],
                resources=dataclasses.asdict(host.resources),
            )
            self._events.write(event)
        for name, offset in self.for_each(Host.clock_offset).items():
            self._events.write({"type": "clock", "host": name, "offset": offset})

    def check_memory(self) -> None:
        result = MemoryCheckResult(report=None, warnings=[], config=self.config)
        if self._memory_check:
            self._record_phase("checking memory")
            host = self.fleet.hosts[self._placement.tasks[0].host]
            on_host = functools.partial(call_on_host, host)
            result = self._interrupts.result_of(
                run_in_thread(self._memory_check.run, self._placement, on_host, host.facts["torch"])
            )
        result.resolve_sharding(self._placement)
        self.config = (
            self._inspection.apply_to(result.config) if self._inspection else result.config
        )
        workers = self._placement.worker_hosts
        if isinstance(self.config, RunConfig) and self.config.sharding.replicas(workers):
            for name in dict.fromkeys(workers):
                check_torch_can_shard(self.fleet.hosts[name].facts["torch"] or "", name)
        for warning in [*self.warnings, *result.warnings]:
            self._events.write({"type": "warning", "text": warning})
        if result.report:
            report = {
                key: value for key, value in result.report.to_json().items() if key != "layers"
            }
            self._events.write({"type": "memory", "report": report})

    def ship_data(self) -> None:
        if not (isinstance(self.config, RunConfig) and self.config.data.delivery == "export"):
            return
        self._record_phase("exporting and shipping data")
        shipped = self.for_each(lambda host: self._inputs.ship_data(host, self._placement))
        for event in filter(None, shipped.values()):
            self._events.write(event)
        self._inputs.finish_export(self._events.state.exported_digest)

    def wait_for_forkservers(self) -> None:
        self._record_phase("starting")
        super().wait_for_forkservers()

    def _connect_and_reserve_ports(self) -> None:
        """Carry on with the other hosts after one fails, so that one error names all bad hosts."""
        ports: dict[str, dict[str, int | None]] = defaultdict(dict)
        for task, address in run_tasks(self.config).items():
            ports[address.host][str(task)] = address.port

        probed, errors = self.fleet.try_each(self.connect_and_probe_host)
        hosts = [self.fleet.hosts[name] for name in probed]
        self._addresses = {}
        try:
            self._addresses = self._interrupts.result_of(run_in_thread(find_addresses, hosts))
        except DlctlError as error:
            if error is self._interrupts.error:
                raise
            errors.append(error)
        _, port_errors = self.fleet.try_each(
            lambda host: reserve_ports(host, self._addresses[host.name], ports[host.name]),
            [self.fleet.hosts[name] for name in self._addresses],
        )
        if errors or port_errors:
            raise combine_errors(errors + port_errors)

    def _raise_argument_error(self) -> None:
        """Report a wrong setting in place of a bad host, unless the argument check takes long."""
        check, deadline = self._argument_check, time.monotonic() + _ARGUMENT_CHECK_WAIT_SECONDS
        while not (check.done() or self._interrupts.error) and time.monotonic() < deadline:
            wait([check], POLL_SECONDS)
        if check.done():
            check.result()

    def _record_phase(self, phase: str) -> None:
        self._events.write({"type": "phase", "phase": phase})
