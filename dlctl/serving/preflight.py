"""Loads a run for `dlctl serve`, and provisions the hosts of its replicas.

hosts/provision.py has the list of steps. This file has what serving adds to them.
"""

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
from dlctl.hf.packages import DATASETS, SERVING, TRANSFORMERS, check_installed
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.gpu_claims import LocalGpus, gpus_to_claim
from dlctl.hosts.host import NVIDIA_SMI_ORDER, Host
from dlctl.hosts.pretrained import PretrainedFiles
from dlctl.hosts.provision import Provisioner, Reprovisioner
from dlctl.hosts.remote_call import call_on_host
from dlctl.hosts.run_requirements import requirements_for
from dlctl.hosts.sync.manifest import LazyManifest, files_in
from dlctl.memory.precheck import MemoryCheck
from dlctl.memory.report import MemoryReport
from dlctl.protocol.task_specs import RunFileModelSource
from dlctl.records.folder import RunFolder
from dlctl.serving.batcher import Batcher
from dlctl.serving.generation.pool import EnginePool
from dlctl.serving.http.kserve_v2 import KServeCodec
from dlctl.serving.placement import CPU_HINT, hosts_on_gpus, local_cluster, place_replicas
from dlctl.serving.pretrained import as_traced, check_flags, is_generative, tokens_per_request
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.replicas.base import ReplicaLauncher
from dlctl.serving.replicas.remote import PRELOAD_MODULES, RemoteLauncher, serving_fleet
from dlctl.serving.run_weights import without_base_model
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

_TRAINING_ONLY_SETTINGS = ("cluster", "strategy", "sharding", "cache", "recovery")
_SERVING_SETTINGS = ("name", "example", "predict", "environment", "model", "cluster")


class ServeReporter(Protocol):
    """Shows the user what the server is doing. The CLI implements it."""

    def info(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def print_output(self, task: str, text: str) -> None: ...

    def show_memory(self, report: MemoryReport) -> None: ...

    def show_endpoint(
        self, name: str, manager: ReplicaManager[Batcher], codec: KServeCodec, labels: list[str]
    ) -> None: ...

    def show_openai_endpoint(
        self, name: str, manager: ReplicaManager[EnginePool], has_chat: bool
    ) -> None: ...


class PreparedReplicas(NamedTuple):
    """Where the replicas will run, and a way to start them."""

    slots: Sequence[PlacedTask]
    make_launcher: Callable[[], ReplicaLauncher]
    """This must be called in the event loop."""


def load_served_run(
    folder: RunFolder,
    overrides: CliOverrides,
    settings: InferenceSettings,
    project_run_file: Path | None = None,
) -> RunFile:
    """Load the run's settings, with the replicas as its cluster and the batch limit as batch size.

    To serve the project's current code in place of the run's, pass the project's run file.
    """
    document = read_document(folder.run_file)
    if "script" in document.data:
        hint = "only a run file tells dlctl how to build the model; or use dlctl.ParallelInference"
        raise SpecError(f"{folder.path.name} is a script's run, which cannot be served", hint)
    for text in overrides.overrides:
        if not text.startswith((*_SERVING_SETTINGS, "training.precision")):
            hint = f"those that do are {', '.join(_SERVING_SETTINGS)} and training.precision"
            raise SpecError(f"--set {text}: has no effect on serving", hint)
    code = project_run_file.parent if project_run_file else folder.code
    if project_run_file and project_run_file.exists():
        take_serving_settings(document, project_run_file)
    for key in _TRAINING_ONLY_SETTINGS:
        document.data.pop(key, None)
    document.data["training"]["batch_size"] = settings.batch_limit
    if overrides.cluster is None and overrides.hosts is None:
        # The settings may hide GPUs, so they are read once before the replicas are counted.
        draft = build_spec_file(
            RunConfig, copy.deepcopy(document), folder.path, code, overrides, None
        )
        local_settings = draft.config.cluster.host_settings().get(LOCALHOST)
        here = LocalGpus(_variables_here(draft.config)).resources
        overrides = dataclasses.replace(
            overrides, cluster=local_cluster(settings, here, local_settings)
        )
    elif settings.workers or settings.inference_mode == "inplace":
        flag = "--workers" if settings.workers else "--inference-mode inplace"
        hint = "a cluster gets one replica on each worker task; gpu1*2 gives a host two"
        raise SpecError(f"{flag} is for this machine, not --cluster or --hosts", hint)
    file = build_spec_file(
        RunConfig, document, folder.path, code, overrides, check_served_factories
    )
    check_flags(file.config, settings)
    if file.config.example is None and (file.config.predict or not file.config.pretrained):
        hint = "give them like --set 'example=[{shape: [784]}, {shape: [], dtype: int64}]'"
        raise SpecError(f"{folder.path.name} does not say what shapes its model takes", hint)
    with file.locating_errors():
        workers = _workers_of(file.config.cluster)
    config = without_base_model(file.config, folder).model_copy(update={"cluster": workers})
    return dataclasses.replace(file, config=config)


def prepare_replicas(
    file: RunFile,
    settings: InferenceSettings,
    memory_check: bool,
    connector: Connector,
    reporter: ServeReporter,
    cleanup: contextlib.ExitStack,
) -> PreparedReplicas:
    """Get the hosts ready to start the replicas, claim their GPUs, and check that they fit."""
    config = file.config
    for name in config.environment.forward:
        if name not in os.environ:
            reporter.warn(f"{name} was forwarded in training, and is not set here")
    if config.pretrained:
        check_installed([TRANSFORMERS])
    check = None
    if memory_check:
        check = MemoryCheck(as_traced(file), require_fit=False, mode="inference")
        cleanup.callback(check.close)
    if settings.inference_mode == "inplace":
        return _prepare_in_process(file, settings, check, reporter)

    variables = config.environment.resolve_variables()
    requirements = requirements_for(config, variables, file.project, files_in(file.project))
    lines = [line for line in requirements.lines if line != DATASETS]
    lines += SERVING if is_generative(config) else ()
    requirements = dataclasses.replace(requirements, lines=lines, preload_modules=PRELOAD_MODULES)
    fleet = serving_fleet(
        config.cluster.host_settings(), requirements, connector, Interrupts(), config.name
    )
    cleanup.callback(fleet.close)
    code = LazyManifest(file.project)
    model = None
    if config.pretrained:  # Without LoRA, the run has all the weights itself.
        model = PretrainedFiles(config.pretrained, file.project, needs_weights=bool(config.lora))
    tokens = tokens_per_request(file) if is_generative(config) else 0
    provisioner = _ServingProvisioner(fleet, code, model, config.cluster, settings, check, reporter)
    provisioner.provision()

    def reprovision(host: Host) -> None:
        Reprovisioner(fleet, host, code, model, torch_version=host.facts["torch"]).provision()

    def make_launcher() -> ReplicaLauncher:
        source = RunFileModelSource(config=config.to_yaml())
        on_output, claims = reporter.print_output, provisioner.gpus
        return RemoteLauncher(fleet, reprovision, source, settings, on_output, claims, tokens)

    return PreparedReplicas(provisioner.placement.tasks, make_launcher)


class _ServingProvisioner(Provisioner):
    """Adds the placement of replicas, and their memory check, to the provisioning steps."""

    placement: Placement

    def __init__(
        self,
        fleet: Fleet,
        code: LazyManifest,
        model: PretrainedFiles | None,
        cluster: ClusterConfig,
        settings: InferenceSettings,
        memory_check: MemoryCheck | None,
        reporter: ServeReporter,
    ) -> None:
        gpu_hosts = hosts_on_gpus(cluster, settings)
        super().__init__(
            fleet, code, model, gpu_hosts=gpu_hosts, cpu_hint=CPU_HINT, on_progress=reporter.info
        )
        self._cluster, self._settings = cluster, settings
        self._memory_check, self._reporter = memory_check, reporter

    def place_tasks(self) -> None:
        resources = {host.name: host.resources for host in self.hosts}
        self.placement = place_replicas(self._cluster, resources, self._settings)
        self.gpus = gpus_to_claim(self.placement)
        self.warnings += self.placement.warnings

    def claim_gpus(self) -> None:
        with _suggesting_the_cpu():
            super().claim_gpus()

    def report_hosts(self) -> None:
        for warning in self.warnings:
            self._reporter.warn(warning)

    def check_memory(self) -> None:
        host = self.fleet.hosts[self.placement.tasks[0].host]
        _check_memory(self._memory_check, self.placement, host, self._reporter)


def _prepare_in_process(
    file: RunFile, settings: InferenceSettings, check: MemoryCheck | None, reporter: ServeReporter
) -> PreparedReplicas:
    """Prepare replicas that are threads of the server. They need no agent and no provisioning."""
    variables = _variables_here(file.config)
    gpus = LocalGpus(variables, file.config.name)
    placement = place_replicas(file.config.cluster, {LOCALHOST: gpus.resources}, settings)
    with _suggesting_the_cpu():
        gpus.claim(gpus_to_claim(placement)[LOCALHOST])
    for warning in placement.warnings:
        reporter.warn(warning)
    _check_memory(check, placement, None, reporter)
    os.environ.update(variables)  # this must precede the import of torch, which may start CUDA
    from dlctl.serving.replicas.in_process import in_process_launcher

    return PreparedReplicas(placement.tasks, lambda: in_process_launcher(file, settings))


def _variables_here(config: RunConfig) -> dict[str, str]:
    """Return the variables that a replica on this machine gets."""
    local = config.cluster.host_settings().get(LOCALHOST)
    variables = NVIDIA_SMI_ORDER | dict(config.environment.resolve_variables())
    return variables | (local.variables if local else {})


@contextlib.contextmanager
def _suggesting_the_cpu() -> Iterator[None]:
    try:
        yield
    except HostError as error:
        error.hints.append(CPU_HINT)
        raise


def _workers_of(cluster: ClusterConfig) -> ClusterConfig:
    """Return the cluster without its ps and evaluator tasks."""
    jobs = {job: cluster.jobs[job] for job in worker_jobs(cluster)}
    used = {address.host for address in cluster.tasks(*jobs).values()}
    hosts = {name: settings for name, settings in cluster.hosts.items() if name in used}
    return cluster.model_copy(update={"jobs": jobs, "hosts": hosts})


def _check_memory(
    check: MemoryCheck | None, placement: Placement, host: Host | None, reporter: ServeReporter
) -> None:
    if check is None:
        return
    on_host = functools.partial(call_on_host, host) if host else None
    try:
        result = check.run(placement, on_host, host.facts["torch"] if host else None)
    except DoesNotFitError as error:
        hints = (re.sub(r"--set training\.batch_size=", "--batch-limit ", h) for h in error.hints)
        fewer = ["or with fewer replicas on each device"] if placement.tasks[1:] else []
        error.hints = [*hints, *fewer]
        raise
    for warning in result.warnings:
        reporter.warn(warning)
    if report := result.report:
        reporter.show_memory(report)
        if report.budget_bytes and 2 * report.required_bytes > report.budget_bytes:
            reporter.warn("an update starts new replicas beside the old, and may not have room")
