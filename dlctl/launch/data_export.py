"""Exports data that only the launcher has into shards, so that it can be shipped to hosts."""

from __future__ import annotations

import dataclasses
import threading
from concurrent.futures import Future
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, SettingError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.provision import Provisioner
from dlctl.hosts.remote_call import call_on_host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.paths import EXPORTED
from dlctl.protocol.task_specs import ExportRequest
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.roles import worker_jobs
from dlctl.spec.run.config import RunConfig


class DataExport:
    """The export of a run's data sets, for `data.delivery: export`.

    An agent on this machine writes the shards into its own folder, so they are removed even if the
    launcher is killed.
    """

    def __init__(self, config: RunConfig, project: Path, requirements: HostRequirements) -> None:
        self._config, self._project = config, project
        # The export uses this machine's Python as it is, and installs nothing.
        self._requirements = dataclasses.replace(requirements, libraries={}, lines=())
        self._fleet: Fleet | None = None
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
                settings = {LOCALHOST: HostSettings()}
                self._fleet = Fleet(settings, self._requirements, Connector(), Interrupts())
                self._shards = run_in_thread(self._write_shards, self._fleet, workers)
            return self._shards

    def close(self) -> None:
        """Stop the export, and delete its shards. `start` can write them again."""
        with self._lock:
            if self._fleet:
                self._fleet.close()
            self._fleet = self._shards = None

    def _write_shards(self, fleet: Fleet, workers: int) -> FileManifest:
        host = fleet.hosts[LOCALHOST]
        try:
            Provisioner(fleet).provision()
            folder = Path(host.facts["folder"], EXPORTED)
            config = self._config.to_yaml()
            request = ExportRequest(config=config, workers=workers, folder=str(folder))
            call_on_host(host, "dlctl.data.export:export", request, self._project)
        except DlctlError as error:
            if not isinstance(error, SettingError):
                error.message = f"the data cannot be exported from this machine: {error.message}"
            raise
        return FileManifest.of_folder(folder, read_only=True)
