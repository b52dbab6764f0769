"""Checks a run, puts it in its folder, submits a job for it, and follows that job."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, SettingError, SpecError, StoppedError, error_from_record
from dlctl.launch.launcher import Launcher
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.slurm.commands import SETTINGS_HINT
from dlctl.launch.slurm.follow import JobFollower
from dlctl.launch.slurm.job import job_script
from dlctl.launch.slurm.login_node import LoginNode, login_node_for
from dlctl.protocol.events import EndEvent, Event
from dlctl.records.event_writer import EventListener
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.records.result import RunResult
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig


def submit_and_follow(
    launcher: Launcher, connector: Connector, listeners: Iterable[EventListener], detach: bool
) -> RunResult:
    """Do what `Launcher.train` does, in a job. If this process dies, the job goes on."""
    config = launcher.config

    ends: list[EndEvent] = []

    def listener(event: Event, state: RunState) -> None:
        if event["type"] == "run":
            ends.clear()
        elif event["type"] == "end":
            ends.append(event)
        for each in listeners:
            each(event, state)

    def show(phase: str) -> None:
        listener({"type": "phase", "phase": phase}, RunState(Path(), config.name, phase=phase))

    with launcher.file.locating_errors():
        _check_can_be_copied(config)
    login = login_node_for(config.cluster, connector, launcher.requirements.variables)
    with contextlib.closing(login), contextlib.ExitStack() as stack:
        show("checking the run")
        _check_before_queueing(launcher, login)
        with launcher.staged() as folder, _undoing_on_error(login, folder, job := SlurmJob("")):
            code = next(filter(Path.exists, [RunFolder(folder.staged).code, folder.code]))
            inputs = RunInputs(code, folder.outputs, None, None, config)
            paths = login.prepare(folder, job, inputs, launcher.requirements, show)
            interrupts = stack.enter_context(Interrupts())  # from here, Ctrl-C must end the job
            script = job_script(paths, launcher.options)
            job.id = login.slurm.submit(config.cluster, config.name, paths.folder, script)
            job.save(folder)
            if (queued := login.slurm.job(job.id)).can_never_start:
                problem = f"Slurm would never start the job: {queued.why_it_never_starts}"
                raise SpecError(problem, SETTINGS_HINT)
        follower = JobFollower(folder, job, login)
        if detach and not interrupts.error:
            state = follower.status()
            listener({"type": "slurm", "job": job.id, "text": queued.describe()}, state)
        else:
            with _cancelling_if_interrupted(login, folder, job):
                state = follower.follow(listener, should_stop=lambda: bool(interrupts.error))
    if state.status == "stopped" and (stop := interrupts.error):
        stop.hints, stop.result = state.failure["hints"] if state.failure else [], state.result()
        raise stop
    # After a resume that was refused, the run has its earlier outcome again.
    if refusal := next((end["error"] for end in ends[:-1] if end["status"] == "failed"), None):
        raise error_from_record(refusal)
    state.raise_failure()
    return state.result()


def _check_can_be_copied(config: AnyConfig) -> None:
    if not (isinstance(config, RunConfig) and config.cluster.slurm and config.cluster.slurm.login):
        return
    hint = "run dlctl on the login node itself, and leave slurm.login out"
    if config.pretrained:
        raise SettingError(("model", "pretrained"), "cannot be used with slurm.login", hint)
    if config.data.delivery == "export":
        raise SettingError(("data", "delivery"), "export cannot be used with slurm.login", hint)


def _check_before_queueing(launcher: Launcher, login: LoginNode) -> None:
    """Check the run against the largest node that it could get. The job checks it again."""
    cluster = launcher.config.cluster
    assert cluster.slurm
    memory = cluster.defaults.memory or login.slurm.largest_memory(cluster.slurm.partition)
    launcher.plan(assumed_cluster(cluster, memory))


def assumed_cluster(cluster: ClusterConfig, memory: int | None) -> ClusterConfig:
    """Return the cluster with the GPUs that it asks Slurm for, and this much RAM."""
    gpus = [f"cuda:{n}" for n in range((cluster.slurm and cluster.slurm.gpus_per_node) or 0)]
    assumed = {"memory": memory, "devices": cluster.defaults.devices or gpus or None}
    return cluster.model_copy(update={"defaults": cluster.defaults.model_copy(update=assumed)})


@contextlib.contextmanager
def _undoing_on_error(login: LoginNode, folder: RunFolder, job: SlurmJob) -> Iterator[None]:
    """If the block raises, leave no job in the queue and no folder on the login node."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(DlctlError):
            if job.id:
                login.slurm.cancel(job.id)
                job.outcome = "CANCELLED"
                job.save(folder)
            login.forget(job)
        raise


@contextlib.contextmanager
def _cancelling_if_interrupted(
    login: LoginNode, folder: RunFolder, job: SlurmJob
) -> Iterator[None]:
    """Cancel the job at a second Ctrl-C. After any other error, say that it may still be there."""
    try:
        yield
    except (StoppedError, KeyboardInterrupt):
        with contextlib.suppress(DlctlError):
            login.slurm.cancel(job.id)
        raise
    except DlctlError as error:
        run = shlex.quote(display_path(folder.path))
        error.hints.append(f"job {job.id} may still be in the queue; `dlctl stop {run}` ends it")
        raise
