"""Data that only the launcher has, written out so that it can be shipped."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from pathlib import Path

from dlctl.agent.folders import EXPORTED
from dlctl.errors import DlctlError, SettingError
from dlctl.hosts.errand import run_errand
from dlctl.hosts.outfit import Outfit
from dlctl.hosts.tree import Tree
from dlctl.launch.fleet import Fleet
from dlctl.launch.interrupts import Interrupts
from dlctl.spec.address import LOCALHOST
from dlctl.spec.cluster import HostSettings
from dlctl.spec.roles import worker_jobs
from dlctl.spec.run import RunConfig
from dlctl.transport.background import in_background
from dlctl.transport.dialer import Dialer


class Export:
    """It is an errand for an agent on this machine, which removes the shards however we end."""

    def __init__(self, config: RunConfig, project: Path, outfit: Outfit) -> None:
        self._config, self._project, self._outfit = config, project, outfit
        self._under_way: tuple[Fleet, Future[Tree]] | None = None
        self._starting = threading.Lock()

    def begin(self, workers: int | None = None) -> Future[Tree]:
        """`workers` is needed where the cluster does not list them all."""
        cluster = self._config.cluster
        workers = workers or len(cluster.tasks(*worker_jobs(cluster)))
        with self._starting:
            if self._under_way is None:
                fleet = Fleet({LOCALHOST: HostSettings()}, self._outfit, Dialer(), Interrupts())
                self._under_way = fleet, in_background(self._write, fleet, workers)
            return self._under_way[1]

    def close(self) -> None:
        with self._starting:
            if self._under_way:
                self._under_way[0].close()
            self._under_way = None

    def _write(self, fleet: Fleet, workers: int) -> Tree:
        host = fleet.hosts[LOCALHOST]
        fleet.connect(host)
        host.probe()
        host.begin_warming()
        folder = Path(host.facts["folder"], EXPORTED)
        request = {
            "config": self._config.to_yaml(),
            "workers": workers,
            "folder": str(folder),
        }
        try:
            run_errand(host, "dlctl.training.export:export", request, self._project)
        except DlctlError as error:
            if not isinstance(error, SettingError):
                error.message = f"the data cannot be exported from this machine: {error.message}"
            raise
        return Tree.of_folder(folder, read_only=True)
