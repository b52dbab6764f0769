"""Provides `dlctl.stacks`, which gets the Python stack of every task of a running run."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError, SpecError
from dlctl.launch.detached.peek import AgentSnapshot, peek_at_hosts
from dlctl.launch.slurm.allocation import nodes_of_hosts
from dlctl.launch.slurm.commands import Slurm
from dlctl.launch.supervisor.stack_dump import format_stack_dump
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.records.slurm_job import SlurmJob
from dlctl.spec.load.spec_file import PathLike
from dlctl.spec.load.stored import parse_stored_config


@dataclass(frozen=True)
class TaskStack:
    """The stack of one task's main thread, as text. If it is empty, `problem` says why."""

    task: str
    host: str
    stack: str
    problem: str | None = None


def stacks(run: PathLike) -> list[TaskStack]:
    """Return the stack of each task, in rank order, as `dlctl stacks` does. The run goes on."""
    return read_stacks(RunFolder.find(run), Connector())


def read_stacks(folder: RunFolder, connector: Connector) -> list[TaskStack]:
    state, run = read_state(folder), shlex.quote(display_path(folder.path))
    if state.has_ended or not (state.tasks and state.launches):
        why = f"it has {state.status}" if state.has_ended else "none has started"
        raise SpecError(f"{folder.path.name} has no running task: {why}", f"see dlctl status {run}")
    config = parse_stored_config(folder.read_run_file())
    if job := SlurmJob.of(folder):
        if job.remote_folder:
            raise SpecError("stacks cannot be read through slurm.login", "see the run's logs")
        nodes = Slurm().nodes(Slurm().job(job.id))
        connector.use_allocation(job.id, nodes_of_hosts(config.cluster, nodes))
    offsets = {task.host: state.offsets.get(task.host, {}) for task in state.tasks.values()}
    snapshots = dict(peek_at_hosts(state, config, connector, offsets, stacks=True))
    errors = [each for each in snapshots.values() if isinstance(each, DlctlError)]
    if len(errors) == len(snapshots):
        raise HostError(errors[0].message, f"see dlctl status {run}", host=errors[0].host)
    return [_stack_of(name, task.host, snapshots[task.host]) for name, task in state.tasks.items()]


def _stack_of(task: str, host: str, snapshot: AgentSnapshot | DlctlError) -> TaskStack:
    if isinstance(snapshot, DlctlError):
        return TaskStack(task, host, "", snapshot.message)
    if stack := format_stack_dump(snapshot.stacks.get(task, "")):
        return TaskStack(task, host, stack)
    beat = next((each for each in snapshot.heartbeats if each["task"] == task), None)
    if beat is None:
        problem = "it is not running"
    elif beat["frozen"]:
        problem = "it is frozen by a signal"
    else:
        problem = "it gave no stack: it is starting, is not Python, or has script.watch: false"
    return TaskStack(task, host, "", problem)
