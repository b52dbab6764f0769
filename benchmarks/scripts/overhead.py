"""This measures what the watcher and the copying of outputs cost a script. It needs root."""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support.namespaces import NetworkLab

REPEATS = 7


def seconds_of(lab, project, flags, args):
    with tempfile.TemporaryDirectory(dir=project.parent) as folder:
        flags = [f"--run-dir={folder}/run", "--json", *flags]
        outcome = lab.dlctl("train", "steps.py", *flags, "--", *args, cwd=project)
        assert outcome.code == 0, outcome
        copies = Path(folder, "run/logs/debug.log").read_text().count("outputs to the next host")
        assert bool(copies) == ("--outputs=saved" in flags)
        return outcome.json["metrics"]["seconds"]


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))

        def compare(what, limit, args, with_it, without):
            run = functools.partial(seconds_of, lab, project, args=args)
            contenders = {"with": lambda: run(with_it), "without": lambda: run(without)}
            results = in_turns(contenders, REPEATS)
            print_table(f"seconds of training, with and without {what}", results, "without")
            targets.at_most(f"time with {what}", ratio(results, "with", "without"), limit)

        one, two = ["--hosts=h1"], ["--hosts=h1,h2"]
        compare("the watcher", 1.01, [256, 3000, 0], one, [*one, "--set=script.watch=false"])
        # Each checkpoint has 48 MiB.
        compare("copying", 1.03, [1024, 400, 100], [*two, "--outputs=saved"], two)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
