"""Puts a pretrained model's files on the hosts of a run, in each agent's PRETRAINED folder."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dlctl.errors import HostError, SettingError
from dlctl.hf.hub import KEY, ModelFiles, Progress, download_weights, find_model, weights_in
from dlctl.hosts.host import Host
from dlctl.hosts.remote_call import call_on_host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.paths import PRETRAINED
from dlctl.protocol.task_specs import WeightsRequest
from dlctl.spec.run.pretrained import PretrainedModel
from dlctl.spec.units import format_size

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2


class PretrainedFiles:
    """The files of a run's pretrained model, as the launcher has them.

    The config and tokenizer always come from the launcher. A host downloads the weights itself if
    it can, and otherwise gets them from the launcher too.
    """

    def __init__(
        self, model: PretrainedModel, project: Path, *, needs_weights: bool = True
    ) -> None:
        self.needs_weights = needs_weights
        self._model, self._project = model, project
        self._files: ModelFiles | None = None
        self._weights: FileManifest | None = None
        self._lock = threading.RLock()

    def find(self) -> ModelFiles:
        with self._lock:
            self._files = self._files or find_model(self._model, self._project)
            return self._files

    def ship_config(self, host: Host) -> None:
        files = self.find()
        FileManifest(files.folder, files.small_files).ship(host.client, PRETRAINED)

    def ship_weights(self, host: Host, on_progress: Progress) -> None:
        """Call this after `ship_config`, and while the host has no tasks."""
        files = self.find()

        def report(line: str) -> None:
            on_progress(f"{host.name}: {line}")

        # Another machine's folder of the same name may hold other weights.
        if files.hub_name or host.is_local or not weights_in(files.folder):
            request = WeightsRequest(
                name=files.hub_name, revision=files.revision, folder=str(files.folder)
            )
            entry = "dlctl.hf.host_weights:link_weights"
            if not (failure := call_on_host(host, entry, request, on_output=report)):
                return
            if not files.hub_name:
                problem = f"{files.folder} has no weights, here or on {host.name}"
                raise SettingError(KEY, problem, "put the model's .safetensors files there")
            logger.info("%s cannot download the weights: %s", host.name, failure)
            report(f"cannot download {files.hub_name}, so it gets the weights from here")
        try:
            weights = self._launchers_weights(on_progress)
            weights.ship(host.client, PRETRAINED, _sending_progress(weights.size, report))
        except OSError as error:
            problem = f"cannot read {error.filename} for {host.name}: {error.strerror}"
            raise HostError(problem, "check that file", host=host.name) from None

    def _launchers_weights(self, on_progress: Progress) -> FileManifest:
        with self._lock:
            if self._weights is None:
                files = self.find()
                if files.hub_name:
                    download_weights(files.hub_name, files.revision, files.folder, on_progress)
                self._weights = FileManifest(files.folder, weights_in(files.folder), read_only=True)
            return self._weights


def _sending_progress(total: int, report: Progress) -> Callable[[int], None]:
    sent, reported_at = 0, time.monotonic()

    def on_sent(size: int) -> None:
        nonlocal sent, reported_at
        sent += size
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            report(f"receiving the weights, {format_size(sent)} of {format_size(total)}")

    return on_sent
