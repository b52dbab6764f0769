"""This times a sweep of six variants on two hosts, against three runs' time on one.

Each variant trains the recovery benchmark's MLP on one thread, with no memory estimate cached.
The two hosts share this machine's cores, so there are two kinds of step. One mostly sleeps, as
a host does while its GPU computes. The other computes on the CPU, and two such runs may slow each
other. Two runs that are started by hand, side by side, show by how much.

The arguments are the number of repeats and the kinds of step.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support import command
from tests.support.lab import Lab

STEPS = {
    "sleeping": ["--set=training.steps=1000", "--set=hooks=[parts.py:Sleeping]"],
    "computing": ["--set=training.steps=12000"],
}
VARY = ["--vary=optimizer.args.lr=1e-4,3e-4,1e-3", "--vary=training.seed=1,2"]
IDEAL = "three runs' time"


def measure(lab, project, settings, repeats):
    def seconds_of(*commands):
        shutil.rmtree(project / "runs", ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache:
            began, env = time.monotonic(), {"XDG_CACHE_HOME": cache}
            started = [
                lab.start(*each, *settings, "--set=recovery={}", cwd=project, env=env)
                for each in commands
            ]
            for process in started:
                outcome = command.finish(process, 3600)
                assert outcome.code == 0, outcome
            return time.monotonic() - began

    runs = [["train", "run.yaml", f"--hosts={h}", f"--run-dir=runs/{h}"] for h in lab.servers]
    contenders = {
        IDEAL: lambda: 3 * seconds_of(runs[0]),
        "the same, beside a second run": lambda: 3 * seconds_of(*runs),
        "the sweep": lambda: seconds_of(["sweep", "run.yaml", *VARY]),
    }
    return in_turns(contenders, repeats)


def main(repeats="3", *kinds):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder, "lab")) as lab:
        source = Path(__file__).parents[1] / "faults/project"
        project = shutil.copytree(source, Path(folder, "project"))
        for host in lab.servers:  # so that neither side ships dlctl for the first time
            lab.dlctl("train", "run.yaml", f"--hosts={host}", "--set=training.steps=1", cwd=project)
        for kind in kinds or STEPS:
            results = measure(lab, project, STEPS[kind], int(repeats))
            print_table(f"seconds, with {kind} steps", results, IDEAL, ".1f")
            targets.at_most(
                f"the sweep with {kind} steps, over the ideal",
                ratio(results, "the sweep", IDEAL),
                1.15,
            )
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
