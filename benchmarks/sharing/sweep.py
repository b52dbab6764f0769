"""This times a sweep of six variants on two hosts, against three runs' time on one.

Each variant trains the recovery benchmark's MLP on one thread. The lone run is an ordinary
`dlctl train` of the same length. Both start with no memory estimate cached.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support import command
from tests.support.lab import Lab

REPEATS, STEPS = 3, 12_000
SETTINGS = [f"--set=training.steps={STEPS}", "--set=recovery={}"]
VARY = ["--vary=optimizer.args.lr=1e-4,3e-4,1e-3", "--vary=training.seed=1,2"]


def seconds_of(lab, project, *arguments):
    shutil.rmtree(project / "runs", ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        began = time.monotonic()
        process = lab.start(*arguments, *SETTINGS, cwd=project, env={"XDG_CACHE_HOME": cache})
        outcome = command.finish(process, 3600)
        assert outcome.code == 0, outcome
        return time.monotonic() - began


def main():
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder, "lab")) as lab:
        source = Path(__file__).parents[1] / "faults/project"
        project = shutil.copytree(source, Path(folder, "project"))
        for host in lab.servers:  # so that neither side ships dlctl for the first time
            lab.dlctl("train", "run.yaml", f"--hosts={host}", "--set=training.steps=1", cwd=project)
        results = in_turns(
            {
                "three runs' time": lambda: (
                    3 * seconds_of(lab, project, "train", "run.yaml", "--hosts=h1")
                ),
                "the sweep": lambda: seconds_of(lab, project, "sweep", "run.yaml", *VARY),
            },
            REPEATS,
        )
    print_table("seconds", results, "three runs' time", ".1f")
    targets = Targets()
    targets.at_most(
        "the sweep, over the ideal", ratio(results, "the sweep", "three runs' time"), 1.15
    )
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
