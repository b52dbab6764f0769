"""What a host needs before it can start a task, at first and again after it has lost its agent."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from dlctl.agent.folders import CODE, EXPORTED, OUTPUTS
from dlctl.agent.frames import Message
from dlctl.agent.torch_builds import base_version
from dlctl.errors import DlctlError
from dlctl.hosts.host import Host
from dlctl.hosts.installing import install
from dlctl.hosts.tree import Tree
from dlctl.launch.export import Export
from dlctl.launch.fleet import Fleet
from dlctl.spec.placement import Placement

_RETRY_SECONDS = 2


class Supplies:
    """`exported` is the digest of data that hosts may have from before."""

    def __init__(
        self, code: Path, outputs: Path, export: Export | None, exported: str | None
    ) -> None:
        self.code, self._outputs = code, outputs
        self._export, self._exported = export, exported
        self._trees: dict[Path, Tree] = {}
        self._hashing = threading.Lock()

    def ship_code(self, host: Host) -> int:
        return self._tree(self.code).ship(host.connection, CODE)

    def ship_outputs(self, host: Host, placement: Placement) -> None:
        """Hooks of a resumed run find what they wrote before."""
        for task in placement.workers if self._outputs.exists() else ():
            if task.host == host.name:
                self._tree(self._outputs).ship(host.connection, f"{OUTPUTS}/{task.name.file_stem}")

    def begin_export(self) -> None:
        if self._export and not self._exported:
            self._export.begin()

    def ship_data(self, host: Host, placement: Placement) -> Message | None:
        """Returns its event."""
        if not self._export or all(t.role == "ps" for t in placement.tasks if t.host == host.name):
            return None
        sent, digest = 0, self._exported
        if not digest or host.connection.call(
            "check_out", tree=digest, destination=EXPORTED, read_only=True
        ):
            tree = self._export.begin(len(placement.workers)).result()
            sent, digest = tree.ship(host.connection, EXPORTED), tree.digest
        return {"type": "data", "host": host.name, "digest": digest, "shipped_bytes": sent}

    def end_export(self, digest: str | None) -> None:
        """Its shards go. They are written again if a host turns out to need them."""
        self._exported = digest
        if self._export:
            self._export.close()

    def equip(self, host: Host, torch: str | None, fleet: Fleet) -> None:
        """A new agent, with the code and the version of torch that the last one had."""
        fleet.connect(host)
        host.probe()
        self.ship_code(host)
        install(host, torch and base_version(torch), lambda line: None)
        host.begin_warming()

    def equip_again(
        self,
        host: Host,
        placement: Placement,
        torch: str | None,
        fleet: Fleet,
        tell: Callable[[Message], None],
    ) -> None:
        """Tries until it works, or the run is over."""
        while not fleet.closed.is_set():
            try:
                self.equip(host, torch, fleet)
                host.claim_gpus(placement.gpus_of(host.name))
                self.ship_data(host, placement)
                host.wait_until_warm()
                tell({"type": "clock", "host": host.name, "offset": host.clock_offset()})
                return tell({"type": "equipped", "host": host.name})
            except DlctlError as error:
                tell({"type": "warning", "text": f"{host.name} cannot rejoin yet: {error.message}"})
                fleet.closed.wait(_RETRY_SECONDS)
        return None

    def _tree(self, folder: Path) -> Tree:
        with self._hashing:
            if folder not in self._trees:
                self._trees[folder] = Tree.of_folder(folder)
            return self._trees[folder]
