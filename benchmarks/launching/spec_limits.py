"""This measures the time and memory of reading the largest specs, and of refusing larger ones.

Each figure is what a spec costs beyond a run file with 10,000 tasks, in the same command.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.figures import Targets
from tests.spec.test_limits import ARGS, CLUSTER_SPECS, RUN, RUN_FILES, as_json
from tests.support import PROJECT, command

REPEATS = 3
TRAIN = ["train", "--dry-run", "--no-memory-check", "--set=training.device=cuda"]
SHOW = ["cluster", "show"]
DATA = {"train": "sets.py:points"}
# A child inherits its parent's peak memory, so a small process stands between.
MEASURING = """
import os, subprocess, sys, time
began = time.monotonic()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), time.monotonic() - began, usage.ru_maxrss / 1024)
"""
LARGEST_RUN_FILES = {
    "20000-tasks.yaml": RUN + "cluster: {jobs: {worker: [gpu*20000]}}",
    "200000-values.yaml": f"data: {DATA}\n{ARGS}  hidden: {[1] * 200_000}",
    "900000-values.json": as_json(
        model={"factory": "nets.py:mlp", "args": {"hidden": [1] * 900_000}}, data=DATA
    ),
}
LARGEST_CLUSTER_SPECS = {
    "100000-hosts.yaml": "worker:\n" + "".join(f"  {n}: gpu{n}\n" for n in range(100_000)),
    "50000-jobs.json": json.dumps({f"job{n}": f"gpu{n}" for n in range(50_000)}),
    "25000-tasks.pbtxt": 'job { name: "worker" '
    + "".join(f'tasks {{ key: {n} value: "gpu{n}:1" }}\n' for n in range(25_000))
    + "}",
}


def cost_of(project, words, name, text, code):
    """Return the median seconds and peak MiB of a command, which must exit with `code`."""
    (project / name).write_text(text)
    arguments = [sys.executable, "-S", "-c", MEASURING, *command.DLCTL, *words, name]
    runs = [subprocess.check_output(arguments, cwd=project).split() for _ in range(REPEATS)]
    codes, seconds, sizes = zip(*(map(float, run) for run in runs), strict=True)
    assert set(codes) == {code}, (name, codes)
    return median(seconds), median(sizes)


def main():
    targets, extra = Targets(), []
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(PROJECT, Path(folder, "project"))
        for words, largest, refused in (
            (TRAIN, LARGEST_RUN_FILES, RUN_FILES),
            (SHOW, LARGEST_CLUSTER_SPECS, CLUSTER_SPECS),
        ):
            usual = RUN + "cluster: {jobs: {worker: [gpu*10000]}}"
            seconds, size = cost_of(project, words, "usual.yaml", usual, 0)
            print(f"\ndlctl {words[0]}, with 10,000 tasks: {seconds:.2f} s and {size:.0f} MiB")
            cases = [(name, text, 0) for name, text in largest.items()]
            cases += [(name, make(), 2) for name, (make, _) in refused.items()]
            for name, text, code in cases:
                found = cost_of(project, words, name, text, code)
                extra.append((found[0] - seconds, found[1] - size))
                verdict = "refused" if code else "read"
                print(f"  {name:22}{verdict:9}{extra[-1][0]:+6.2f} s {extra[-1][1]:+6.0f} MiB")
    targets.at_most("most extra seconds", max(each[0] for each in extra), 2)
    targets.at_most("most extra MiB", max(each[1] for each in extra), 200)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
