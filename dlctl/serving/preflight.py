"""From a run folder to hosts that are ready to start its replicas, and are known to have room."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from dlctl.backends.connector import Connector
from dlctl.errors import DoesNotFitError, HostError, SpecError
from dlctl.hosts.checks import check_gpus
from dlctl.hosts.environment.torch_selection import choose_torch
from dlctl.hosts.gpu_claims import LocalGpus, gpus_to_claim
from dlctl.hosts.host import Host
from dlctl.hosts.remote_call import call_on_host
from dlctl.hosts.run_requirements import requirements_for
from dlctl.hosts.sync.manifest import files_in
from dlctl.launch.preflight import furnish, greet
from dlctl.launch.run_provisioner import RunProvisioner
from dlctl.memory.precheck import MemoryCheck
from dlctl.memory.report import MemoryReport
from dlctl.records.folder import RunFolder
from dlctl.serving.placement import CPU_HINT, hosts_on_gpus, local_cluster, place_replicas
from dlctl.serving.replicas.base import ReplicaLauncher
from dlctl.serving.replicas.remote import PRELOAD_MODULES, RemoteLauncher, serving_fleet
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.update_code import check_served_factories, take_serving_settings
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.load.spec_file import CliOverrides, build_spec_file
from dlctl.spec.parse.document import read_document
from dlctl.spec.placement.roles import worker_jobs
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.config import RunConfig

_OF_TRAINING = ("cluster", "strategy", "cache", "recovery")
_SETTABLE = ("name", "example", "predict", "environment", "model", "cluster")


class ServeReporter(Protocol):
    def info(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def print_output(self, task: str, text: str) -> None: ...

    def show_memory(self, report: MemoryReport) -> None: ...


class PreparedReplicas(NamedTuple):
    slots: Sequence[PlacedTask]
    make_launcher: Callable[[], ReplicaLauncher]
    """To be called in the event loop."""


def load_served_run(
    folder: RunFolder,
    changes: CliOverrides,
    settings: InferenceSettings,
    present: Path | None = None,
) -> RunFile:
    """Load the run's settings, with the replicas as its cluster and the batch limit as its size.

    `present` is the project's run file, if the project's code is to be served.
    """
    document = read_document(folder.run_file)
    if "script" in document.data:
        hint = "only a run file tells dlctl how to build the model; or use dlctl.ParallelInference"
        raise SpecError(f"{folder.path.name} is a script's run, which cannot be served", hint)
    for text in changes.overrides:
        if not text.startswith((*_SETTABLE, "training.precision")):
            hint = f"those that do are {', '.join(_SETTABLE)} and training.precision"
            raise SpecError(f"--set {text}: has no effect on serving", hint)
    code = present.parent if present else folder.code
    if present and present.exists():
        take_serving_settings(document, present)
    for key in _OF_TRAINING:
        document.data.pop(key, None)
    document.data["training"]["batch_size"] = settings.batch_limit
    if changes.cluster is None and changes.hosts is None:
        # The settings may hide GPUs, so they are read once before the replicas are counted.
        unsized = build_spec_file(
            RunConfig, copy.deepcopy(document), folder.path, code, changes, None
        )
        own = unsized.config.cluster.host_settings().get(LOCALHOST)
        here = LocalGpus(_variables_here(unsized.config)).resources
        changes = dataclasses.replace(changes, cluster=local_cluster(settings, here, own))
    elif settings.workers or settings.inference_mode == "inplace":
        flag = "--workers" if settings.workers else "--inference-mode inplace"
        hint = "a cluster gets one replica on each worker task; gpu1*2 gives a host two"
        raise SpecError(f"{flag} is for this machine, not --cluster or --hosts", hint)
    file = build_spec_file(RunConfig, document, folder.path, code, changes, check_served_factories)
    if file.config.example is None:
        hint = "give them like --set 'example=[{shape: [784]}, {shape: [], dtype: int64}]'"
        raise SpecError(f"{folder.path.name} does not say what shapes its model takes", hint)
    with file.locating_errors():
        workers = _workers_of(file.config.cluster)
    return dataclasses.replace(file, config=file.config.model_copy(update={"cluster": workers}))


def prepare_replicas(
    file: RunFile,
    settings: InferenceSettings,
    memory_check: bool,
    dialer: Connector,
    audience: ServeReporter,
    ending: contextlib.ExitStack,
) -> PreparedReplicas:
    config = file.config
    for name in (name for name in config.environment.forward if name not in os.environ):
        audience.warn(f"{name} was forwarded in training, and is not set here")
    gate = MemoryCheck(file, require_fit=False, mode="inference") if memory_check else None
    if gate:
        ending.callback(gate.close)
    if settings.inference_mode == "inplace":
        return _prepare_in_place(file, settings, gate, audience)

    variables = config.environment.resolve_variables()
    outfit = requirements_for(config, variables, file.project, files_in(file.project))
    outfit = dataclasses.replace(outfit, preload_modules=PRELOAD_MODULES)
    fleet = serving_fleet(config.cluster.host_settings(), outfit, dialer, Interrupts())
    ending.callback(fleet.close)
    fleet.for_each(functools.partial(greet, fleet))
    hosts, on_gpus = list(fleet.hosts.values()), hosts_on_gpus(config.cluster, settings)
    check_gpus(hosts, on_gpus, CPU_HINT)
    choose_torch(hosts, on_gpus, distributed=False)  # it refuses before the project is shipped
    supplies = RunProvisioner(file.project, file.project, None, None)
    fleet.for_each(supplies.ship_code)
    warnings = furnish(fleet, audience.info, on_gpus, distributed=False)
    probed = {name: host.resources for name, host in fleet.hosts.items()}
    placement = place_replicas(config.cluster, probed, settings)
    claims = gpus_to_claim(placement)
    with _suggesting_the_cpu():
        fleet.for_each(lambda host: host.claim_gpus(claims[host.name]))
    for warning in [*warnings, *placement.warnings]:
        audience.warn(warning)
    first = fleet.hosts[placement.tasks[0].host]
    _check_memory(gate, placement, first, audience)
    fleet.for_each(Host.wait_for_forkserver)

    def equip(host: Host) -> None:
        supplies.reprovision(host, host.facts["torch"], fleet)

    def make_station() -> ReplicaLauncher:
        recipe = {"config": config.to_yaml()}
        return RemoteLauncher(fleet, equip, recipe, settings, audience.print_output, claims)

    return PreparedReplicas(placement.tasks, make_station)


def _prepare_in_place(
    file: RunFile, settings: InferenceSettings, gate: MemoryCheck | None, audience: ServeReporter
) -> PreparedReplicas:
    variables = _variables_here(file.config)
    gpus = LocalGpus(variables)
    placement = place_replicas(file.config.cluster, {LOCALHOST: gpus.resources}, settings)
    with _suggesting_the_cpu():
        gpus.claim(gpus_to_claim(placement)[LOCALHOST])
    for warning in placement.warnings:
        audience.warn(warning)
    _check_memory(gate, placement, None, audience)
    os.environ.update(variables)  # before torch is imported, which may start CUDA
    from dlctl.serving.replicas.in_process import in_process_launcher

    return PreparedReplicas(placement.tasks, lambda: in_process_launcher(file, settings))


def _variables_here(config: RunConfig) -> dict[str, str]:
    """Return the variables that a replica on this machine gets."""
    own = config.cluster.host_settings().get(LOCALHOST)
    # In CUDA's own order, cuda:0 may be another GPU than the one that was claimed.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return order | dict(config.environment.resolve_variables()) | (own.variables if own else {})


@contextlib.contextmanager
def _suggesting_the_cpu() -> Iterator[None]:
    try:
        yield
    except HostError as error:
        error.hints.append(CPU_HINT)
        raise


def _workers_of(cluster: ClusterConfig) -> ClusterConfig:
    jobs = {job: cluster.jobs[job] for job in worker_jobs(cluster)}
    used = {address.host for address in cluster.tasks(*jobs).values()}
    hosts = {name: own for name, own in cluster.hosts.items() if name in used}
    return cluster.model_copy(update={"jobs": jobs, "hosts": hosts})


def _check_memory(
    gate: MemoryCheck | None, placement: Placement, host: Host | None, audience: ServeReporter
) -> None:
    if gate is None:
        return
    on_host = functools.partial(call_on_host, host) if host else None
    try:
        verdict = gate.run(placement, on_host, host.facts["torch"] if host else None)
    except DoesNotFitError as error:
        said = (re.sub(r"--set training\.batch_size=", "--batch-limit ", h) for h in error.hints)
        fewer = ["or with fewer replicas on each device"] if placement.tasks[1:] else []
        error.hints = [*said, *fewer]
        raise
    for warning in verdict.warnings:
        audience.warn(warning)
    if report := verdict.report:
        audience.show_memory(report)
        if report.budget_bytes and 2 * report.required_bytes > report.budget_bytes:
            audience.warn("an update starts new replicas beside the old, and may not have room")
