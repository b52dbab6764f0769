"""The launcher's care of checkpoints: it fetches the latest and prunes the old."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dlctl.errors import DlctlError, HostError
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import ChecksumError, RemoteFile, download
from dlctl.protocol import checkpoint_layout
from dlctl.protocol.frames import JsonObject
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.records.checkpoint_index import RUN_FOLDER, Checkpoint, CheckpointIndex, PartCopy
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.run.recovery import CheckpointSettings

_SETTLE_SECONDS = 0.2
# A host's link carries its training too, so fetching gets a twentieth of the time.
_REST_FACTOR, _LONGEST_REST_SECONDS = 19, 600


class CheckpointSync:
    """`tell` takes an event from any thread."""

    def __init__(
        self,
        fleet: Fleet,
        folder: RunFolder,
        state: RunState,
        settings: CheckpointSettings,
        tell: Callable[[JsonObject], None],
    ) -> None:
        self._fleet, self._folder, self._state = fleet, folder, state
        self._settings, self._tell = settings, tell
        self.best = state.best_of(settings.best.metric) if settings.best else None
        """The score of the run folder's best.safetensors."""
        self._news = [threading.Event(), threading.Event()]
        self._closed = threading.Event()
        self._pruning = threading.Lock()
        self._is_held = True
        self._fetching: Checkpoint | None = None
        self._threads = [
            threading.Thread(target=self._keep, args=each, daemon=True)
            for each in zip((self._prune, self._fetch_and_rest), self._news, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def nudge(self) -> None:
        for news in self._news:
            news.set()

    def hold(self, held: bool) -> None:
        """Between generations nothing is pruned, as an older checkpoint may be the one to use."""
        with self._pruning:
            self._is_held = held
        self.nudge()

    def catalog(self, hosts: Iterable[Host] | None = None) -> CheckpointIndex:
        """Of these hosts, which must answer; or else of all that do."""
        asked = {
            h: h.client.call_async("list_checkpoints") for h in hosts or self._fleet.reachable()
        }
        listings = {RUN_FOLDER: checkpoint_layout.list_parts(self._folder.checkpoints)}
        for host, reply in asked.items():
            with contextlib.suppress(*() if hosts else (HostError,)):
                listings[host.name] = host.client.result(reply, "list_checkpoints")
        return CheckpointIndex(listings, list(self._state.generation_starts))

    def close(self) -> None:
        self._closed.set()
        self.nudge()
        for thread in self._threads:
            thread.join()

    def fetch_last(self) -> set[str]:
        """After `close`. Returns the hosts that are known to have nothing newer."""
        self._fetching, is_fetched = None, False
        try:
            while not is_fetched:
                catalog = self.catalog()
                self._fetch_best(catalog, cancelled=None)
                newest = next(catalog.complete(), None)
                is_fetched = newest is None or self._fetch(newest, cancelled=None)
            self._is_held = False
            self._prune(here_only=True)
        except (DlctlError, OSError) as error:
            self._warn_of(error)
            return set()
        return catalog.listings.keys() - {RUN_FOLDER} - catalog.locations_with_newer_shards(newest)

    def _keep(self, work: Callable[[], None], news: threading.Event) -> None:
        while news.wait() and not self._closed.wait(_SETTLE_SECONDS):
            news.clear()
            try:
                work()
            except (DlctlError, OSError) as error:
                if isinstance(error, OSError):
                    self._warn_of(error)
                elif self._fetching:
                    news.set()
            if self._closed.is_set():
                return

    def _prune(self, here_only: bool = False) -> None:
        catalog, fetching = self.catalog(), self._fetching
        obsolete = catalog.obsolete(self._settings.keep, fetching.folders if fetching else set())
        with self._pruning:
            for place, names in obsolete.items() if not self._is_held else ():
                if place == RUN_FOLDER:
                    checkpoint_layout.remove(self._folder.checkpoints, names)
                elif names and not here_only:
                    self._fleet.hosts[place].client.call_async("remove_checkpoints", names=names)

    def _fetch_and_rest(self) -> None:
        began, catalog = time.monotonic(), self.catalog()
        self._fetch_best(catalog, self._closed)
        if self._settings.fetch == "latest":
            # One that a dropped link cut short is finished first, or a slow link would end none.
            begun = (
                c for c in catalog.complete() if self._fetching and c.name == self._fetching.name
            )
            self._fetching = next(begun, None) or next(catalog.complete(), None)
            if self._fetching:
                self._fetch(self._fetching, self._closed)
            self._fetching = None
            self._news[0].set()
        self._closed.wait(min(_REST_FACTOR * (time.monotonic() - began), _LONGEST_REST_SECONDS))

    def _fetch(self, checkpoint: Checkpoint, cancelled: threading.Event | None) -> bool:
        """False if a damaged copy was found and removed, so that another is to be tried."""
        name, folder, fetched = str(checkpoint.name), self._folder.checkpoints, False
        # The course comes last, as it is what makes the checkpoint whole.
        for part in sorted(
            checkpoint.parts, key=lambda part: part == checkpoint_layout.TRAIN_STATE
        ):
            copies = checkpoint.parts[part]
            if any((copy.location, copy.checkpoint) == (RUN_FOLDER, name) for copy in copies):
                continue
            if not self._download(
                copies[-1], checkpoint_layout.data_file(folder, name, part), cancelled
            ):
                return False
            checkpoint_layout.write_manifest(
                checkpoint_layout.manifest_file(folder, name, part), copies[-1].manifest
            )
            fetched = True
        if fetched:
            examples = checkpoint.parts[checkpoint_layout.TRAIN_STATE][0].manifest["examples"]
            reach = {"step": checkpoint.name.step, "examples": examples}
            self._tell({"type": "fetched", "checkpoint": name, **reach})
        return True

    def _fetch_best(self, catalog: CheckpointIndex, cancelled: threading.Event | None) -> None:
        if not (wanted := self._settings.best):
            return
        copies = sorted(
            catalog.best_weights(wanted.metric), key=lambda copy: copy.manifest["value"]
        )
        for copy in copies if wanted.mode == "min" else reversed(copies):
            value = copy.manifest["value"]
            if wanted.is_better(value, self.best) and self._download(
                copy, self._folder.best, cancelled
            ):
                self.best, name = (
                    value,
                    checkpoint_layout.CheckpointId.parse(copy.checkpoint.partition("-")[2]),
                )
                best = {"metric": wanted.metric, "value": value, "step": name and name.step}
                self._tell({"type": "best", **best, "metrics": copy.manifest.get("metrics", {})})
            # Until the events have its score, a new supervisor would need this copy to learn it.
            if not wanted.is_better(value, self._state.best_of(wanted.metric)):
                connection = self._fleet.hosts[copy.location].client
                connection.call_async("remove_checkpoints", names=[copy.checkpoint])

    def _download(
        self, copy: PartCopy, destination: Path, cancelled: threading.Event | None
    ) -> bool:
        if copy.location == RUN_FOLDER:
            source = checkpoint_layout.data_file(
                self._folder.checkpoints, copy.checkpoint, copy.part
            )
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)
            return True
        connection = self._fleet.hosts[copy.location].client
        path = f"{CHECKPOINTS}/{copy.checkpoint}/{copy.part}.safetensors"
        try:
            remote = RemoteFile(path, copy.manifest["size"], copy.manifest["sha256"])
            download(connection, remote, destination, cancelled)
        except (ChecksumError, CallFailed) as error:
            if isinstance(error, CallFailed) and error.errno != "ENOENT":
                raise
            if isinstance(error, ChecksumError):
                self._tell({"type": "warning", "text": f"{error.message}, and is not used"})
            connection.call("remove_checkpoints", names=[copy.checkpoint])
            return False
        return True

    def _warn_of(self, error: Exception) -> None:
        reason = error.strerror if isinstance(error, OSError) else getattr(error, "message", error)
        text = f"the newest checkpoint is on the hosts alone, as it cannot be fetched: {reason}"
        self._tell({"type": "warning", "text": text})
