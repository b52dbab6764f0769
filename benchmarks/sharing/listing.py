"""This times `dlctl runs` on 1,000 copies of a real run, beside the same command on one."""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.figures import Targets, in_turns, print_table
from tests.support import PROJECT, command

COUNT, REPEATS = 1000, 7


def seconds_of(folder, lines, *flags):
    began = time.monotonic()
    outcome = command.dlctl("runs", *flags, cwd=folder)
    assert len(outcome.stdout.splitlines()) == lines + 1, outcome
    return time.monotonic() - began


def main():
    with tempfile.TemporaryDirectory() as folder:
        one, many = shutil.copytree(PROJECT, Path(folder, "one")), Path(folder, "many")
        flags = ["--run-dir=runs/a", "--set=training.epochs=300", "--set=tags=[a]"]
        assert command.dlctl("train", "run.yaml", *flags, cwd=one).code == 0
        for number in range(COUNT):
            ignore = shutil.ignore_patterns("*.py", "*.safetensors", "*.html", "*.log")
            shutil.copytree(one / "runs/a", many / f"runs/run-{number}", ignore=ignore)
        contenders = {
            "1 run": lambda: seconds_of(one, 1),
            "1,000 runs": lambda: seconds_of(many, COUNT),
            "1,000 runs, by tag and sorted": lambda: seconds_of(
                many, COUNT, "--tag=a", "--sort=loss"
            ),
        }
        results = in_turns(contenders, REPEATS)
    print_table("seconds", results, "1 run")
    targets = Targets()
    targets.at_most("1,000 runs, in seconds", max(map(median, results.values())), 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
