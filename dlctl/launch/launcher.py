"""Carries out one launch of a run, new or resumed, from its loaded settings to its result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import dlctl
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import SpecError
from dlctl.hf.hub import pin_model
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import new_launch_id
from dlctl.hosts.run_requirements import (
    requirements_for,
    select_project_files,
    with_all_jobs_inferred,
)
from dlctl.hosts.sync.file_selection import FileSelection
from dlctl.hosts.sync.manifest import copy_files, files_in
from dlctl.hosts.sync.missing_file_hints import missing_file_hints
from dlctl.launch.checks import check_settings, start_input_checks, start_memory_check
from dlctl.launch.data_export import open_data_export
from dlctl.launch.detached.peek import record_missed_events
from dlctl.launch.detached.spawn import spawn_supervisor
from dlctl.launch.fine_tuning import Inspection
from dlctl.launch.gpu_queue.queue import GpuQueue
from dlctl.launch.outcome import file_writers_for, record_success, record_unsent, recording_failure
from dlctl.launch.preflight import AnyMemoryCheck, prepare_cluster
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.resume import PreviousRun
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.slurm.allocation import Allocation
from dlctl.launch.supervision import Supervision
from dlctl.memory.accounting import parse_budget
from dlctl.memory.precheck import MemoryCheckResult
from dlctl.protocol.events import DataPreview, Event
from dlctl.protocol.files import remove_tree
from dlctl.records.bottlenecks import recorded_settings
from dlctl.records.debug_log import log_to_file
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import EventListener, EventWriter
from dlctl.records.folder import MODEL_FOLDER, RunFolder, check_unused
from dlctl.records.result import RunResult
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.spec_file import AnyFile
from dlctl.spec.placement.api import place_offline
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.metric_gates import MetricGate
from dlctl.spec.run.script import AnyConfig, ScriptConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The result of a dry run: where tasks would go, what would be shipped, and whether it fits."""

    placement: Placement
    selection: FileSelection
    memory_check: MemoryCheckResult
    preview: DataPreview | None = None

    @property
    def required_gpu_bytes(self) -> int:
        """The most that a task needs of its GPU, or 0 if that is not known."""
        tasks = self.memory_check.report.tasks if self.memory_check.report else []
        needs = [task.required_bytes for task in tasks if task.budget.device != "cpu"]
        # The check has passed, so these GPUs will do, even if only just.
        sizes = [task.device_bytes for task in self.placement.tasks if task.device_bytes]
        return min([max(needs, default=0), *sizes])

    def result(self) -> RunResult:
        report = self.memory_check.report
        return RunResult(
            "planned",
            warnings=[*self.placement.warnings, *self.memory_check.warnings],
            config=self.memory_check.config.to_data(),
            memory=report.to_json() if report else None,
        )


class LaunchOptions(TypedDict):
    """The keywords of `Launcher` for the flags that are not among the run's settings."""

    memory_check: bool
    require_fit: bool
    require: list[str]
    budget: int | None


class Launcher:
    """Launches a run file or a script. Pass the previous run to resume it.

    The constructor makes the checks that need no host. Then call `plan` or `train`. With an
    `allocation`, the run takes the nodes of that Slurm job. `is_staged` says that `staged` has
    put the previous run in its folder, so that even a launch that fails is recorded.
    `knows_workers` is false if `--gpus` may yet change the number of workers.
    """

    def __init__(
        self,
        file: AnyFile,
        previous: PreviousRun | None = None,
        *,
        run_dir: Path | None,
        memory_check: bool,
        require_fit: bool,
        require: Iterable[str] = (),
        budget: int | str | None = None,
        allocation: Allocation | None = None,
        is_staged: bool = False,
        knows_workers: bool = True,
    ) -> None:
        self.gpu_queue: GpuQueue | None = None
        """If this is set, `train` waits for the queue's GPUs, and runs on those."""
        self._is_staged = is_staged
        self._require = list(require)
        for text in self._require:
            MetricGate.parse(text)
        self._budget = parse_budget(budget)
        if (require_fit or self._budget) and not memory_check:
            flag = "--require-fit" if require_fit else "--budget"
            raise SpecError(f"{flag} needs the memory check", "drop --no-memory-check")
        if previous and run_dir is not None and run_dir.resolve() == previous.folder.path.resolve():
            run_dir = None
        if run_dir is not None:
            is_pretrained = isinstance(file.config, RunConfig) and file.config.pretrained
            check_unused(run_dir, *([MODEL_FOLDER] if is_pretrained else []))
        self._run_dir, self._previous = run_dir, previous
        self._first_project = previous.project if previous else file.project
        """The folder that the run was first started from."""
        self._checks_memory, self._require_fit = memory_check, require_fit
        self._allocation = allocation
        config, project = allocation.fit(file.config) if allocation else file.config, file.project
        with file.locating_errors():
            check_settings(file)
            if isinstance(config, RunConfig) and config.pretrained:
                config = pin_model(config, project)
            self._selection, files = _select_files(config, project, previous)
            if isinstance(config, ScriptConfig):
                config = with_all_jobs_inferred(config, project, files)
            to_place = config if knows_workers else _without_min_workers(config)
            self._placement: Placement | None = place_offline(to_place)
            self._requirements = dataclasses.replace(
                requirements_for(config, file.variables(), project, files),
                keep_warm_seconds=config.environment.keep_warm or 0,
            )
        self._file, self._project_files = dataclasses.replace(file, config=config), files

    @property
    def file(self) -> AnyFile:
        return self._file

    @property
    def config(self) -> AnyConfig:
        return self._file.config

    @property
    def requirements(self) -> HostRequirements:
        return self._requirements

    @property
    def project_files(self) -> Collection[str]:
        """The files that hosts get, by their paths in the project."""
        return self._project_files

    @property
    def options(self) -> LaunchOptions:
        return {
            "memory_check": self._checks_memory,
            "require_fit": self._require_fit,
            "require": self._require,
            "budget": self._budget,
        }

    def with_cluster(self, cluster: ClusterConfig) -> Launcher:
        """Return a plain launcher for the same run on another cluster."""
        other = Launcher.__new__(Launcher)
        vars(other).update(vars(self))
        config = self.config.model_copy(update={"cluster": cluster})
        other._file, other._placement = dataclasses.replace(self._file, config=config), None
        return other

    def plan(
        self, assumed: ClusterConfig | None = None, placement: Placement | None = None
    ) -> Plan:
        """Make a dry run, which connects to no host and creates no run folder.

        `assumed` is the cluster with the devices and memory that its hosts will turn out to have.
        `placement` says the same more exactly, where the hosts have been probed.
        """
        if assumed:
            placement = place_offline(self.config.model_copy(update={"cluster": assumed}))
        result = MemoryCheckResult(report=None, warnings=[], config=self._file.config)
        with self._file.locating_errors(), contextlib.ExitStack() as cleanup:
            placement = placement or self._placement or place_offline(self.config)
            memory_check, check_inputs = self._start_checks(cleanup)
            inspection = check_inputs()
            if memory_check:
                result = memory_check.run(placement)
        if inspection:
            result.config = inspection.apply_to(result.config)
        result.resolve_sharding(placement)
        result.warnings[:0] = self._file.cluster_document.warnings
        return Plan(placement, self._selection, result, inspection and inspection.preview)

    def train(
        self, connector: Connector, *listeners: EventListener, detach: bool = False
    ) -> RunResult:
        """Train until the run succeeds or, with `detach`, until it is under way.

        Any other end raises a DlctlError, whose `result` says how far the run came.
        """
        config, previous = self._file.config, self._previous
        with Interrupts() as interrupts, contextlib.ExitStack() as on_slurm:
            if self._allocation:
                self._allocation.connect(config.cluster, connector)
            folder = self._claim_folder()
            if previous:
                record_missed_events(folder, config, connector)
            all_listeners = [*listeners, *file_writers_for(config, folder)]
            if self._allocation:
                all_listeners.append(on_slurm.enter_context(self._allocation.watching(folder)))
            else:
                folder.slurm_job.unlink(missing_ok=True)
            is_provisional = bool(previous) and not self._is_staged
            writer = EventWriter(folder, *all_listeners, provisional=is_provisional)
            writer.has_started_generation = self._is_staged
            try:
                with (
                    log_to_file(folder.debug_log),
                    recording_failure(writer),
                    self._file.locating_errors(),
                ):
                    if self._launch(connector, writer, interrupts, detach):
                        record_success(writer)
            finally:
                record_unsent(config, writer)
                writer.close()
                self._clean_up_folder(writer)
        if not writer.state.has_ended:
            spawn_supervisor(folder, connector)
        writer.state.raise_failure()
        return writer.state.result()

    @contextlib.contextmanager
    def staged(self) -> Iterator[RunFolder]:
        """Put the run's code and settings in its folder, for another process to resume.

        A resumed run keeps its old ones until the new ones have begun to train. If the block
        raises, everything is as it was.
        """
        previous, folder = self._previous, self._claim_folder()
        try:
            with contextlib.closing(EventWriter(folder)) as writer:
                target = RunFolder(folder.staged) if previous else folder
                remove_tree(folder.staged)
                target.path.mkdir(exist_ok=True)
                if not previous or previous.updates_code:
                    copy_files(self._file.project, self._selection.files, target.code)
                target.write_run_file(self.config.to_yaml())
                folder.logs.mkdir(exist_ok=True)
                self._record_launch(writer)
                writer.write({"type": "phase", "phase": "queued"})
            yield folder
        except BaseException:
            remove_tree(folder.staged)
            if not previous:
                folder.discard()
            elif self._run_dir:
                folder.slurm_job.unlink(missing_ok=True)
                previous.remove_copy(folder)
            elif end := read_state(folder).last_end:
                with contextlib.closing(EventWriter(folder)) as writer:
                    writer.write({"type": "end", "status": end["status"], "error": end["error"]})
            raise

    def _claim_folder(self) -> RunFolder:
        if self._previous:
            return self._previous.folder_for(self._run_dir)
        return RunFolder.claim(self._run_dir, self.config.name)

    def _launch(
        self, connector: Connector, writer: EventWriter, interrupts: Interrupts, detach: bool
    ) -> bool:
        """Provision the hosts and supervise. Returns true on success, and false once detached."""
        config, previous = self._file.config, self._previous
        folder, state = writer.folder, writer.state
        exported = state.exported_digest if previous and previous.has_same_data(config) else None
        folder.stop_request.unlink(missing_ok=True)
        interrupts.stop_request = folder.stop_request
        # If the events are damaged, they may lack generations whose checkpoints are here.
        state.generation = max(state.generation, folder.last_generation)
        self._record_launch(writer)
        if self._allocation:
            writer.write(self._allocation.describe())
        if queue := self.gpu_queue:
            queue.wait(interrupts, lambda text: writer.write({"type": "queued", "text": text}))
            self._file = dataclasses.replace(self._file, config=(config := queue.config))
            for error in queue.pool.errors:
                writer.write({"type": "warning", "text": f"left out: {error.message}"})
        with contextlib.ExitStack() as cleanup:
            supervision = Supervision(
                config,
                self._requirements,
                connector,
                writer,
                interrupts,
                queue.claim_id if queue else None,
            )
            cleanup.callback(supervision.close)
            fleet = supervision.open_fleet()
            for name, gpus in ((queue.reserved if queue else None) or {}).items():
                fleet.hosts[name].reserved_gpus = gpus
            export = open_data_export(config, self._first_project, self._requirements, cleanup)
            # A resumed run keeps its old code and settings until the new ones have begun to train.
            code = folder.new_code if previous and previous.updates_code else folder.code
            copying = run_in_thread(copy_files, self._file.project, self._selection.files, code)
            inputs = RunInputs(code, folder.outputs, export, exported, config)
            memory_check, check_inputs = self._start_checks(cleanup)
            checking = run_in_thread(check_inputs)
            fleet.safe_to_delete = set(fleet.hosts)  # until a generation makes something new
            cluster = prepare_cluster(
                config, inputs, copying, checking, memory_check, fleet, writer, interrupts
            )
            if queue:  # the run's own agents hold the GPUs now
                run_in_thread(queue.pool.close)
            for warning in self._allocation.warnings(state) if self._allocation else ():
                writer.write({"type": "warning", "text": warning})
            if previous:
                previous.check_workers(config, len(cluster.placement().workers))
            if detach:
                fleet.for_each(lambda host: connector.check_unattended(host.name, host.settings))
            if not previous:
                folder.write_run_file(cluster.config.to_yaml())

            def can_detach() -> bool:
                return detach and state.phase == "training" and (state.has_trained or not previous)

            supervision.can_detach = can_detach
            supervision.on_event = functools.partial(self._before_event, writer, cluster, inputs)
            return supervision.start(cluster, inputs)

    def _record_launch(self, writer: EventWriter) -> None:
        config, previous = self._file.config, self._previous
        verb = "resuming" if previous else "launching"
        logger.info("dlctl %s is %s %s", dlctl.__version__, verb, writer.folder.path)
        writer.write(
            {
                "type": "run",
                "name": config.name,
                "version": dlctl.__version__,
                "launch": new_launch_id(),
                "project": str(self._first_project),
                "run_file": None if previous else Path(self._file.document.name).name,
                "settings": recorded_settings(config),
                "require": self._require,
                "tags": config.tags,
                "is_copy": bool(previous and self._run_dir),
            }
        )
        for warning in self._file.cluster_document.warnings:
            writer.write({"type": "warning", "text": warning})

    def _before_event(
        self, writer: EventWriter, cluster: PreparedCluster, inputs: RunInputs, event: Event
    ) -> None:
        """Add hints to a failure, and keep a resumed run's new code once it has begun to train."""
        if event["type"] == "failure" and event["lacks_file"]:
            error = event["error"]
            error["hints"] += missing_file_hints(error["message"], self._selection)
        elif (
            event["type"] in ("plan", "script") and self._previous and not writer.state.has_trained
        ):
            writer.folder.write_run_file(cluster.config.to_yaml())
            writer.folder.commit_new_code()
            inputs.code = writer.folder.code
            remove_tree(writer.folder.staged)

    def _clean_up_folder(self, writer: EventWriter) -> None:
        """Remove what a launch that came to nothing has left, so that it can be tried again."""
        folder, previous = writer.folder, self._previous
        shutil.rmtree(folder.new_code, ignore_errors=True)
        if not previous and not writer.has_started_generation:
            folder.discard()
        elif previous and self._run_dir and not writer.state.has_trained:
            previous.remove_copy(folder)

    def _start_checks(
        self, cleanup: contextlib.ExitStack
    ) -> tuple[AnyMemoryCheck | None, Callable[[], Inspection | None]]:
        """Return the memory check, and a function that checks the data and the factories."""
        file, memory_check = self._file, None
        if self._checks_memory:
            memory_check = start_memory_check(
                file, self._project_files, require_fit=self._require_fit, budget=self._budget
            )
        if memory_check:
            cleanup.callback(memory_check.close)
        return memory_check, start_input_checks(
            file, self._first_project, self._requirements, memory_check, cleanup
        )


def _select_files(
    config: AnyConfig, project: Path, previous: PreviousRun | None
) -> tuple[FileSelection, list[str]]:
    """Return what to copy into the run folder, and the files that hosts get."""
    if previous and not previous.updates_code:  # the run folder already has the code
        return FileSelection(), files_in(project)
    if previous and project.is_relative_to(previous.folder.staged.resolve()):
        selection = FileSelection(files_in(project))  # they were selected when they were staged
    else:
        selection = select_project_files(config, project)
    return selection, selection.files


def _without_min_workers(config: AnyConfig) -> AnyConfig:
    recovery = config.recovery.model_copy(update={"min_workers": None})
    return config.model_copy(update={"recovery": recovery})
