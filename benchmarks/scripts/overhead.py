"""This measures what the watcher and the copying of outputs cost a script. It needs root.

The wall clock varies by more than the targets on a shared machine. So the CPU time that dlctl's
processes take on all hosts is measured too. With no core to spare, training waits for all of it.
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support.namespaces import NetworkLab

REPEATS = 5


def measure(lab, project, flags, args):
    """Return the seconds of training, and dlctl's CPU time as a share of them."""
    with tempfile.TemporaryDirectory(dir=project.parent) as folder:
        flags = [f"--run-dir={folder}/run", "--json", *flags]
        outcome = lab.dlctl("train", "steps.py", *flags, "--", *args, cwd=project)
        assert outcome.code == 0, outcome
        copies = Path(folder, "run/logs/debug.log").read_text().count("outputs to the next host")
        assert bool(copies) == ("--outputs=saved" in flags)
    metrics = outcome.json["metrics"]
    cpu_seconds = sum(value for name, value in metrics.items() if name.startswith("cpu/"))
    return metrics["seconds"], cpu_seconds / metrics["seconds"]


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))

        def compare(what, limit, args, with_it, without):
            run = functools.partial(measure, lab, project, args=args)
            contenders = {"with": lambda: run(with_it), "without": lambda: run(without)}
            results = in_turns(contenders, REPEATS)
            seconds, shares = ({k: [r[n] for r in v] for k, v in results.items()} for n in (0, 1))
            print_table(f"seconds of training, with and without {what}", seconds, "without")
            print_table("dlctl's share of CPU time", shares, "without", ".2%")
            targets.at_most(f"time with {what}", ratio(seconds, "with", "without"), 1 + limit)
            added = median(shares["with"]) - median(shares["without"])
            targets.at_most(f"CPU time added by {what}", added, limit)

        one, two = ["--hosts=h1"], ["--hosts=h1,h2"]
        compare("the watcher", 0.01, [256, 3000, 0], one, [*one, "--set=script.watch=false"])
        # Each checkpoint has 48 MiB.
        compare("copying", 0.03, [1024, 400, 100], [*two, "--outputs=saved"], two)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
