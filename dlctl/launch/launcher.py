"""One launch of a run, new or resumed, from a checked run file to its result."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import dlctl
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import SettingError, SpecError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet, new_launch_id
from dlctl.hosts.run_requirements import (
    requirements_for,
    select_project_files,
    with_all_jobs_inferred,
)
from dlctl.hosts.sync.file_selection import FileSelection
from dlctl.hosts.sync.manifest import copy_files, files_in
from dlctl.hosts.sync.missing_file_hints import missing_file_hints
from dlctl.launch.data_export import DataExport
from dlctl.launch.detached.spawn import spawn_supervisor
from dlctl.launch.outcome import file_writers_for, record_success, recording_failure
from dlctl.launch.preflight import prepare_cluster
from dlctl.launch.resume import PreviousRun
from dlctl.launch.run_provisioner import RunProvisioner
from dlctl.launch.supervisor.driver import Driver
from dlctl.memory.argument_check import check_project_factories, start_library_check
from dlctl.memory.precheck import MemoryCheck, MemoryCheckResult
from dlctl.records.bottlenecks import recorded_settings
from dlctl.records.event_writer import EventListener, EventWriter
from dlctl.records.folder import RunFolder, check_unused
from dlctl.records.result import RunResult
from dlctl.records.state import Event
from dlctl.signals import Interrupts
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.placement.api import AnyFile, place_offline
from dlctl.spec.placement.roles import AnyConfig, run_hosts
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.metric_gates import MetricGate
from dlctl.spec.run.script import ScriptConfig


@dataclass(frozen=True)
class Plan:
    """What a dry run finds."""

    placement: Placement
    selection: FileSelection
    verdict: MemoryCheckResult

    def result(self) -> RunResult:
        report = self.verdict.report
        return RunResult(
            "planned",
            warnings=[*self.placement.warnings, *self.verdict.warnings],
            config=self.verdict.config.to_data(),
            memory=report.to_json() if report else None,
        )


class Launcher:
    """Making one checks all that needs no connection."""

    def __init__(
        self,
        file: AnyFile,
        *,
        run_dir: Path | None,
        memory_check: bool,
        require_fit: bool,
        past: PreviousRun | None = None,
        require: Iterable[str] = (),
    ) -> None:
        self._require = list(require)
        for text in self._require:
            MetricGate.parse(text)
        if require_fit and not memory_check:
            raise SpecError("--require-fit needs the memory check", "drop --no-memory-check")
        if past and run_dir is not None and run_dir.resolve() == past.folder.path.resolve():
            run_dir = None
        if run_dir is not None:
            check_unused(run_dir)
        self._run_dir, self._past = run_dir, past
        self._memory_check, self._require_fit = memory_check, require_fit
        config, project = file.config, file.project
        with file.locating_errors():
            _check_flags(config, require_fit, self._require)
            if isinstance(config, RunConfig):
                check_project_factories(cast(RunFile, file))
            has_new_code = not past or past.updates_code
            self._selection = (
                select_project_files(config, project) if has_new_code else FileSelection()
            )
            files = self._selection.files if has_new_code else files_in(project)
            if isinstance(config, ScriptConfig):
                config = with_all_jobs_inferred(config, project, files)
            self._placement = place_offline(config)
            self._outfit = requirements_for(config, file.variables(), project, files)
        self._file = dataclasses.replace(file, config=config)

    def plan(self) -> Plan:
        verdict = MemoryCheckResult(report=None, warnings=[], config=self._file.config)
        with self._file.locating_errors(), contextlib.ExitStack() as cleanup:
            gate = self._start_gate(cleanup)
            self._argument_check(gate, cleanup)()
            if gate:
                verdict = gate.run(self._placement)
        verdict.warnings[:0] = self._file.cluster_document.warnings
        return Plan(self._placement, self._selection, verdict)

    def train(self, dialer: Connector, *watchers: EventListener, detach: bool = False) -> RunResult:
        """Raises unless it succeeds or is left running. The error's `result` says how far."""
        config, past = self._file.config, self._past
        with Interrupts() as interrupts:
            folder = (
                past.folder_for(self._run_dir)
                if past
                else RunFolder.claim(self._run_dir, config.name)
            )
            recorder = EventWriter(
                folder, *watchers, *file_writers_for(config, folder), provisional=bool(past)
            )
            try:
                with recording_failure(recorder), self._file.locating_errors():
                    if self._launch(dialer, recorder, interrupts, detach):
                        record_success(recorder)
            finally:
                recorder.close()
                shutil.rmtree(folder.new_code, ignore_errors=True)
                if not past and not recorder.has_started_generation:
                    folder.discard()
                elif past and self._run_dir and not recorder.state.has_trained:
                    past.remove_copy(folder)
        if not recorder.state.has_ended:
            spawn_supervisor(folder, dialer)
        recorder.state.raise_failure()
        return recorder.state.result()

    def _launch(
        self, dialer: Connector, recorder: EventWriter, interrupts: Interrupts, detach: bool
    ) -> bool:
        """Returns whether the run has succeeded, and not been left to itself."""
        config, folder, state, past = self._file.config, recorder.folder, recorder.state, self._past
        project = past.project if past else self._file.project
        exported = state.exported_digest if past and past.has_same_data(config) else None
        folder.stop_request.unlink(missing_ok=True)
        interrupts.stop_request = folder.stop_request
        # Damaged events may have forgotten generations whose checkpoints are here.
        state.generation = max(state.generation, folder.last_generation)
        recorder.record(
            "run",
            name=config.name,
            version=dlctl.__version__,
            launch=new_launch_id(),
            project=str(project),
            run_file=None if past else Path(self._file.document.name).name,
            settings=recorded_settings(config),
            require=self._require,
            is_copy=bool(past and self._run_dir),
        )
        for note in self._file.cluster_document.warnings:
            recorder.record("warning", text=note)
        with contextlib.ExitStack() as cleanup:
            fleet = fleet_for(config, self._outfit, dialer, recorder, interrupts)
            cleanup.callback(fleet.close)
            export = export_for(config, project, self._outfit, cleanup)
            # A resumed run keeps its code and settings until the new ones are seen to fit.
            code = folder.new_code if past and past.updates_code else folder.code
            copying = run_in_thread(copy_files, self._file.project, self._selection.files, code)
            supplies = RunProvisioner(code, folder.outputs, export, exported)
            gate = self._start_gate(cleanup)
            checking = run_in_thread(self._argument_check(gate, cleanup))
            fleet.safe_to_delete = set(fleet.hosts)  # until a generation makes something new
            site = prepare_cluster(
                config, supplies, copying, checking, gate, fleet, recorder, interrupts
            )
            if past:
                past.check_workers(config, len(site.placement().workers))
            if detach:
                fleet.for_each(lambda host: dialer.check_unattended(host.name, host.settings))
            if not past:
                folder.write_run_file(site.config.to_yaml())

            def on_event(event: Event) -> None:
                if event["type"] == "failure" and event["lacks_file"]:
                    error = event["error"]
                    error["hints"] += missing_file_hints(error["message"], self._selection)
                elif event["type"] in ("plan", "script") and past and not state.has_trained:
                    folder.write_run_file(site.config.to_yaml())
                    folder.commit_new_code()
                    supplies.code = folder.code

            driver = Driver(site, supplies, fleet, recorder, interrupts, on_event)
            driver.start()
            if driver.run(
                lambda: detach and state.phase == "training" and (state.has_trained or not past)
            ):
                return True
            fleet.for_each(lambda host: host.client.detach())
            fleet.leave_agents_running()
            recorder.record("detached")
            return False

    def _start_gate(self, cleanup: contextlib.ExitStack) -> MemoryCheck | None:
        if not self._memory_check or not isinstance(self._file.config, RunConfig):
            return None
        gate = MemoryCheck(cast(RunFile, self._file), require_fit=self._require_fit)
        cleanup.callback(gate.close)
        return gate

    def _argument_check(
        self, gate: MemoryCheck | None, cleanup: contextlib.ExitStack
    ) -> Callable[[], None]:
        if not isinstance(self._file.config, RunConfig):
            return lambda: None
        return (
            gate.check_arguments
            if gate
            else start_library_check(cast(RunFile, self._file), cleanup)
        )


def fleet_for(
    config: AnyConfig,
    outfit: HostRequirements,
    dialer: Connector,
    recorder: EventWriter,
    interrupts: Interrupts,
) -> Fleet:
    state = recorder.state
    recorder.record("supervisor", term=state.supervisor_epoch + 1, pid=os.getpid())
    terms = {"term": state.supervisor_epoch, "detached": state.detached}
    terms |= {"keep": config.checkpoint.keep} if isinstance(config, RunConfig) else {}
    patience, launch = config.recovery.launcher_timeout, state.launches[-1]
    return Fleet(run_hosts(config), outfit, dialer, interrupts, launch, patience=patience, **terms)


def export_for(
    config: AnyConfig, project: Path, outfit: HostRequirements, cleanup: contextlib.ExitStack
) -> DataExport | None:
    if not isinstance(config, RunConfig) or config.data.delivery != "export":
        return None
    return cleanup.enter_context(contextlib.closing(DataExport(config, project, outfit)))


def _check_flags(config: AnyConfig, require_fit: bool, require: list[str]) -> None:
    if isinstance(config, RunConfig):
        if config.data.train is None:
            hint = "add it, like data: {train: data.py:train_set}"
            raise SettingError(("data", "train"), "is required for training", hint)
    elif require_fit:
        raise SpecError(
            "--require-fit: a script gets no memory check", "drop it, or use a run file"
        )
    elif require:
        hint = "have the script exit with an error, or use a run file"
        raise SpecError("--require: a script's metrics cannot be seen", hint)
