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

from dlctl.errors import DlctlError, HostError, together
from dlctl.hosts.addresses import find_addresses
from dlctl.hosts.errand import run_errand
from dlctl.hosts.host import Host
from dlctl.hosts.installing import check_installable, install
from dlctl.hosts.torch_choice import check_builds_match, choose_torch
from dlctl.launch.fleet import Fleet
from dlctl.launch.host_checks import check_gpus, host_warnings, rocm_warnings
from dlctl.launch.interrupts import POLL_SECONDS, Interrupts
from dlctl.launch.memory_gate import MemoryGate, Verdict
from dlctl.launch.site import Site
from dlctl.launch.supplies import Supplies
from dlctl.records.recorder import Recorder
from dlctl.spec.address import Address, TaskName
from dlctl.spec.kinds import place_any
from dlctl.spec.resources import CPU_HINT, TRAIN_ON_CPU_HINT
from dlctl.spec.roles import AnyConfig, hosts_on_gpus, nproc_of, run_tasks
from dlctl.spec.run import RunConfig
from dlctl.transport.background import in_background

_CHECK_PATIENCE_SECONDS = 10


def prepare(
    config: AnyConfig,
    supplies: Supplies,
    copying: Future[Any],
    checking: Future[None],
    gate: MemoryGate | None,
    fleet: Fleet,
    recorder: Recorder,
    interrupts: Interrupts,
) -> Site:
    """`copying` is the project on its way into the run folder.

    `checking` is the check of the factories' arguments, which passes before anything is shipped.
    """
    if not nproc_of(config):  # or the number of workers is not known yet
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
    shipped = fleet.each(supplies.ship_code)
    warnings = furnish(fleet, lambda line: recorder.record("phase", phase=line), on_gpus)
    placement = place_any(config, {name: host.resources for name, host in fleet.hosts.items()})
    if isinstance(config, RunConfig):
        warnings += rocm_warnings(hosts, on_gpus)
        fleet.each(lambda host: supplies.ship_outputs(host, placement))
    if earlier := recorder.state.launches[:-1]:  # outputs that were never fetched are the newer
        ended = recorder.state.ended_launches
        fleet.each(lambda host: host.inherit(earlier, ended))
    fleet.each(lambda host: host.claim_gpus(placement.gpus_of(host.name)))
    for name, host in fleet.hosts.items():
        facts = {key: host.facts[key] for key in ("python", "python_version", "torch")}
        facts |= {"address": addresses[name], "resources": dataclasses.asdict(host.resources)}
        recorder.record("host", host=name, shipped_bytes=shipped[name], **facts)
    for name, offset in fleet.each(Host.clock_offset).items():
        recorder.record("clock", host=name, offset=offset)

    verdict = Verdict(report=None, warnings=[], config=config)
    if gate:
        recorder.record("phase", phase="checking memory")
        first = fleet.hosts[placement.tasks[0].host]
        on_host, host_torch = functools.partial(run_errand, first), first.facts["torch"]
        verdict = interrupts.result_of(in_background(gate.judge, placement, on_host, host_torch))
    for warning in [*warnings, *placement.warnings, *verdict.warnings]:
        recorder.record("warning", text=warning)
    if verdict.report:
        report = verdict.report.to_json()
        recorder.record("memory", report={key: report[key] for key in report if key != "layers"})

    if isinstance(config, RunConfig) and config.data.delivery == "export":
        recorder.record("phase", phase="exporting and shipping data")
        for event in fleet.each(lambda host: supplies.ship_data(host, placement)).values():
            if event:
                recorder.pass_on(event)
        supplies.end_export(recorder.state.exported)

    recorder.record("phase", phase="starting")
    fleet.each(Host.wait_until_warm)
    return Site.recorded(verdict.config, recorder.state)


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
    lacking = [host for host in hosts if host.outfit.lacking(host.facts)]
    torch = choose_torch(hosts, on_gpus, distributed=distributed)

    def say_in_turn(line: str) -> None:
        with saying:
            if not fleet.closed.is_set():
                say(line)

    def build(host: Host) -> None:
        install(host, torch, say_in_turn)
        host.begin_warming()

    fleet.each(build, lacking)
    builds = {host.name: host.torch_build for host in hosts}
    warnings = check_builds_match(hosts, builds, on_gpus, distributed=distributed)
    return [*warnings, *(warning for host in hosts for warning in host_warnings(host))]


def greet(fleet: Fleet, host: Host) -> Host:
    fleet.connect(host)
    host.probe()
    check_installable(host)
    if not host.outfit.lacking(host.facts):
        host.begin_warming()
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
    fit, errors = fleet.attempt(functools.partial(greet, fleet))
    addresses: dict[str, str] = {}
    try:
        addresses = interrupts.result_of(in_background(find_addresses, list(fit.values())))
    except DlctlError as error:
        if error is interrupts.error:
            raise
        errors.append(error)
    _, busy = fleet.attempt(
        lambda host: reserve_ports(host, addresses[host.name], ports[host.name]),
        [fit[name] for name in addresses],
    )
    if errors or busy:
        raise together(errors + busy)
    return addresses
