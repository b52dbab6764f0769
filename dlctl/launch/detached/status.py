"""Finds the current status of a run, even if it has no supervisor to record its events."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.launch.detached.peek import open_election, peek_at_hosts
from dlctl.launch.failover import quorum
from dlctl.launch.failover.catch_up import missed_events
from dlctl.launch.failover.election import Statuses
from dlctl.launch.slurm.follow import follower_of
from dlctl.protocol.events import Event
from dlctl.protocol.session import SpoolOffsets
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import spool_offsets
from dlctl.records.folder import RunFolder
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState
from dlctl.records.sweep_lock import waits_for_its_sweep
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.script import AnyConfig

NEVER_STARTED = "its launcher was killed before any task started"
_UNSUPERVISED = "it has no supervisor"


def run_status(
    folder: RunFolder,
    connector: Connector | None,
    on_event: Callable[[Event], None] | None = None,
) -> RunState:
    """Return the run's state, and change nothing. Without a connector, no host is contacted.

    The exception is a run on Slurm whose job has ended: its results are fetched. `on_event` gets
    each event that the hosts have and the run folder lacks.
    """
    if (job := SlurmJob.of(folder)) and not job.outcome and not folder.never_started:
        return _status_on_slurm(folder, job, connector)
    is_supervised, state = folder.is_supervised, read_state(folder)
    if is_supervised and state.is_offline:
        state.status, state.phase = "waiting", "no host answers"
    if state.status in ("running", "waiting", "stopped") and waits_for_its_sweep(folder):
        state.status, state.phase = "waiting", "its sweep will start it"
        return state
    if is_supervised or state.has_ended:
        return state
    phase, state.phase = state.phase, _UNSUPERVISED
    if folder.never_started:
        state.status, state.phase = "stopped", NEVER_STARTED
    elif not (state.tasks and state.launches):
        state.status = "stopped"
    elif connector:
        state.phase = phase
        _update_from_hosts(folder, state, connector, on_event)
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


def _update_from_hosts(
    folder: RunFolder,
    state: RunState,
    connector: Connector,
    on_event: Callable[[Event], None] | None,
) -> None:
    """Apply the events that the hosts have had since the run folder's last supervisor exited."""
    config, offsets = parse_stored_config(folder.read_run_file()), spool_offsets(folder, state)
    hosts = run_hosts(config)
    with_agents, gone, active_tasks = set(hosts), set(), set()

    def apply(event: Event) -> None:
        state.apply(event)
        if on_event:
            on_event(event)

    statuses: Statuses = {}
    if state.standbys:
        statuses = _read_journal(state, config, connector, offsets, apply)
        with_agents = {host for host, status in statuses.items() if status["port"]}
        gone = statuses.keys() - with_agents
    phase, silent = state.phase, hosts.keys() - with_agents - gone
    offsets = {host: offsets.get(host, {}) for host in hosts if host in with_agents}
    for host, snapshot in peek_at_hosts(state, config, connector, offsets, output=bool(on_event)):
        if isinstance(snapshot, AgentGoneError):
            gone.add(host)
        elif isinstance(snapshot, DlctlError):
            silent.add(host)
        else:
            for event in snapshot.events:
                event["time"], event["host"] = time.time(), host
                apply(event)
            active_tasks |= {beat["task"] for beat in snapshot.heartbeats if not beat["frozen"]}
    state.warnings += [f"{host} does not answer" for host in hosts if host in silent]
    state.status = "running" if active_tasks >= state.tasks.keys() else "waiting"
    if state.finished:
        state.phase = "it has ended on the hosts; `dlctl attach` fetches its results"
    elif state.supervisor_host and any(each["is_supervised"] for each in statuses.values()):
        state.phase = f"{phase}, supervised by {state.supervisor_host}"
    else:
        state.phase = _UNSUPERVISED
    if len(gone) == len(hosts) and not (state.detached or state.finished):
        state.status = "stopped"


def _read_journal(
    state: RunState,
    config: AnyConfig,
    connector: Connector,
    offsets: dict[str, SpoolOffsets],
    apply: Callable[[Event], None],
) -> Statuses:
    def is_enough(statuses: Statuses) -> bool:
        standbys = quorum.standbys_for_launcher(statuses, state.standbys, state.launcher_epoch)
        return quorum.has_quorum(standbys, statuses, is_launcher=True)

    with contextlib.closing(open_election(state, config, connector)) as election:
        statuses = election.poll(run_hosts(config), is_enough)
        try:
            for event in missed_events(election, statuses, state, offsets):
                apply(event)
        except HostError as error:
            state.warnings.append(f"this may be out of date: {error.message}")
    return statuses
