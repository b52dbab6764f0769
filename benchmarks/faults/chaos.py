"""This injects seeded faults over real SSH, and checks that no weight changes. It needs root.

The arguments are the seed and the number of faults, 1,000 by default.
"""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import PROJECT
from tests.support.chaos import run_with_faults
from tests.support.namespaces import NetworkLab

BALLAST = 8 << 20  # floats, so a checkpoint has 32 MiB


def main(seed: str = "0", count: str = "1000") -> None:
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(PROJECT, Path(folder, "project"))
        tell = functools.partial(print, flush=True)
        run_with_faults(lab, project, int(count), int(seed), BALLAST, tell)
    print("The weights are those of an undisturbed run, with every output, and nothing is left.")


if __name__ == "__main__":
    main(*sys.argv[1:])
