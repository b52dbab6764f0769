"""Exports data that only the launcher has into shards, so that it can be shipped to hosts."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import Future
from pathlib import Path

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, SettingError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.local_call import LocalAgent
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.paths import EXPORTED
from dlctl.protocol.task_specs import ExportRequest
from dlctl.spec.placement.roles import worker_jobs
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig


class DataExport:
    """The export of a run's data sets, for `data.delivery: export`.

    An agent on this machine writes the shards into its own folder, so they are removed even if the
    launcher is killed.
    """

    def __init__(self, config: RunConfig, project: Path, requirements: HostRequirements) -> None:
        self._config, self._project = config, project
        self._requirements = requirements
        self._agent: LocalAgent | None = None
        self._shards: Future[FileManifest] | None = None
        self._lock = threading.Lock()

    def start(self, workers: int | None = None) -> Future[FileManifest]:
        """Start the export in the background unless it has started, and return its future.

        `workers` is needed if the cluster spec does not list every worker.
        """
        cluster = self._config.cluster
        workers = workers or len(cluster.tasks(*worker_jobs(cluster)))
        with self._lock:
            if self._shards is None:
                self._agent = LocalAgent(self._requirements)
                self._shards = run_in_thread(self._write_shards, self._agent, workers)
            return self._shards

    def close(self) -> None:
        """Stop the export, and delete its shards. `start` can write them again."""
        with self._lock:
            if self._agent:
                self._agent.close()
            self._agent = self._shards = None

    def _write_shards(self, agent: LocalAgent, workers: int) -> FileManifest:
        try:
            folder = agent.start() / EXPORTED
            config = self._config.to_yaml()
            request = ExportRequest(config=config, workers=workers, folder=str(folder))
            agent.call("dlctl.data.export:export", request, self._project)
        except DlctlError as error:
            if not isinstance(error, SettingError):
                error.message = f"the data cannot be exported from this machine: {error.message}"
            raise
        return FileManifest.of_folder(folder, read_only=True)


def open_data_export(
    config: AnyConfig, project: Path, requirements: HostRequirements, cleanup: contextlib.ExitStack
) -> DataExport | None:
    """Return the export that `data.delivery: export` asks for. `cleanup` closes it."""
    if not isinstance(config, RunConfig) or config.data.delivery != "export":
        return None
    return cleanup.enter_context(contextlib.closing(DataExport(config, project, requirements)))
