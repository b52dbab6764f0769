"""Data that only the launcher has, written out so that it can be shipped."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, SettingError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.remote_call import call_on_host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.paths import EXPORTED
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.roles import worker_jobs
from dlctl.spec.run.config import RunConfig


class DataExport:
    """It is an errand for an agent on this machine, which removes the shards however we end."""

    def __init__(self, config: RunConfig, project: Path, outfit: HostRequirements) -> None:
        self._config, self._project, self._outfit = config, project, outfit
        self._under_way: tuple[Fleet, Future[FileManifest]] | None = None
        self._starting = threading.Lock()

    def begin(self, workers: int | None = None) -> Future[FileManifest]:
        """`workers` is needed where the cluster does not list them all."""
        cluster = self._config.cluster
        workers = workers or len(cluster.tasks(*worker_jobs(cluster)))
        with self._starting:
            if self._under_way is None:
                fleet = Fleet({LOCALHOST: HostSettings()}, self._outfit, Connector(), Interrupts())
                self._under_way = fleet, run_in_thread(self._write, fleet, workers)
            return self._under_way[1]

    def close(self) -> None:
        with self._starting:
            if self._under_way:
                self._under_way[0].close()
            self._under_way = None

    def _write(self, fleet: Fleet, workers: int) -> FileManifest:
        host = fleet.hosts[LOCALHOST]
        fleet.connect(host)
        host.probe()
        host.start_forkserver()
        folder = Path(host.facts["folder"], EXPORTED)
        request = {
            "config": self._config.to_yaml(),
            "workers": workers,
            "folder": str(folder),
        }
        try:
            call_on_host(host, "dlctl.data.export:export", request, self._project)
        except DlctlError as error:
            if not isinstance(error, SettingError):
                error.message = f"the data cannot be exported from this machine: {error.message}"
            raise
        return FileManifest.of_folder(folder, read_only=True)
