"""Times the command to the first step on hosts that `--keep-warm` has left warm. It needs root.

Before each of dlctl's runs, the code or a setting changes, so nothing of the last run is reused
but the warm processes.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.launching.first_step import BARE, Bench, bare
from tests.support.namespaces import NetworkLab

REPEATS = 9


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        bench, numbers = Bench(lab, Path(folder)), itertools.count(1)
        # A user's shell stays in one set of namespaces, and a warm parent serves only its own.
        idle = [*lab.inside("head"), "sh", "-c", "echo; exec cat"]
        shell = subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        shell.stdout.readline()  # it is in the namespaces now
        bench.inside = ["nsenter", f"--target={shell.pid}", "--net", "--uts", "--mount"]
        bench.inside.append(f"--wd={folder}/project")

        def warm(*flags):
            return bench.dlctl("run.yaml", "--keep-warm=30s", *flags)

        def edited(*flags):
            with Path(folder, "project/ddp.py").open("a") as code:
                code.write(f"# edit {next(numbers)}\n")
            return warm(*flags)

        contenders = {
            BARE: lambda: bench.over_ssh(bare),
            "edited code": edited,
            "another learning rate": lambda: warm(f"--set=optimizer.args.lr={1 / next(numbers)}"),
            "edited code, no memory check": lambda: edited("--no-memory-check"),
        }
        in_turns(contenders, 1)  # starts the warm processes
        results = in_turns(contenders, REPEATS)
        shell.communicate()
    print_table("Seconds to the first step", results, BARE)
    for name in "edited code", "another learning rate":
        targets.at_most(f"{name} / bare ssh", ratio(results, name, BARE), 0.35)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
