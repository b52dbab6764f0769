"""Runs a launch on the nodes of the Slurm job that this process is in."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TypeVar

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, SpecError, StoppedError
from dlctl.launch.slurm.commands import JobState, Slurm
from dlctl.protocol.events import Event
from dlctl.protocol.files import write_atomically
from dlctl.protocol.output_names import is_log
from dlctl.records.event_writer import EventListener, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.records.slurm_job import SlurmJob
from dlctl.records.state import RunState
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.cluster.slurm import SlurmSettings, jobs_for_any_nodes
from dlctl.spec.placement.roles import nproc_per_node
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=AnyConfig)

_MARGIN_SHARE, _MIN_MARGIN_SECONDS, _MAX_MARGIN_SECONDS = 0.1, 20, 600
"""A run stops this long before its time limit, so that it can save."""
_AT_TIME_LIMIT = "stopped at the time limit of its Slurm job"


def current_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def with_worker_for_each_gpu(config: Config, gpus: int | None) -> Config:
    """Set `nproc_per_node`, unless the user has, or has listed the tasks."""
    if not (gpus and config.cluster.takes_any_nodes) or nproc_per_node(config):
        return config
    section = "training" if isinstance(config, RunConfig) else "script"
    changed = getattr(config, section).model_copy(update={"nproc_per_node": gpus})
    return config.model_copy(update={section: changed})  # type: ignore[return-value]


def nodes_of_hosts(cluster: ClusterConfig, nodes: list[str]) -> Mapping[str, str]:
    """Return the node of each of the cluster's hosts."""
    hosts = list(cluster.host_settings())
    if cluster.takes_any_nodes:
        return dict(zip(hosts, nodes, strict=False))
    if outside := [host for host in hosts if host not in nodes]:
        problem = f"{outside[0]} is not a node of this Slurm job, which has {', '.join(nodes[:9])}"
        raise SpecError(problem, "leave the hosts out, and the run takes all of the job's nodes")
    return {host: host for host in hosts}


class Allocation:
    """The Slurm job that this process is in.

    `settings_digest` is given in a user's job, and not in one that dlctl submitted.
    """

    def __init__(self, job_id: str, settings_digest: str | None = None) -> None:
        self._settings_digest = settings_digest
        self._slurm = Slurm()
        self.job = self._slurm.job(job_id)
        if self.job.state != "RUNNING":
            problem = f"SLURM_JOB_ID is set, but {self.job.describe()}"
            raise SpecError(problem, "leave this shell, or unset SLURM_JOB_ID, to submit a new job")
        self._nodes = self._slurm.nodes(self.job)
        self._gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0) or _requested_gpus()
        self._closed = threading.Event()
        self._has_progressed = self._is_at_limit = False
        self._first_step: int | None = None

    def fit(self, config: Config) -> Config:
        """Return the settings with the job's nodes and GPUs in place of those that they ask for."""
        cluster, job = config.cluster, self.job
        changes: dict[str, object] = {}
        if self._settings_digest:  # a later --resume then asks for a job like this one
            limit = job.time_limit if 60 <= job.time_limit < math.inf else None
            changes = {"gpus_per_node": self._gpus or None, "time": limit}
            changes |= {"partition": job.partition, "account": job.account}
        jobs = cluster.jobs
        if cluster.takes_any_nodes:
            changes["nodes"], jobs = len(self._nodes), jobs_for_any_nodes(len(self._nodes))
        slurm = (cluster.slurm or SlurmSettings()).model_copy(update=changes)
        cluster = cluster.model_copy(update={"slurm": slurm, "jobs": jobs})
        fitted: Config = config.model_copy(update={"cluster": cluster})  # type: ignore[assignment]
        return with_worker_for_each_gpu(fitted, self._gpus)

    def connect(self, cluster: ClusterConfig, connector: Connector) -> None:
        self._hosts = nodes_of_hosts(cluster, self._nodes)
        connector.use_allocation(self.job.id, self._hosts)

    def describe(self) -> Event:
        names = [n if n == host else f"{n} ({host})" for host, n in self._hosts.items()]
        more = f" and {len(names) - 16} more" if names[16:] else ""
        text = f"Slurm job {self.job.id} is RUNNING on {', '.join(names[:16])}{more}"
        return {"type": "slurm", "job": self.job.id, "text": text}

    def warnings(self, state: RunState) -> list[str]:
        """Warn if the run would train on CPUs, though the job has GPUs."""
        if not self._gpus or any(host["resources"]["gpus"] for host in state.hosts.values()):
            return []
        return [
            "Slurm gave the job GPUs, but nvidia-smi and torch find none there, so it uses CPUs"
        ]

    @contextlib.contextmanager
    def watching(self, folder: RunFolder) -> Iterator[EventListener]:
        """Stop the launch in this block before the time limit, and then queue the job again."""
        if self._settings_digest:
            SlurmJob(
                self.job.id,
                is_submitted_by_dlctl=False,
                settings_digest=self._settings_digest,
                restarts=self.job.restarts,
            ).save(folder)
        try:
            yield self._on_event
        except StoppedError as stop:
            if self._is_at_limit:
                self._requeue(folder, stop)
            raise
        finally:
            self._closed.set()

    def _on_event(self, event: Event, state: RunState) -> None:
        if event["type"] == "supervisor":
            folder = RunFolder(state.folder)
            threading.Thread(target=self._stop_in_time, args=(folder,), daemon=True).start()
        elif event["type"] == "plan" and self._first_step is None:
            self._first_step = state.step
        elif event["type"] == "fetched" and self._first_step is not None:
            self._has_progressed |= event["step"] > self._first_step
        elif event["type"] == "outputs" and state.has_trained:
            self._has_progressed |= not all(map(is_log, event["names"]))

    def _requeue(self, folder: RunFolder, error: StoppedError) -> None:
        """Queue the job again, unless the run saved nothing in it and so would never finish."""
        if not self.job.is_batch:
            problem = "it is not a batch job"
        elif not self._has_progressed:
            problem = "the run saved nothing new in it; "
            problem += "raise cluster.slurm.time, or name a script's --outputs"
        else:
            try:
                self._slurm.requeue(self.job.id)
                return
            except DlctlError as refusal:
                problem = refusal.message
        error.hints.insert(0, f"the job was not queued again, as {problem}")
        if folder.events.exists():
            with contextlib.closing(EventWriter(folder)) as writer:
                writer.write({"type": "end", "status": "stopped", "error": error.to_record()})

    def _stop_in_time(self, folder: RunFolder) -> None:
        """Stop the run shortly before the time limit, which an administrator may yet raise."""
        job, asked_at = self.job, time.monotonic()
        with contextlib.suppress(DlctlError):
            job = self._slurm.job(job.id)
        while (wait := _seconds_until_stop(job) - (time.monotonic() - asked_at)) > 1:
            if self._closed.wait(min(wait, 600)):
                return
            with contextlib.suppress(DlctlError):
                job, asked_at = self._slurm.job(job.id), time.monotonic()
        if not folder.stop_request.exists():
            logger.info("stopping, as the job's time is nearly up")
            self._is_at_limit = True
            write_atomically(folder.stop_request, _AT_TIME_LIMIT.encode())


def _seconds_until_stop(job: JobState) -> float:
    margin = min(max(_MARGIN_SHARE * job.time_limit, _MIN_MARGIN_SECONDS), _MAX_MARGIN_SECONDS)
    return job.seconds_left - margin


def _requested_gpus() -> int:
    """Return the GPUs on each node that the job asked for.

    Under salloc, the shell is not on a node, and has only the request, like `a100:4`.
    """
    count = os.environ.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]
    return int(count) if count.isdecimal() else 0
