"""From a run file to hosts that are ready to start its tasks."""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.addresses import find_addresses
from dlctl.hosts.checks import check_gpus, host_warnings, rocm_warnings
from dlctl.hosts.environment.install import check_installable, install
from dlctl.hosts.environment.torch_selection import check_builds_match, choose_torch
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.remote_call import call_on_host
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_provisioner import RunProvisioner
from dlctl.memory.precheck import MemoryCheck, MemoryCheckResult
from dlctl.records.event_writer import EventWriter
from dlctl.signals import POLL_SECONDS, Interrupts
from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.placement.api import place_tasks
from dlctl.spec.placement.resources import CPU_HINT, TRAIN_ON_CPU_HINT
from dlctl.spec.placement.roles import AnyConfig, hosts_on_gpus, nproc_per_node, run_tasks
from dlctl.spec.run.config import RunConfig

_CHECK_PATIENCE_SECONDS = 10


def prepare_cluster(
    config: AnyConfig,
    supplies: RunProvisioner,
    copying: Future[Any],
    checking: Future[None],
    gate: MemoryCheck | None,
    fleet: Fleet,
    recorder: EventWriter,
    interrupts: Interrupts,
) -> PreparedCluster:
    """`copying` is the project on its way into the run folder.

    `checking` is the check of the factories' arguments, which passes before anything is shipped.
    """
    if not nproc_per_node(config):  # or the number of workers is not known yet
        supplies.begin_export()
    recorder.record("phase", phase="connecting")
    try:
        addresses = _reach_hosts(fleet, run_tasks(config), interrupts)
    except HostError:
        # A wrong setting is told first, unless the check takes long.
        deadline = time.monotonic() + _CHECK_PATIENCE_SECONDS
        while not (checking.done() or interrupts.error) and time.monotonic() < deadline:
            wait([checking], POLL_SECONDS)
        if checking.done():
            checking.result()
        raise
    finally:
        copying.exception()  # or it would write on while the folder is discarded
    copying.result()
    interrupts.result_of(checking)

    hosts, on_gpus = list(fleet.hosts.values()), hosts_on_gpus(config)
    check_gpus(hosts, on_gpus, TRAIN_ON_CPU_HINT if isinstance(config, RunConfig) else CPU_HINT)
    choose_torch(hosts, on_gpus)  # it refuses before the project is shipped

    recorder.record("phase", phase="shipping code")
    shipped = fleet.for_each(supplies.ship_code)
    warnings = furnish(fleet, lambda line: recorder.record("phase", phase=line), on_gpus)
    placement = place_tasks(config, {name: host.resources for name, host in fleet.hosts.items()})
    if isinstance(config, RunConfig):
        warnings += rocm_warnings(hosts, on_gpus)
        fleet.for_each(lambda host: supplies.ship_outputs(host, placement))
    if earlier := recorder.state.launches[:-1]:  # outputs that were never fetched are the newer
        ended = recorder.state.ended_launches
        fleet.for_each(lambda host: host.adopt_checkpoints(earlier, ended))
    fleet.for_each(lambda host: host.claim_gpus(placement.gpus_of(host.name)))
    for name, host in fleet.hosts.items():
        facts = {key: host.facts[key] for key in ("python", "python_version", "torch")}
        facts |= {"address": addresses[name], "resources": dataclasses.asdict(host.resources)}
        recorder.record("host", host=name, shipped_bytes=shipped[name], **facts)
    for name, offset in fleet.for_each(Host.clock_offset).items():
        recorder.record("clock", host=name, offset=offset)

    verdict = MemoryCheckResult(report=None, warnings=[], config=config)
    if gate:
        recorder.record("phase", phase="checking memory")
        first = fleet.hosts[placement.tasks[0].host]
        on_host, host_torch = functools.partial(call_on_host, first), first.facts["torch"]
        verdict = interrupts.result_of(run_in_thread(gate.run, placement, on_host, host_torch))
    for warning in [*warnings, *placement.warnings, *verdict.warnings]:
        recorder.record("warning", text=warning)
    if verdict.report:
        report = verdict.report.to_json()
        recorder.record("memory", report={key: report[key] for key in report if key != "layers"})

    if isinstance(config, RunConfig) and config.data.delivery == "export":
        recorder.record("phase", phase="exporting and shipping data")
        for event in fleet.for_each(lambda host: supplies.ship_data(host, placement)).values():
            if event:
                recorder.write(event)
        supplies.end_export(recorder.state.exported_digest)

    recorder.record("phase", phase="starting")
    fleet.for_each(Host.wait_for_forkserver)
    return PreparedCluster.from_state(verdict.config, recorder.state)


def furnish(
    fleet: Fleet,
    say: Callable[[str], None],
    on_gpus: Collection[str] | None = None,
    *,
    distributed: bool = True,
) -> list[str]:
    """Installs what hosts lack, once they have the project. Returns warnings.

    `on_gpus` names the hosts that are to use their GPUs, if that is known. Nothing is installed
    unless there is a torch that suits those.
    """
    hosts, saying = list(fleet.hosts.values()), threading.Lock()
    lacking = [host for host in hosts if host.requirements.missing(host.facts)]
    torch = choose_torch(hosts, on_gpus, distributed=distributed)

    def say_in_turn(line: str) -> None:
        with saying:
            if not fleet.closed.is_set():
                say(line)

    def build(host: Host) -> None:
        install(host, torch, say_in_turn)
        host.start_forkserver()

    fleet.for_each(build, lacking)
    builds = {host.name: host.torch_build for host in hosts}
    warnings = check_builds_match(hosts, builds, on_gpus, distributed=distributed)
    return [*warnings, *(warning for host in hosts for warning in host_warnings(host))]


def greet(fleet: Fleet, host: Host) -> Host:
    fleet.connect(host)
    host.probe()
    check_installable(host)
    if not host.requirements.missing(host.facts):
        host.start_forkserver()
    return host


def reserve_ports(host: Host, address: str, ports: Mapping[str, int | None]) -> dict[str, Address]:
    """Where each of these will listen. Ports that the spec names are taken first."""
    return {
        name: Address(address, host.reserve_port(name, address, ports[name]))
        for name in sorted(ports, key=lambda name: ports[name] is None)
    }


def _reach_hosts(
    fleet: Fleet, tasks: Mapping[TaskName, Address], interrupts: Interrupts
) -> dict[str, str]:
    """Goes on past a bad host with the others, so that one error names them all."""
    ports: dict[str, dict[str, int | None]] = defaultdict(dict)
    for name, address in tasks.items():
        ports[address.host][str(name)] = address.port
    fit, errors = fleet.try_each(functools.partial(greet, fleet))
    addresses: dict[str, str] = {}
    try:
        addresses = interrupts.result_of(run_in_thread(find_addresses, list(fit.values())))
    except DlctlError as error:
        if error is interrupts.error:
            raise
        errors.append(error)
    _, busy = fleet.try_each(
        lambda host: reserve_ports(host, addresses[host.name], ports[host.name]),
        [fit[name] for name in addresses],
    )
    if errors or busy:
        raise combine_errors(errors + busy)
    return addresses
