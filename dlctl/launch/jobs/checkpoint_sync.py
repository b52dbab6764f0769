"""Copies checkpoints from the hosts into the run folder, and prunes old ones everywhere."""

from __future__ import annotations

import contextlib
import logging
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
from dlctl.protocol import checkpoint_layout, rpc
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId, data_file, manifest_file
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.records.checkpoint_index import RUN_FOLDER, Checkpoint, CheckpointIndex, PartCopy
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.spec.run.recovery import CheckpointSettings

logger = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.2
"""A checkpoint's parts are saved one after another, so a thread waits this long when woken."""
# Fetching shares a host's link with training, so it is active for only a twentieth of the time.
_BACKOFF_FACTOR, _MAX_BACKOFF_SECONDS = 19, 600


class CheckpointSync:
    """Runs two background threads: one fetches checkpoints and best weights, and one prunes.

    The threads report through the fleet's inbox, as only the main thread writes events.
    """

    def __init__(
        self, fleet: Fleet, folder: RunFolder, state: RunState, settings: CheckpointSettings
    ) -> None:
        self._fleet, self._folder, self._state, self._settings = fleet, folder, state, settings
        self.best_score = state.best_of(settings.best.metric) if settings.best else None
        """The score of the run folder's best.safetensors."""
        self._prune_due, self._fetch_due = threading.Event(), threading.Event()
        self._closed = threading.Event()
        self._prune_lock = threading.Lock()
        self._may_prune = False
        self._fetching: Checkpoint | None = None
        self._threads = [
            threading.Thread(target=self._run_when_due, args=(work, due), daemon=True)
            for work, due in [(self._prune, self._prune_due), (self._fetch_latest, self._fetch_due)]
        ]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        """Have both threads look for new checkpoints."""
        self._prune_due.set()
        self._fetch_due.set()

    def allow_pruning(self, is_allowed: bool) -> None:
        """Turn pruning off between generations, when an older checkpoint may be the one to load."""
        with self._prune_lock:
            self._may_prune = is_allowed
        self.wake()

    def list_checkpoints(self, hosts: Iterable[Host] | None = None) -> CheckpointIndex:
        """Index the run folder and `hosts`, which must answer. The default is all that answer."""
        replies = {
            host: host.client.call_async(rpc.ListCheckpoints())
            for host in hosts or self._fleet.reachable()
        }
        listings = {RUN_FOLDER: checkpoint_layout.list_parts(self._folder.checkpoints)}
        for host, reply in replies.items():
            with contextlib.nullcontext() if hosts else contextlib.suppress(HostError):
                listings[host.name] = host.client.result(reply, "list checkpoints")
        return CheckpointIndex(listings, list(self._state.generation_starts))

    def close(self) -> None:
        """Cancel any download, and wait for both threads to end."""
        self._closed.set()
        self.wake()
        for thread in self._threads:
            thread.join()

    def fetch_final(self) -> set[str]:
        """After `close`, fetch the newest checkpoint. Returns the hosts that have nothing newer."""
        self._fetching, is_fetched = None, False
        try:
            while not is_fetched:
                index = self.list_checkpoints()
                self._fetch_best(index, cancelled=None)
                newest = next(index.complete(), None)
                is_fetched = newest is None or self._fetch(newest, cancelled=None)
            self._may_prune = True
            self._prune(on_hosts=False)
        except (DlctlError, OSError) as error:
            self._warn_not_fetched(error)
            return set()
        return index.listings.keys() - {RUN_FOLDER} - index.locations_with_newer_shards(newest)

    def _run_when_due(self, work: Callable[[], None], due: threading.Event) -> None:
        while due.wait() and not self._closed.wait(_DEBOUNCE_SECONDS):
            due.clear()
            try:
                work()
            except OSError as error:
                self._warn_not_fetched(error)
            except DlctlError as error:
                logger.debug("checkpoint sync was interrupted: %s", error.message)
                if self._fetching:
                    due.set()
            if self._closed.is_set():
                return

    def _prune(self, on_hosts: bool = True) -> None:
        index, fetching = self.list_checkpoints(), self._fetching
        obsolete = index.obsolete(self._settings.keep, fetching.folders if fetching else set())
        with self._prune_lock:
            if not self._may_prune:
                return
            for location, names in obsolete.items():
                if names and location == RUN_FOLDER:
                    logger.debug("pruning %s in the run folder", ", ".join(names))
                    checkpoint_layout.remove(self._folder.checkpoints, names)
                elif names and on_hosts:
                    logger.debug("pruning %s on %s", ", ".join(names), location)
                    client = self._fleet.hosts[location].client
                    client.call_async(rpc.RemoveCheckpoints(names=names))

    def _fetch_latest(self) -> None:
        began, index = time.monotonic(), self.list_checkpoints()
        self._fetch_best(index, self._closed)
        if self._settings.fetch == "latest":
            # Finish an interrupted download first, or a link that keeps dropping would finish none.
            interrupted = self._fetching.name if self._fetching else None
            same = (each for each in index.complete() if each.name == interrupted)
            self._fetching = next(same, None) or next(index.complete(), None)
            if self._fetching:
                self._fetch(self._fetching, self._closed)
            self._fetching = None
            self._prune_due.set()
        self._back_off(began)

    def _back_off(self, began: float) -> None:
        self._closed.wait(min(_BACKOFF_FACTOR * (time.monotonic() - began), _MAX_BACKOFF_SECONDS))

    def _fetch(self, checkpoint: Checkpoint, cancelled: threading.Event | None) -> bool:
        """Fetch the parts that the run folder lacks. Returns false if a copy was unusable."""
        name, folder, has_new_part = str(checkpoint.name), self._folder.checkpoints, False
        # The train state comes last, because its presence marks the checkpoint as complete.
        for part in sorted(checkpoint.parts, key=lambda part: part == TRAIN_STATE):
            copies = checkpoint.parts[part]
            if any((copy.location, copy.checkpoint) == (RUN_FOLDER, name) for copy in copies):
                continue
            if not self._download(copies[-1], data_file(folder, name, part), cancelled):
                return False
            checkpoint_layout.write_manifest(manifest_file(folder, name, part), copies[-1].manifest)
            has_new_part = True
        if has_new_part:
            logger.info("fetched checkpoint %s", name)
            step = checkpoint.name.step
            examples = checkpoint.parts[TRAIN_STATE][0].manifest["examples"]
            self._fleet.inbox.put(
                {"type": "fetched", "checkpoint": name, "step": step, "examples": examples}
            )
        return True

    def _fetch_best(self, index: CheckpointIndex, cancelled: threading.Event | None) -> None:
        """Fetch the best weights on any host if they beat the run folder's, and prune the rest."""
        if not (goal := self._settings.best):
            return
        copies = sorted(index.best_weights(goal.metric), key=lambda copy: copy.manifest["value"])
        for copy in copies if goal.mode == "min" else reversed(copies):
            score = copy.manifest["value"]
            is_better = goal.is_better(score, self.best_score)
            if is_better and self._download(copy, self._folder.best, cancelled):
                self.best_score = score
                saved_at = CheckpointId.parse(copy.checkpoint.partition("-")[2])
                self._fleet.inbox.put(
                    {
                        "type": "best",
                        "metric": goal.metric,
                        "value": score,
                        "step": saved_at.step if saved_at else None,
                        "metrics": copy.manifest.get("metrics", {}),
                    }
                )
            # Keep the copy until its score is recorded, as a new supervisor would need to read it.
            if not goal.is_better(score, self._state.best_of(goal.metric)):
                client = self._fleet.hosts[copy.location].client
                client.call_async(rpc.RemoveCheckpoints(names=[copy.checkpoint]))

    def _download(
        self, copy: PartCopy, destination: Path, cancelled: threading.Event | None
    ) -> bool:
        """Copy one part. If it is damaged or missing, remove its checkpoint and return false."""
        if copy.location == RUN_FOLDER:
            source = data_file(self._folder.checkpoints, copy.checkpoint, copy.part)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)
            return True
        logger.debug("fetching %s/%s from %s", copy.checkpoint, copy.part, copy.location)
        client = self._fleet.hosts[copy.location].client
        path = f"{CHECKPOINTS}/{copy.checkpoint}/{copy.part}.safetensors"
        remote = RemoteFile(path, copy.manifest["size"], copy.manifest["sha256"])
        try:
            download(client, remote, destination, cancelled)
            return True
        except ChecksumError as error:
            self._fleet.inbox.put({"type": "warning", "text": f"{error.message}, and is not used"})
        except CallFailed as error:
            if error.errno != "ENOENT":
                raise
        client.call(rpc.RemoveCheckpoints(names=[copy.checkpoint]))
        return False

    def _warn_not_fetched(self, error: DlctlError | OSError) -> None:
        reason = error.strerror if isinstance(error, OSError) else error.message
        text = f"the newest checkpoint is on the hosts alone, as it cannot be fetched: {reason}"
        self._fleet.inbox.put({"type": "warning", "text": text})
