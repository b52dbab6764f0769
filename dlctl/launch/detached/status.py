"""Finds the current status of a run, even if it has no supervisor to record its events."""

from __future__ import annotations

import time

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.launch.detached.peek import peek_at_hosts
from dlctl.launch.slurm.follow import follower_of
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.script import AnyConfig

NEVER_STARTED = "its launcher was killed before any task started"


def run_status(folder: RunFolder, connector: Connector | None) -> RunState:
    """Return the run's state, and change nothing. Without a connector, no host is contacted.

    The exception is a run on Slurm whose job has ended: its results are fetched.
    """
    if (job := SlurmJob.of(folder)) and not job.outcome and not folder.never_started:
        return _status_on_slurm(folder, job, connector)
    is_supervised, state = folder.is_supervised, read_state(folder)
    if is_supervised and state.is_offline:
        state.status, state.phase = "waiting", "no host answers"
    if is_supervised or state.has_ended:
        return state
    state.phase = "it has no supervisor"
    if folder.never_started:
        state.status, state.phase = "stopped", NEVER_STARTED
    elif not (state.tasks and state.launches):
        state.status = "stopped"
    elif connector:
        _update_from_hosts(state, parse_stored_config(folder.read_run_file()), connector)
    else:
        state.status = "waiting" if state.detached else "stopped"
    return state


def with_results(folder: RunFolder, connector: Connector) -> RunFolder:
    """Return the folder, after fetching any results that wait on a Slurm login node."""
    if (job := SlurmJob.of(folder)) and job.remote_folder and not job.outcome:
        run_status(folder, connector)
    return folder


def _status_on_slurm(folder: RunFolder, job: SlurmJob, connector: Connector | None) -> RunState:
    problem = None
    if connector or not job.remote_folder:
        try:
            with follower_of(folder, job, connector or Connector()) as follower:
                return follower.status()
        except DlctlError as error:
            problem = error.message
    state = read_state(folder)
    if problem:
        state.warnings.append(f"this may be out of date: {problem}")
    if state.status == "stopped" or state.phase == "queued":  # the job may have been requeued
        state.status, state.phase = "waiting", f"Slurm job {job.id} was last seen in the queue"
    return state


def _update_from_hosts(state: RunState, config: AnyConfig, connector: Connector) -> None:
    """Apply the events that the agents have spooled since the last supervisor exited."""
    active_tasks, agents_gone, phase = set(), 0, state.phase
    for host, snapshot in peek_at_hosts(state, config, connector):
        if isinstance(snapshot, AgentGoneError):
            agents_gone += 1
        elif isinstance(snapshot, DlctlError):
            state.warnings.append(f"{host} does not answer")
        else:
            for event in snapshot.events:
                event["time"], event["host"] = time.time(), host
                state.apply(event)
            active_tasks |= {beat["task"] for beat in snapshot.heartbeats if not beat["frozen"]}
    state.status = "running" if active_tasks >= state.tasks.keys() else "waiting"
    state.phase = phase
    if agents_gone == len(run_hosts(config)) and not state.detached:
        state.status = "stopped"
