"""The files that a training run ships to its hosts: code, a model, outputs and exported data."""

from __future__ import annotations

from pathlib import Path

from dlctl.hosts.host import Host
from dlctl.hosts.pretrained import PretrainedFiles
from dlctl.hosts.sync.manifest import LazyManifest
from dlctl.launch.data_export import DataExport
from dlctl.protocol import rpc
from dlctl.protocol.events import DataEvent
from dlctl.protocol.paths import EXPORTED, OUTPUTS
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig


class RunInputs:
    """A run's input files. They are kept for the whole launch, as a host may need them again.

    `export` is None unless the run exports its data. `exported_digest` identifies the data that an
    earlier launch exported, which hosts may still have in their caches. `config` may name a
    pretrained model.
    """

    def __init__(
        self,
        code: Path,
        outputs: Path,
        export: DataExport | None,
        exported_digest: str | None,
        config: AnyConfig | None = None,
    ) -> None:
        settings = config.pretrained if isinstance(config, RunConfig) else None
        self.model = PretrainedFiles(settings, code) if settings else None
        self._code, self._outputs = LazyManifest(code), LazyManifest(outputs)
        self._export, self._exported_digest = export, exported_digest

    @property
    def code(self) -> Path:
        """The folder with the project's code. It moves when a resumed run commits its new code."""
        return self._code.folder

    @code.setter
    def code(self, folder: Path) -> None:
        if folder != self._code.folder:
            self._code = LazyManifest(folder)

    @property
    def code_manifest(self) -> LazyManifest:
        return self._code

    def ship_outputs(self, host: Host, placement: Placement) -> None:
        """Ship the run folder's outputs, so that a resumed run's hooks find what they wrote."""
        if not self._outputs.folder.exists():
            return
        for task in placement.workers:
            if task.host == host.name:
                self._outputs.get().ship(host.client, f"{OUTPUTS}/{task.name.file_stem}")

    def start_export(self) -> None:
        """Start exporting the data in the background, unless the hosts may have it already."""
        if self._export and not self._exported_digest:
            self._export.start()

    def ship_data(self, host: Host, placement: Placement) -> DataEvent | None:
        """Ship the exported data if the host's tasks read it, and return the event to record."""
        roles = {task.role for task in placement.tasks if task.host == host.name}
        if not self._export or roles <= {"ps"}:
            return None
        sent_bytes, digest = 0, self._exported_digest
        if not (digest and _check_out_cached_data(host, digest)):
            shards = self._export.start(len(placement.workers)).result()
            sent_bytes, digest = shards.ship(host.client, EXPORTED), shards.digest
        return DataEvent(type="data", host=host.name, digest=digest, shipped_bytes=sent_bytes)

    def finish_export(self, digest: str | None) -> None:
        """Delete the launcher's shards. They are written again if a rejoining host lacks them."""
        self._exported_digest = digest
        if self._export:
            self._export.close()


def _check_out_cached_data(host: Host, digest: str) -> bool:
    """Return whether the host's cache had all of the data."""
    return not host.client.call(rpc.CheckOutTree(tree=digest, destination=EXPORTED, read_only=True))
