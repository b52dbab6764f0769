"""What a host needs before it can start a task, at first and again after it has lost its agent."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from dlctl.agent.probe.torch_builds import base_version
from dlctl.errors import DlctlError
from dlctl.hosts.environment.install import install
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.launch.data_export import DataExport
from dlctl.protocol.frames import JsonObject
from dlctl.protocol.paths import CODE, EXPORTED, OUTPUTS
from dlctl.spec.placement.tasks import Placement

_RETRY_SECONDS = 2


class RunProvisioner:
    """`exported` is the digest of data that hosts may have from before."""

    def __init__(
        self, code: Path, outputs: Path, export: DataExport | None, exported: str | None
    ) -> None:
        self.code, self._outputs = code, outputs
        self._export, self._exported = export, exported
        self._trees: dict[Path, FileManifest] = {}
        self._hashing = threading.Lock()

    def ship_code(self, host: Host) -> int:
        return self._tree(self.code).ship(host.client, CODE)

    def ship_outputs(self, host: Host, placement: Placement) -> None:
        """Hooks of a resumed run find what they wrote before."""
        for task in placement.workers if self._outputs.exists() else ():
            if task.host == host.name:
                self._tree(self._outputs).ship(host.client, f"{OUTPUTS}/{task.name.file_stem}")

    def begin_export(self) -> None:
        if self._export and not self._exported:
            self._export.begin()

    def ship_data(self, host: Host, placement: Placement) -> JsonObject | None:
        """Returns its event."""
        if not self._export or all(t.role == "ps" for t in placement.tasks if t.host == host.name):
            return None
        sent, digest = 0, self._exported
        if not digest or host.client.call(
            "check_out", tree=digest, destination=EXPORTED, read_only=True
        ):
            tree = self._export.begin(len(placement.workers)).result()
            sent, digest = tree.ship(host.client, EXPORTED), tree.digest
        return {"type": "data", "host": host.name, "digest": digest, "shipped_bytes": sent}

    def end_export(self, digest: str | None) -> None:
        """Its shards go. They are written again if a host turns out to need them."""
        self._exported = digest
        if self._export:
            self._export.close()

    def reprovision(self, host: Host, torch: str | None, fleet: Fleet) -> None:
        """A new agent, with the code and the version of torch that the last one had."""
        fleet.connect(host)
        host.probe()
        self.ship_code(host)
        install(host, torch and base_version(torch), lambda line: None)
        host.start_forkserver()

    def reprovision_until_ready(
        self,
        host: Host,
        placement: Placement,
        torch: str | None,
        fleet: Fleet,
        tell: Callable[[JsonObject], None],
    ) -> None:
        """Tries until it works, or the run is over."""
        while not fleet.closed.is_set():
            try:
                self.reprovision(host, torch, fleet)
                host.claim_gpus(placement.gpus_of(host.name))
                self.ship_data(host, placement)
                host.wait_for_forkserver()
                tell({"type": "clock", "host": host.name, "offset": host.clock_offset()})
                return tell({"type": "equipped", "host": host.name})
            except DlctlError as error:
                tell({"type": "warning", "text": f"{host.name} cannot rejoin yet: {error.message}"})
                fleet.closed.wait(_RETRY_SECONDS)
        return None

    def _tree(self, folder: Path) -> FileManifest:
        with self._hashing:
            if folder not in self._trees:
                self._trees[folder] = FileManifest.of_folder(folder)
            return self._trees[folder]
