"""This times the command to the first training step, on two namespace hosts. It needs root.

The other launchers are started over SSH, and find the project already on the hosts.
"""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support.command import DLCTL
from tests.support.namespaces import NetworkLab
from tests.support.sshd import free_port

REPEATS = 11
BARE, UNCACHED = "bare ssh + python", "dlctl, run file, new verdict"


class Bench:
    def __init__(self, lab, folder):
        self._lab, self._steps = lab, folder / "steps"
        self._project = shutil.copytree(Path(__file__).with_name("project"), folder / "project")
        self._ssh = ["ssh", "-F", str(lab.config), "-i", str(lab.home / ".ssh/id_ed25519")]
        self._ssh += ["-o", f"UserKnownHostsFile={lab.known_hosts}"]
        self.inside = lab.inside("head")
        for server in lab.servers.values():  # torchrunx takes no alias
            lab.add_alias(server.address, server.address, server.port)

    def seconds_of(self, *commands):
        self._steps.write_text("")
        variables = os.environ | {"HOME": str(self._lab.home), "STEPS": str(self._steps)}
        variables["GLOO_SOCKET_IFNAME"] = "eth0"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        inside, began = self.inside, time.time()
        started = [
            subprocess.Popen([*inside, *command], cwd=self._project, env=variables, **options)
            for command in commands
        ]
        for process in started:
            said = process.communicate(timeout=120)[0]
            assert process.returncode == 0, said
        return max(map(float, self._steps.read_text().split())) - began

    def over_ssh(self, arguments):
        """`arguments(rank, address, port)` gives variables, and what follows `python`."""
        port, commands = free_port(), []
        for rank, host in enumerate(("h1", "h2")):
            variables, words = arguments(rank, self._lab.addresses["h1"], port)
            variables += ["GLOO_SOCKET_IFNAME=eth0", f"STEPS={self._steps}"]
            line = shlex.join(["env", "-C", str(self._project), *variables, sys.executable, *words])
            commands.append([*self._ssh, host, line])
        return self.seconds_of(*commands)

    def torchrunx(self):
        hosts = [server.address for server in self._lab.servers.values()]
        return self.seconds_of([sys.executable, "with_torchrunx.py", *hosts])

    def dlctl(self, *arguments):
        return self.seconds_of([*DLCTL, "train", *arguments, "--hosts=h1,h2", "--env=STEPS"])


def bare(rank, address, port):
    variables = [f"RANK={rank}", "WORLD_SIZE=2", f"MASTER_ADDR={address}", f"MASTER_PORT={port}"]
    return variables, ["ddp.py"]


def torchrun(rank, address, port):
    flags = [
        "--nnodes=2",
        f"--node-rank={rank}",
        f"--master-addr={address}",
        f"--master-port={port}",
    ]
    return [], ["-m", "torch.distributed.run", *flags, "ddp.py"]


def accelerate(rank, address, port):
    """Launch with accelerate. Without --multi_gpu it sets no rank, so the script is given one."""
    flags = ["--num_machines=2", "--num_processes=2", f"--machine_rank={rank}", "--cpu"]
    flags += [f"--main_process_ip={address}", f"--main_process_port={port}"]
    return bare(rank, address, port)[0], ["-m", "accelerate.commands.launch", *flags, "ddp.py"]


def main():
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        bench, seeds = Bench(lab, Path(folder)), itertools.count(1)
        contenders = {
            BARE: lambda: bench.over_ssh(bare),
            "dlctl, script": lambda: bench.dlctl("ddp.py"),
            "dlctl, run file": lambda: bench.dlctl("run.yaml"),
            UNCACHED: lambda: bench.dlctl("run.yaml", f"--set=training.seed={next(seeds)}"),
            "accelerate": lambda: bench.over_ssh(accelerate),
            "torchrun": lambda: bench.over_ssh(torchrun),
            "torchrunx": bench.torchrunx,
        }
        in_turns(contenders, 1)  # fills the caches
        results = in_turns(contenders, REPEATS)
    print_table("Seconds to the first step", results, BARE)
    targets = Targets()
    targets.at_most("script / bare ssh", ratio(results, "dlctl, script", BARE), 1.15)
    for peer in ("torchrun", "torchrunx"):
        targets.at_most(f"script / {peer}", ratio(results, "dlctl, script", peer), 1)
    targets.at_most("run file / torchrun", ratio(results, "dlctl, run file", "torchrun"), 1)
    targets.at_most("with a new verdict", ratio(results, UNCACHED, "torchrun"), 1.5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
