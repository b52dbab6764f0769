"""This module runs a real Slurm cluster in network namespaces, with one home for all nodes."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time

import pytest

from tests.support import command, wait_until
from tests.support.lab import MARK
from tests.support.namespaces import NetworkLab

NODES = ["n1", "n2"]


class SlurmLab(NetworkLab):
    """This is a lab whose launcher is on the login node. The nodes have no SSH server.

    Each node has two GPUs that only Slurm knows of. `hpc` is the login node over SSH.
    """

    def __init__(self, folder):
        if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
            pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
        super().__init__(folder, hosts=[])
        self._state = folder / "slurm"
        self.variables = {"SLURM_CONF": str(self._state / "slurm.conf")}
        for number, node in enumerate(NODES, 2):
            self.addresses[node] = f"10.77.0.{number}"
            self.network.plug(node, "eth0", f"{self.addresses[node]}/24", "lan")
        try:
            self._configure()
            self._start_daemons()
            login = {"address": self.addresses["head"], "prefix": self.inside("head")}
            self.add_host("hpc", variables=self.variables, **login)
        except BaseException:
            self.__exit__()
            raise

    def start(self, *arguments, env=None, **options):
        return super().start(*arguments, env=self.variables | (env or {}), **options)

    def slurm(self, *arguments, cwd=None):
        """Run a command on the login node, and return its output."""
        env = os.environ | self.variables | {"HOME": str(self.home), MARK: self._mark}
        process = subprocess.Popen(
            [*self.inside("head"), *map(str, arguments)],
            cwd=cwd or self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        outcome = command.finish(process)
        assert outcome.code == 0, outcome
        return outcome.stdout.strip()

    def queue(self):
        """Return the state of each job in the queue, by its ID."""
        return dict(map(str.split, self.slurm("squeue", "-h", "-o", "%i %T").splitlines()))

    def start_requeued(self, job):
        """Wait until the job is back in the queue, and spare it Slurm's two minutes of delay."""
        wait_until(lambda: self.queue().get(job) == "PENDING", 120)
        time.sleep(2)  # a node refuses a job in the second in which it revoked it
        self.slurm("scontrol", "update", f"jobid={job}", "starttime=now")

    def processes_on_login_node(self):
        """Return the command lines of the Python processes there."""
        there = set(self.network.processes_of("head"))
        found = (each for each in self.processes() if each.pid in there)
        return [each.cmdline() for each in found if each.name().startswith("python")]

    def _configure(self):
        state = self._state
        (state / "controller").mkdir(parents=True)
        (state / "munge.key").touch(0o600)
        (state / "munge.key").write_bytes(secrets.token_bytes(64))
        settings = {
            "ClusterName": "lab",
            "SlurmctldHost": f"head({self.addresses['head']})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={self._munge_socket}",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "GresTypes": "gpu",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "ReturnToService": 2,
            "KillWait": 20,
            "StateSaveLocation": state / "controller",
            "SlurmctldPidFile": state / "head.pid",
            "SlurmctldLogFile": state / "head.log",
            "SlurmdSpoolDir": state / "%n",
            "SlurmdPidFile": state / "%n.pid",
            "SlurmdLogFile": state / "%n.log",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for node in NODES:
            size = "CPUs=2 RealMemory=8000 Gres=gpu:2"
            lines.append(f"NodeName={node} NodeAddr={self.addresses[node]} {size}")
        lines.append("PartitionName=main Nodes=ALL Default=YES State=UP MaxTime=1-0")
        (state / "slurm.conf").write_text("\n".join([*lines, ""]))
        (state / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # slurmd cannot detect one

    @property
    def _munge_socket(self):
        return f"/tmp/munge-{self._mark}"  # a path in the lab's folder may be too long

    def _start_daemons(self):
        munged = ["munged", "--force", f"--origin={self.addresses['head']}"]
        munged += [
            f"--{kind}-file={self._state}/munge.{kind}" for kind in ("key", "pid", "log", "seed")
        ]
        self.slurm(*munged, f"--socket={self._munge_socket}")
        for node, daemon in [("head", "slurmctld"), *((node, "slurmd") for node in NODES)]:
            naming = ["unshare", "--uts", "sh", "-c", f'hostname {node}; exec "$0"', daemon]
            env = self.variables | {"PATH": os.environ["PATH"]}
            subprocess.run([*self.network.inside(node), *naming], env=env, check=True)
        wait_until(lambda: self.slurm("sinfo", "-h", "-o", "%T") == "idle", 60)

    def __exit__(self, *exception):
        for node in self.addresses:
            for process in self.network.processes_of(node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
        for path in (self._munge_socket, f"{self._munge_socket}.lock"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        super().__exit__(*exception)
