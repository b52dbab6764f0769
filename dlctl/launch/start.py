"""Decides how a launch gets its hosts: as they are named, from the GPU queue, or from Slurm."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from pathlib import Path
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.errors import SpecError
from dlctl.launch.detached.status import run_status
from dlctl.launch.gpu_queue.request import GpuRequest
from dlctl.launch.gpu_queue.start import QueuedLauncher
from dlctl.launch.launcher import Launcher, Plan
from dlctl.launch.resume import PreviousRun, load_resumed
from dlctl.launch.slurm.allocation import Allocation, current_job_id, with_worker_for_each_gpu
from dlctl.launch.slurm.submit import assumed_cluster, submit_and_follow
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import AlreadySupervisedError, EventListener
from dlctl.records.folder import RunFolder, is_run_folder
from dlctl.records.result import RunResult
from dlctl.records.slurm_job import SlurmJob
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.spec_file import AnyFile, PathLike
from dlctl.spec.placement.tasks import Placement


class SubmittingLauncher(Launcher):
    """A launcher whose `train` submits a Slurm job, in which another launcher does the work."""

    def train(
        self, connector: Connector, *listeners: EventListener, detach: bool = False
    ) -> RunResult:
        return submit_and_follow(self, connector, listeners, detach)

    def plan(
        self, assumed: ClusterConfig | None = None, placement: Placement | None = None
    ) -> Plan:
        cluster = self.config.cluster
        return super().plan(assumed or assumed_cluster(cluster, cluster.defaults.memory))


class FinishedLauncher(Launcher):
    """A launcher for a run that succeeded before its job was requeued. It only reports that."""

    def train(
        self, connector: Connector, *listeners: EventListener, detach: bool = False
    ) -> RunResult:
        assert self._previous
        state = read_state(self._previous.folder)
        for listener in listeners:
            listener({"type": "attached", "time": time.time()}, state)
        state.raise_failure()
        return state.result()


def make_launcher(
    file: AnyFile,
    previous: PreviousRun | None,
    *,
    slurm: bool,
    detach: bool,
    run_dir: Path | None,
    gpus: int | None = None,
    wait: float | str | None = None,
    **options: Any,
) -> Launcher:
    """Return the launcher for a loaded run. A run that was on Slurm is resumed there."""
    settings, request = file.config.cluster.slurm, GpuRequest.parse(gpus, wait)
    was_on_slurm = previous and (
        file.config.cluster.takes_any_nodes or SlurmJob.of(previous.folder)
    )
    if not (settings and (slurm or was_on_slurm)):
        if file.config.cluster.takes_any_nodes:
            raise SpecError("the cluster has `slurm` settings, and no jobs", "add --slurm")
        if request:
            return QueuedLauncher(file, previous, request, run_dir=run_dir, **options)
        return Launcher(file, previous, run_dir=run_dir, **options)
    if request:
        problem = (
            f"{'--gpus' if request.gpus else '--wait'} is not for Slurm, which has its own queue"
        )
        raise SpecError(problem, "ask for GPUs with --set cluster.slurm.gpus_per_node=N")
    if file.config.environment.keep_warm:
        problem = "--keep-warm is not for Slurm, which ends all of a job's processes"
        raise SpecError(problem, "leave it out, and any environment.keep_warm")
    if settings.login or not (job_id := current_job_id()):
        config = with_worker_for_each_gpu(file.config, settings.gpus_per_node)
        file = dataclasses.replace(file, config=config)
        return SubmittingLauncher(file, previous, run_dir=run_dir, **options)
    if detach:
        hint = "leave --detach out, or unset SLURM_JOB_ID to submit a new job"
        raise SpecError("--detach cannot be used inside a Slurm job, which would end the run", hint)
    digest = hashlib.sha256(file.config.to_yaml().encode()).hexdigest()
    allocation = Allocation(job_id, digest)
    # A requeued job runs the same command again, which must go on with the same run.
    if allocation.job.restarts and (earlier := _run_of_job(job_id, digest, run_dir)):
        (file, previous), run_dir = load_resumed(earlier.path, False, flags=[]), None
        if read_state(earlier).status == "succeeded":
            return FinishedLauncher(file, previous, run_dir=None, **options)
    return Launcher(file, previous, run_dir=run_dir, allocation=allocation, **options)


def refuse_if_queued(run: PathLike, connector: Connector) -> None:
    """Raise if a run that is to be resumed has a job in the queue. Otherwise, fetch its results."""
    folder = RunFolder.find(run)
    job = SlurmJob.of(folder)
    if job and job.id != current_job_id() and not run_status(folder, connector).has_ended:
        hint = "watch it with `dlctl attach`, or first end it with `dlctl stop`"
        raise AlreadySupervisedError(f"{folder.path.name} has the Slurm job {job.id}", hint)


def _run_of_job(job_id: str, digest: str, run_dir: Path | None) -> RunFolder | None:
    folders = RunFolder.all()
    if run_dir:
        folders = [RunFolder(run_dir.absolute())] if is_run_folder(run_dir) else []
    for folder in reversed(folders):
        job = SlurmJob.of(folder)
        if job and (job.id, job.settings_digest) == (job_id, digest) and not folder.never_started:
            return folder
    return None
