"""Carries out the calls that protocol/script_rpc.py declares, with one method for each call."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol import file_tree, script_rpc
from ..protocol.files import safe_join
from ..protocol.output_names import is_event_file
from ..protocol.rpc import PackContents, handles
from . import cleanup, network
from .storage.script_workdir import ScriptWorkdir
from .tasks.manager import TaskManager

if TYPE_CHECKING:
    from .scripts.copy_transfer import CopyReceiver
    from .scripts.output_copier import OutputCopier

logger = logging.getLogger(__name__)


class ScriptHandlers:
    """The handlers of the calls about a script's working directory and outputs.

    `key_for` derives a key from the run's key and a token.
    """

    def __init__(self, folder: Path, tasks: TaskManager, key_for: Callable[[str], str]) -> None:
        self._folder, self._tasks, self._key_for = folder, tasks, key_for
        self._workdir = ScriptWorkdir(folder)
        self._copying: list[CopyReceiver | OutputCopier] = []

    def stop_copying(self) -> None:
        """Send no more copies of the outputs, and take no more from another host."""
        while self._copying:
            self._copying.pop().close()

    @handles(script_rpc.OpenWorkdir)
    def open_workdir(self, name: str, is_copy: bool) -> bool:
        self.stop_copying()
        cleanup.free_stable_paths([name])
        return self._workdir.open(name, is_copy)

    @handles(script_rpc.FindMissingOutputs)
    def find_missing_outputs(self, wanted: file_tree.FileEntries, removed: list[str]) -> list[str]:
        return self._workdir.missing_digests(file_tree.parse(wanted), removed)

    @handles(script_rpc.ReceiveOutputs)
    def receive_outputs(self, pack: str, contents: PackContents) -> None:
        self._workdir.receive(safe_join(self._folder, pack), contents)

    @handles(script_rpc.ReplaceOutputs)
    def replace_outputs(
        self,
        paths: list[str],
        wanted: file_tree.FileEntries,
        removed: list[str],
        keep_local: bool,
        attempt: script_rpc.ScriptAttempt | None = None,
    ) -> None:
        logger.debug("restoring %d outputs of the script", len(wanted))
        self._workdir.replace_outputs(paths, file_tree.parse(wanted), removed, keep_local, attempt)

    @handles(script_rpc.BeginAttempt)
    def begin_attempt(self, paths: list[str], attempt: script_rpc.ScriptAttempt) -> None:
        self._workdir.begin_attempt(paths, attempt)

    @handles(script_rpc.ListOutputs)
    def list_outputs(
        self, paths: list[str], most_bytes: int, generation: int
    ) -> script_rpc.OutputListing | None:
        return self._workdir.list_outputs(paths, most_bytes, generation)

    @handles(script_rpc.ListEventFiles)
    def list_event_files(self, paths: list[str]) -> dict[str, int]:
        outputs = self._workdir.scan_outputs(paths).items()
        return {name: status.st_size for name, status in outputs if is_event_file(name, status)}

    # The modules that copy outputs are imported on first use, as they would slow every start.

    @handles(script_rpc.ReceiveCopies)
    def receive_copies(self, source: str, address: str, token: str) -> int:
        from .scripts.copy_transfer import CopyReceiver, folder_of_copy

        listener, key = network.listen(address, 0), self._key_for(token)
        folder = safe_join(self._folder, folder_of_copy(source))
        self._copying.append(CopyReceiver(listener, key, folder))
        return listener.getsockname()[1]

    @handles(script_rpc.SendCopies)
    def send_copies(self, paths: list[str], peer: tuple[str, int], token: str) -> None:
        from .scripts.output_copier import OutputCopier

        key = self._key_for(token)
        copier = OutputCopier(self._folder, self._workdir, paths, peer, key, self._tasks.select)
        self._copying.append(copier)

    @handles(script_rpc.ListSnapshot)
    def list_snapshot(
        self, paths: list[str], generation: int, lost: script_rpc.CopyTimes | None
    ) -> tuple[script_rpc.OutputListing, str] | None:
        from .scripts.snapshots import find_snapshot

        self.stop_copying()
        outputs = self._workdir.last_outputs(paths)
        if not (found := outputs and find_snapshot(self._folder, *outputs, generation, lost)):
            return None
        listing = self._workdir.list_outputs(paths, 0, generation, snapshot=found[0])
        return (listing, found[1]) if listing else None

    @handles(script_rpc.FindCopy)
    def find_copy(self, source: str) -> tuple[str, script_rpc.OutputCopy] | None:
        from .scripts.copy_transfer import folder_of_copy, read_copy

        self.stop_copying()
        copy = read_copy(self._folder, source)
        return (folder_of_copy(source), copy) if copy else None
