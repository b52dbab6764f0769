"""Launches a run that waits in its folder: one that is queued for GPUs, or a sweep's variant."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TypedDict

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.launch.detached.spawn import spawn_in_background
from dlctl.launch.gpu_queue.pool import GpuPool
from dlctl.launch.gpu_queue.queue import GpuQueue
from dlctl.launch.gpu_queue.request import GpuRequest
from dlctl.launch.launcher import Launcher, LaunchOptions
from dlctl.launch.outcome import record_failure_to_start
from dlctl.launch.resume import load_staged
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import AlreadySupervisedError
from dlctl.records.folder import RunFolder
from dlctl.spec.cluster.config import ClusterConfig


class _OptionalJobFields(TypedDict, total=False):
    cluster: str
    """The cluster spec to use in place of the stored one, as JSON."""
    request: tuple[int | None, float] | None
    """The fields of a `GpuRequest`."""
    required_bytes: int
    place: tuple[str, float]
    """The ID and the time of arrival of a claim that is in the queue already."""
    detach: bool


class StagedJob(_OptionalJobFields):
    """What a background launcher needs beyond the run's folder."""

    options: LaunchOptions


def staged_launcher(
    folder: RunFolder, options: LaunchOptions, cluster: ClusterConfig | None = None
) -> Launcher:
    file, previous = load_staged(folder)
    if cluster:
        file = dataclasses.replace(file, config=file.config.model_copy(update={"cluster": cluster}))
    if not read_state(folder).generation_starts:  # its number of workers is not settled yet
        previous = dataclasses.replace(previous, workers=None)
    return Launcher(file, previous, run_dir=None, is_staged=True, knows_workers=False, **options)


def spawn_staged(folder: RunFolder, connector: Connector, job: StagedJob) -> None:
    """Launch the run in a background process, and return once that has begun or has failed."""
    spawn_in_background(folder, __name__, {"login": connector.login_options(), "job": job})


def main(path: str, given: str) -> None:
    folder, fields = RunFolder(Path(path)), json.loads(given)
    before, job = read_state(folder), fields["job"]
    try:
        _launch(folder, Connector(**fields["login"]), job)
    except AlreadySupervisedError:
        pass
    except DlctlError as error:
        print(f"dlctl: {error}", file=sys.stderr, flush=True)
        if read_state(folder).launches == before.launches:
            record_failure_to_start(folder, error, before.last_end)


def _launch(folder: RunFolder, connector: Connector, job: StagedJob) -> None:
    cluster = ClusterConfig.model_validate_json(job["cluster"]) if "cluster" in job else None
    launcher = staged_launcher(folder, job["options"], cluster)
    with contextlib.ExitStack() as cleanup:
        if request := job.get("request"):
            pool = GpuPool(launcher.config, launcher.requirements, connector)
            cleanup.callback(pool.close)
            pool.probe()
            place = job.get("place", (None, None))
            queue = GpuQueue(pool, GpuRequest(*request), folder.path.name, *place)
            queue.required_bytes, launcher.gpu_queue = job.get("required_bytes", 0), queue
        launcher.train(connector, detach=job.get("detach", False))
