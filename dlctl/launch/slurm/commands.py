"""Calls Slurm's commands, here or on a login node, and parses what they print."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from dlctl.agent.commands import NOT_FOUND, run_command
from dlctl.errors import HostError, SpecError
from dlctl.protocol.rpc import CommandResult
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.cluster.slurm import parse_slurm_time

CommandRunner = Callable[[list[str], str], CommandResult]
"""Runs a command with this text as its input."""

SETTINGS_HINT = (
    "correct the cluster's `slurm` settings; `sinfo` lists the partitions and their limits"
)
_ENDED_STATES = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "UNKNOWN"),
)
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|\w*PerJob(Limit)?"
)
_FIELDS = (
    *("State", "Reason", "NodeList", "TimeLeft", "TimeLimit"),
    *("RestartCnt", "BatchFlag", "Partition", "Account"),
)
_SLURM_IS_DOWN = re.compile(r"(?i)unable to contact|timed out|configuration source|config file")


@dataclass(frozen=True)
class JobState:
    """What squeue says of a job. Slurm forgets an ended job, whose state is then UNKNOWN."""

    id: str
    state: str = "UNKNOWN"
    reason: str = ""
    node_list: str = ""
    seconds_left: float = math.inf
    time_limit: float = math.inf
    restarts: int = 0
    is_batch: bool = False
    partition: str | None = None
    account: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES

    @property
    def can_never_start(self) -> bool:
        return self.state == "PENDING" and bool(_NEVER_STARTS.fullmatch(self.reason))

    @property
    def why_it_never_starts(self) -> str:
        """Slurm's reason, with what that means if its name does not say."""
        is_too_large = self.reason.startswith("Partition") or "PerJob" in self.reason
        meaning = " (it asks for more nodes, time, GPUs or memory than a job may have)"
        return self.reason + meaning * is_too_large

    def describe(self) -> str:
        reason = f" ({self.reason})" if self.reason not in ("", "None") else ""
        return f"Slurm job {self.id} is {self.state}{reason}"


def run_here(command: list[str], stdin: str) -> CommandResult:
    return run_command(command, stdin, os.environ)


class Slurm:
    """The Slurm cluster whose commands `run` reaches. `where` names that machine in errors."""

    def __init__(self, run: CommandRunner = run_here, where: str = "this machine") -> None:
        self._run, self._where = run, where

    def submit(self, cluster: ClusterConfig, name: str, folder: str, script: str) -> str:
        """Queue a job that runs `script` in the run folder, and return the job's ID."""
        log = f"{folder}/logs/slurm.log".replace("%", "%%")
        own = [f"--chdir={folder}", f"--output={log}", "--open-mode=append"]
        command = [
            "sbatch",
            "--parsable",
            f"--job-name={name}",
            "--requeue",
            *_request(cluster),
            *own,
        ]
        result = self._run(command, script)
        if result["code"] not in (0, NOT_FOUND) and not _SLURM_IS_DOWN.search(result["stderr"]):
            lines = (line.removeprefix("sbatch: ") for line in result["stderr"].splitlines())
            reason = "; ".join(line.removeprefix("error: ") for line in lines)
            raise SpecError(f"Slurm refused the job: {reason}", SETTINGS_HINT)
        # A site's plugin may print lines before the ID, and a federation adds its cluster's name.
        job = self._output_of(command, result).strip().rpartition("\n")[2].partition(";")[0]
        if not job.isdecimal():
            problem = f"sbatch printed no job ID, but {job[:200]!r}"
            raise HostError(problem, "check `squeue` for a job that it may have queued")
        return job

    def job(self, job: str) -> JobState:
        columns = ",".join(f"{field}:|" for field in _FIELDS)
        command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}"]
        result = self._run(command, "")
        if "Invalid job id" in result["stderr"] or not self._output_of(command, result).strip():
            return JobState(job)
        found = dict(zip(_FIELDS, result["stdout"].split("|"), strict=False))
        return JobState(
            job,
            state=found["State"],
            reason=found["Reason"],
            node_list=found["NodeList"],
            seconds_left=_seconds(found["TimeLeft"]),
            time_limit=_seconds(found["TimeLimit"]),
            restarts=int(found["RestartCnt"]),
            is_batch=found["BatchFlag"] == "1",
            partition=found["Partition"],
            account=None if found["Account"] in ("", "(null)") else found["Account"],
        )

    def nodes(self, job: JobState) -> list[str]:
        return self._output(["scontrol", "show", "hostnames", job.node_list]).split()

    def largest_memory(self, partition: str | None) -> int | None:
        """Return the RAM of the partition's largest node, unless Slurm does not keep count."""
        command = ["sinfo", "--noheader", "--Node", "--format=%m"]
        listed = self._output(command + ([f"--partition={partition}"] if partition else []))
        most = max(map(int, re.findall(r"[0-9]+", listed)), default=0)
        return most << 20 if most > 1 else None

    def cancel(self, job: str) -> None:
        self._output(["scancel", "--quiet", job])

    def requeue(self, job: str) -> None:
        self._output(["scontrol", "requeue", job])

    def _output(self, command: list[str]) -> str:
        return self._output_of(command, self._run(command, ""))

    def _output_of(self, command: list[str], result: CommandResult) -> str:
        if result["code"] == NOT_FOUND:
            raise HostError(
                f"{self._where} has no {command[0]}, so it cannot reach Slurm",
                "run dlctl on a login node, or name one with --set cluster.slurm.login=HOST",
            )
        if result["code"]:
            reason = result["stderr"].strip().rpartition("\n")[2]
            raise HostError(
                f"{command[0]} failed on {self._where}: {reason}", "check `sinfo` there"
            )
        return result["stdout"]


def _request(cluster: ClusterConfig) -> list[str]:
    """Return sbatch's options. They go on its command line, where no shell reads them."""
    settings, hosts = cluster.slurm, list(cluster.host_settings())
    assert settings
    options = {
        "nodes": len(hosts),
        "nodelist": None if cluster.takes_any_nodes else ",".join(hosts),
        "gpus-per-node": settings.gpus_per_node,
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.time and math.ceil(settings.time / 60),
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value), *settings.options]


def _seconds(text: str) -> float:
    """Parse a duration that squeue has printed.

    squeue leaves out the hours of a short time, and prints a word if there is no limit.
    """
    seconds = parse_slurm_time(f"0:{text:0>5}" if text.count(":") == 1 else text)
    return math.inf if seconds is None else seconds
