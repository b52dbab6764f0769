"""Measures what supervising a run file costs on 4 and on 40 hosts, in the launcher and on a host.

Each step sleeps, as if it waited for a GPU. The launcher is then suspended, as a laptop's is, so
that a host takes over. 40 hosts need about 12 GB of RAM.
"""

import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.figures import Targets, spread
from tests.support import command, wait_until
from tests.support.lab import Lab
from tests.support.live_run import LiveRun, RunOnHosts

REPEATS, SECONDS = 3, 10
HOSTS = [f"node{number}" for number in range(40)]
HOOK = "import time\nclass Sleep:\n    def post_update(self, context): time.sleep(0.5)\n"


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def percent_of_a_core(pid, run):
    before, steps = cpu_seconds(pid), len(run.events("progress"))
    time.sleep(SECONDS)
    used = cpu_seconds(pid) - before
    assert len(run.events("progress")) > steps and len(run.events("generation")) == 1
    return 100 * used / SECONDS


def measure(count):
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder, "lab"), HOSTS[:count]) as lab:
        project = shutil.copytree(Path(__file__).parents[1] / "faults/project", Path(folder, "p"))
        (project / "sleep.py").write_text(HOOK)
        settings = ["hooks=[sleep.py:Sleep]", "training.batch_size=4", "recovery.host_timeout=20s"]
        run, flags = LiveRun(lab, project, {}), [f"--set={each}" for each in settings]
        flags += [f"--hosts={','.join(HOSTS[:count])}", "--run-dir=out", "--no-memory-check"]
        launcher = run.start("train", "run.yaml", *flags)
        wait_until(lambda: run.events("progress") or launcher.poll() is not None, 300)
        assert launcher.poll() is None, command.finish(launcher)
        found = {"launcher, CPU seconds to the first step": cpu_seconds(launcher.pid)}
        found["launcher, % of a core in training"] = percent_of_a_core(launcher.pid, run)
        found["launcher, peak MB"] = peak_megabytes(launcher.pid)
        launcher.send_signal(signal.SIGSTOP)
        (on_hosts := RunOnHosts(run)).wait_for_supervisor()
        time.sleep(3)  # It reads what has happened meanwhile.
        pid = on_hosts.events("supervisor")[-1]["pid"]
        found["supervisor on a host, % of a core"] = percent_of_a_core(pid, on_hosts)
        found["supervisor on a host, peak MB"] = peak_megabytes(pid)
        launcher.kill()
        launcher.wait()
        return found


def main():
    targets, results = Targets(), {4: [], 40: []}
    for _ in range(REPEATS):
        for count, found in results.items():
            found.append(measure(count))
    print(f"{'':44}{'4 hosts':26}40 hosts")
    for what in results[4][0]:
        few, many = ([each[what] for each in found] for found in results.values())
        print(f"{what:44}{spread(few, '.1f'):26}{spread(many, '.1f')}")
        targets.at_most("growth", median(many) / median(few), 10)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
