"""This times a fault to the next step on three hosts, with the launcher cut off. It needs root.

The same faults with the launcher connected are the comparison. faults.recovery has torchrun's.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support import wait_until
from tests.support.live_run import LiveRun, RunOnHosts
from tests.support.namespaces import NetworkLab

TARGETS = {"A worker is killed": 2, "The supervisor's host, also rank 0's, crashes": 20}
REPEATS = 5
HOSTS = ["h1", "h2", "h3"]


def measure(is_cut_off):
    """Return the seconds to the next step after each of the faults, in turn."""
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab"), HOSTS) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))
        (log := Path(folder, "steps")).touch()

        def steps():
            lines = map(str.split, log.read_text().split("\n")[:-1])
            return [(float(at), int(pid), int(rank)) for at, pid, rank, _ in lines]

        def seconds_after(fault):
            time.sleep(2)
            pids = {rank: pid for _, pid, rank in steps()}
            known, began = {pid for _, pid, _ in steps()}, time.time()
            fault(pids)
            new = wait_until(lambda: [at for at, pid, _ in steps() if pid not in known])
            return new[0] - began

        run = LiveRun(lab, project, {})
        flags = ["--set=hooks=[parts.py:Noting]", f"--env=STEPS={log}", "--hosts=h1,h2,h3"]
        started = run.dlctl("train", "run.yaml", "--run-dir=out", "--detach", *flags)
        assert started.code == 0, started
        run.wait_for_steps()
        if is_cut_off:
            lab.cut("head")
            assert RunOnHosts(run).wait_for_supervisor() == "h1"
        killed = seconds_after(lambda pids: os.kill(pids[2], signal.SIGKILL))
        return killed, seconds_after(lambda pids: lab.crash("h1"))


def main():
    results = {False: [], True: []}
    for _ in range(REPEATS):
        for is_cut_off, each in results.items():
            each.append(measure(is_cut_off))
    print(f"{'seconds: median (worst)':48}{'launcher cut off':20}{'connected':20}ratio  target")
    met = True
    for number, (fault, target) in enumerate(TARGETS.items()):
        away, present = ([each[number] for each in results[key]] for key in (True, False))
        cells = "".join(f"{f'{median(s):.1f} ({max(s):.1f})':20}" for s in (away, present))
        print(f"{fault:48}{cells}{median(away) / median(present):<7.2f}{target}")
        met &= max(away) <= target
    return met


if __name__ == "__main__":
    sys.exit(not main())
