"""The backend for the nodes of a Slurm allocation, which are reached with srun."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dlctl.backends.base import Backend, LoginOptions
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.stream import Stream

# srun would take these as a request, in place of all that the job has on the node.
_REQUEST_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER", "SLURM_TRES_PER", "SLURM_GPUS"),
    *("SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_LABELIO", "SRUN_", "SSH_"),
)


class SlurmBackend(Backend):
    """Runs each command as a step of a job that already has its nodes.

    `nodes` has the node of each host. The nodes share this machine's files, Python and variables.
    """

    is_local = True

    def __init__(self, login: LoginOptions, job: str, nodes: Mapping[str, str]) -> None:
        super().__init__(login)
        self._job, self._nodes = job, nodes

    def handles(self, host: str, settings: HostSettings) -> bool:
        return host in self._nodes

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        unset = [f"--unset={name}" for name in os.environ if name.startswith(_REQUEST_VARIABLES)]
        step = [
            f"--jobid={self._job}",
            f"--nodelist={self._nodes[host]}",
            "--nodes=1",
            "--ntasks=1",
        ]
        step += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
        step += ["--unbuffered", "--quiet", "--chdir=/", "--job-name=dlctl"]
        # When a job ends, every process gets SIGTERM. Only the supervisor should act on it.
        shell = ["/bin/sh", "-c", f"trap '' TERM; {command}"]
        return ProcessStream(["env", *unset, "srun", *step, *shell])
