"""This times a fault to the next step, for dlctl and torchrun on two hosts. It needs root.

Every contender may continue with one worker. Tuned torchrun has 5 s timeouts and a 1 s heartbeat.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support import wait_until
from tests.support.namespaces import NetworkLab

TARGETS = {
    "killed worker": 1.5,
    "frozen worker": 10,
    "host cut off": 10,
    "rank 0's host crashes": 10,
}
GIVE_UP_SECONDS, REPEATS = 45, 3
TUNED = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5,read_timeout=5"


def start_dlctl(lab, project, has_hook):
    noting = "hooks=[parts.py:Noting]" if has_hook else "optimizer=parts.py:noting_optimizer"
    flags = [f"--set={noting}", f"--env=STEPS={project.parent}/steps"]
    return [lab.start("train", "run.yaml", *flags, cwd=project)]


def start_torchrun(lab, project, tuned):
    nodes = []
    for host in ("h1", "h2"):
        conf = f"is_host={int(host == 'h1')}" + (f",{TUNED}" if tuned else "")
        flags = [f"--rdzv-endpoint={lab.addresses['h1']}:29400", f"--rdzv-conf={conf}"]
        flags += ["--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-id=bench", "--max-restarts=3"]
        flags += [f"--local-addr={lab.addresses[host]}", "stock.py"]
        variables = {
            "STEPS": f"{project.parent}/steps",
            "CHECKPOINT": f"{project.parent}/{host}.pt",
        }
        variables |= {"GLOO_SOCKET_IFNAME": "eth0", "GROUP_TIMEOUT": "5" if tuned else ""}
        command = [*lab.network.inside(host), sys.executable, "-m", "torch.distributed.run", *flags]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        nodes.append(subprocess.Popen(command, cwd=project, env=os.environ | variables, **quiet))
    return nodes


def measure(start, fault, *arguments):
    """Return the seconds to the next step and the steps repeated, or None if no step follows."""
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))
        (log := Path(folder, "steps")).touch()

        def steps():
            lines = map(str.split, log.read_text().split("\n")[:-1])
            return [(float(at), int(pid), int(rank), int(step)) for at, pid, rank, step in lines]

        launchers = start(lab, project, *arguments)
        try:
            wait_until(lambda: sum(rank == 1 for _, _, rank, _ in steps()) > 250, 120)
            pids = {rank: pid for _, pid, rank, _ in steps()}
            first_host = "h1" if pids[0] in lab.network.processes_of("h1") else "h2"
            began, known = time.time(), {pid for _, pid, _, _ in steps()}
            match fault:
                case "killed worker" | "frozen worker":
                    os.kill(pids[1], signal.SIGKILL if fault == "killed worker" else signal.SIGSTOP)
                case "host cut off":
                    lab.cut("h2")
                case _:
                    lab.crash(first_host)
            while not (new := [each for each in steps() if each[1] not in known]):
                if time.time() - began > GIVE_UP_SECONDS:
                    return None
                time.sleep(0.2)
            reached = max(step for _, pid, _, step in steps() if pid in known)
            return new[0][0] - began, max(0, reached + 1 - new[0][3])
        finally:
            for node in lab.addresses:
                for pid in lab.network.processes_of(node):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            for launcher in launchers:
                launcher.communicate()


def measure_dlctl(fault, has_hook):
    """Return the median of the seconds, and the most steps that were repeated."""
    runs = [measure(start_dlctl, fault, has_hook) or (float("inf"), 0) for _ in range(REPEATS)]
    return median(each[0] for each in runs), max(each[1] for each in runs)


def shown(result):
    return f"{result[0]:.1f} s, {result[1]} again" if result else f"none in {GIVE_UP_SECONDS} s"


def main():
    met = True
    print(f"{'':25}{'dlctl':24}{'dlctl, with a hook':24}{'torchrun':24}torchrun, tuned")
    for fault, target in TARGETS.items():
        ours = [measure_dlctl(fault, has_hook) for has_hook in (False, True)]
        met &= all(seconds <= target and again <= 1 for seconds, again in ours)
        theirs = (
            [] if "--alone" in sys.argv else [measure(start_torchrun, fault, t) for t in (0, 1)]
        )
        print(
            f"{fault:24}",
            *(f"{shown(each):23}" for each in [*ours, *theirs]),
            flush=True,
        )
    return met


if __name__ == "__main__":
    sys.exit(not main())
