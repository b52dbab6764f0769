"""Follows a run whose supervisor is in a Slurm job. Slurm's queue says whether it goes on."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import logging
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, HostError, SpecError, StoppedError, TrainingError
from dlctl.launch.slurm.commands import SETTINGS_HINT, JobState
from dlctl.launch.slurm.login_node import LoginNode, login_node_for
from dlctl.protocol.events import EndEvent, EndStatus, Event
from dlctl.protocol.files import remove_tree
from dlctl.protocol.task_events import ErrorRecord
from dlctl.records.event_log import EventReader, read_state
from dlctl.records.event_writer import AlreadySupervisedError, EventListener, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.records.logs import LogReader
from dlctl.records.paths import display_path
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState
from dlctl.spec.load.stored import parse_stored_config

logger = logging.getLogger(__name__)

RESUME_HERE = "dlctl train --resume ."
_REFUSAL_SECONDS = 120
_UNREMARKABLE_STATES = ("RUNNING", "COMPLETING", "COMPLETED", "UNKNOWN")
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 5
_MIN_QUERY_SECONDS, _MAX_QUERY_SECONDS = 0.5, 30
"""Sites ask users to spare the controller, so squeue is called less often while nothing changes."""


class JobFollower:
    """Keeps a run folder up to date with its job, and records the end if the job could not."""

    def __init__(self, folder: RunFolder, job: SlurmJob, login: LoginNode) -> None:
        self._folder, self._job, self._login = folder, job, login
        self._job_state = JobState(job.id, job.outcome or "PENDING")
        self._changed_at = self._next_query = time.monotonic()

    def status(self) -> RunState:
        """Return the run's state, with the job's in place of a phase while the job waits."""
        if not self._job.outcome:
            with self._folder_lock():
                self._query(read_state(self._folder))
                if not self._job.outcome:  # the events may have named new tasks
                    tasks = list(read_state(self._folder).tasks)
                    self._login.update(self._folder, self._job, tasks)
        return with_job_state(read_state(self._folder), self._job_state)

    def follow(
        self,
        listener: EventListener,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> RunState:
        """Pass new events and output to `listener`, until the job has left the queue."""
        events, logs = EventReader(self._folder), LogReader(self._folder)
        for _ in events:  # catch up, without showing old events
            pass
        logs.skip_to_end()
        shown, is_offline = "", False

        def show(event: Event) -> None:
            event["time"] = time.time()
            listener(event, with_job_state(events.state, self._job_state))

        show({"type": "attached"})
        while True:
            try:
                with self._folder_lock():
                    self._poll(events.state, should_stop())
            except HostError as error:
                logger.info("cannot reach Slurm: %s", error.message)
                if should_stop() or not shown:
                    raise
                if not is_offline:
                    show({"type": "outage", "over": False})
                is_offline = True
                time.sleep(_RETRY_SECONDS)
                continue
            if is_offline:
                show({"type": "outage", "over": True})
            is_offline, text = False, self._job_state.describe()
            if text != shown and self._job_state.state not in _UNREMARKABLE_STATES:
                show({"type": "slurm", "job": self._job.id, "text": text})
            shown = text
            for task, output in logs if self._job.outcome else logs.next_pieces():
                listener({"type": "output", "task": task, "text": output}, events.state)
            for event in events:
                if event["type"] == "end" and event["error"]:
                    self._name_folder_in(event["error"])
                listener(event, events.state)
                if event["type"] in ("run", "end"):
                    self._changed_at = self._next_query = time.monotonic()
            if self._job.outcome:
                return events.state
            time.sleep(_MIN_QUERY_SECONDS if should_stop() else _POLL_SECONDS)

    @contextlib.contextmanager
    def _folder_lock(self) -> Iterator[None]:
        """Lock the run folder, and notice if another command has finished the job.

        Several commands may follow one run. One of them may finish it, and even resume it.
        """
        descriptor = os.open(self._folder.path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            stored = SlurmJob.of(self._folder)
            if stored is None or stored.outcome or stored.id != self._job.id:
                self._job.outcome = (stored and stored.outcome) or "UNKNOWN"
                self._job_state = JobState(self._job.id, self._job.outcome)
            yield
        finally:
            os.close(descriptor)

    def _poll(self, state: RunState, is_stopping: bool) -> None:
        if self._job.outcome:
            return
        if is_stopping:
            # This needs no controller. It is repeated, as a job that has just started removes it.
            self._login.request_stop(self._folder, self._job)
        if time.monotonic() >= self._next_query or is_stopping:
            self._query(state)
        else:
            self._login.update(self._folder, self._job, list(state.tasks))
        if is_stopping and not self._job.outcome and self._job_state.state != "RUNNING":
            if self._job.is_submitted_by_dlctl:
                self._login.slurm.cancel(self._job.id)
            elif self._job_state.state == "PENDING":
                problem = f"the run waits in a job of your own: {self._job_state.describe()}"
                raise HostError(problem, f"end that job with: scancel {self._job.id}")

    def _query(self, state: RunState) -> None:
        if self._job.outcome:
            return
        before, self._job_state = self._job_state, self._login.slurm.job(self._job.id)
        now = time.monotonic()
        if self._job_state.describe() != before.describe():
            self._changed_at = now
        pause = max(_MIN_QUERY_SECONDS, (now - self._changed_at) / 5)
        self._next_query = now + min(pause, _MAX_QUERY_SECONDS)
        # Later on, the same reasons may only mean that nodes are down for a while.
        is_new = state.phase == "queued" and time.time() - state.launched_at < _REFUSAL_SECONDS
        if self._job_state.can_never_start and is_new:
            self._login.slurm.cancel(self._job.id)
            self._finish("CANCELLED")
        elif self._job_state.has_ended:
            self._finish(self._job_state.state)
        elif self._run_ended_before_job(state):
            self._finish("COMPLETED")
        else:
            self._login.update(self._folder, self._job, list(state.tasks))

    def _run_ended_before_job(self, state: RunState) -> bool:
        """Return whether the run is over, though its job is not.

        A job of the user's may go on to other work. If it was requeued, it resumes the run.
        """
        if self._job.is_submitted_by_dlctl or not state.has_ended:
            return False
        job = self._job_state
        is_same_start = job.state == "RUNNING" and job.restarts == self._job.restarts
        return state.status != "stopped" or (is_same_start and not self._folder.is_supervised)

    def _finish(self, outcome: str) -> None:
        folder, job = self._folder, self._job
        has_results = self._login.fetch(folder, job)
        with (
            contextlib.suppress(AlreadySupervisedError),
            contextlib.closing(EventWriter(folder)) as writer,
        ):
            if not has_results:
                problem = "the run's folder on the login node is gone, and its results with it"
                error = HostError(problem, f"go on from what is here with: {RESUME_HERE}")
                writer.write({"type": "end", "status": "failed", "error": error.to_record()})
            elif not writer.state.has_ended:
                writer.write(self._end_event())
        job.outcome = outcome
        job.save(folder)
        remove_tree(folder.staged)
        self._login.forget(job)

    def _end_event(self) -> EndEvent:
        job, resume = self._job_state, f"go on with: {RESUME_HERE}"
        error: DlctlError = TrainingError(job.describe(), f"see {self._folder.slurm_log}", resume)
        if job.can_never_start:
            problem = (
                f"Slurm would never start the job, so it was cancelled: {job.why_it_never_starts}"
            )
            error = SpecError(problem, SETTINGS_HINT)
        elif job.state in ("CANCELLED", "PREEMPTED", "TIMEOUT", "UNKNOWN"):
            error = StoppedError(f"stopped, as {job.describe()}", resume)
            error.exit_code = 128 + signal.SIGTERM
        status: EndStatus = "stopped" if isinstance(error, StoppedError) else "failed"
        return {"type": "end", "status": status, "error": error.to_record()}

    def _name_folder_in(self, error: ErrorRecord) -> None:
        """Put the run folder's path in the error's hints, where the job has written `.`."""
        command = f"dlctl train --resume {shlex.quote(display_path(self._folder.path))}"
        error["hints"] = [
            hint.removesuffix(RESUME_HERE) + command if hint.endswith(RESUME_HERE) else hint
            for hint in error["hints"]
        ]


def with_job_state(state: RunState, queued: JobState) -> RunState:
    """Return the state as users should see it: a run whose job is in the queue is waiting."""
    is_between_jobs = state.status == "stopped" or not state.tasks
    if queued.has_ended or (queued.state == "RUNNING" and not is_between_jobs):
        return state
    if state.status in ("succeeded", "failed"):
        return state
    shown = copy.copy(state)
    shown.status, shown.phase, shown.failure, shown.tasks = "waiting", queued.describe(), None, {}
    return shown


@contextlib.contextmanager
def follower_of(folder: RunFolder, job: SlurmJob, connector: Connector) -> Iterator[JobFollower]:
    is_staged = not job.outcome and (staged := RunFolder(folder.staged)).run_file.exists()
    cluster = parse_stored_config((staged if is_staged else folder).read_run_file()).cluster
    with contextlib.closing(login_node_for(cluster, connector)) as login:
        yield JobFollower(folder, job, login)
