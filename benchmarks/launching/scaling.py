"""This measures the launcher's CPU time and memory, as each kind of work grows tenfold."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.figures import Targets, spread
from tests.support import PROJECT, command
from tests.support.lab import Lab

REPEATS = 3
HOSTS = [f"node{number}" for number in range(40)]
TALKING = "import sys\nfor n in range(int(sys.argv[1])): print(f'step {n:9} ' * 5)"


def cost_of(lab, project, *arguments, verb="train"):
    """Return the launcher's wall and CPU seconds and its peak MB, without its children."""
    began, launcher, cpu, peak = time.monotonic(), lab.start(verb, *arguments, cwd=project), 0, 0
    finishing = threading.Thread(target=command.finish, args=[launcher, 600])
    finishing.start()
    with contextlib.suppress(psutil.Error, OSError, TypeError):
        process = psutil.Process(launcher.pid)
        while True:
            cpu = sum(process.cpu_times()[:2])
            peak = int(
                re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            )
            time.sleep(0.02)
    finishing.join()
    assert launcher.returncode == 0
    return time.monotonic() - began, cpu, peak / 1000


def with_files(lab, project, count, size=50_000):
    """Add files with new contents each time, so that all are shipped."""
    (project / "files").mkdir()
    for number in range(count):
        (project / f"files/{number}").write_bytes(os.urandom(size))
    try:
        return cost_of(lab, project, "talk.py", "--hosts=node0,node1", "--", 1)
    finally:
        for name in ("files", "runs"):
            shutil.rmtree(project / name)


def with_checkpoint(lab, project, megabytes):
    model = f"--set=model={{factory: nets.py:WithBallast, args: {{count: {250_000 * megabytes}}}}}"
    flags = ["--hosts=node0,node1", "--no-memory-check", "--set=checkpoint.save_frozen=true"]
    streaming = "--set=strategy={kind: parameter-averaging, overlap: 1, compression: int4}"
    try:
        return cost_of(lab, project, "run.yaml", model, streaming, *flags)
    finally:
        shutil.rmtree(project / "runs")


def with_variants(lab, project, count):
    vary = f"--vary=training.seed={','.join(map(str, range(count)))}"
    flags = ["--hosts=node0,node1", "--no-memory-check"]
    try:
        return cost_of(lab, project, "run.yaml", vary, *flags, verb="sweep")
    finally:
        shutil.rmtree(project / "runs")


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder, "lab"), HOSTS) as lab:
        project = shutil.copytree(PROJECT, Path(folder, "project"))
        (project / "talk.py").write_text(TALKING)
        two, steps = "--hosts=node0,node1", ["run.yaml", "--no-memory-check", "--hosts=node0"]
        kinds = {
            "hosts": (
                4,
                lambda n: cost_of(
                    lab, project, "talk.py", f"--hosts={','.join(HOSTS[:n])}", "--", 1
                ),
            ),
            "lines from each of two tasks": (
                10_000,
                lambda n: cost_of(lab, project, "talk.py", two, "--", n),
            ),
            "epochs of 10 steps": (
                200,
                lambda n: cost_of(lab, project, *steps, f"--set=training.epochs={n}"),
            ),
            "files of 50 kB": (200, lambda n: with_files(lab, project, n)),
            "MB in one data file": (20, lambda n: with_files(lab, project, 1, n * 10**6)),
            "MB in a checkpoint": (20, lambda n: with_checkpoint(lab, project, n)),
            "variants of a sweep": (2, lambda n: with_variants(lab, project, n)),
        }
        kinds = {k: v for k, v in kinds.items() if any(w in k for w in sys.argv[1:] or [""])}
        print(f"{'':38}{'seconds':26}{'CPU seconds':26}MB")
        for kind, (usual, measure) in kinds.items():
            found = []
            for amount in (usual, 10 * usual):
                found.append(list(zip(*(measure(amount) for _ in range(REPEATS)), strict=True)))
                print(
                    f"{f'{amount:,} {kind}':38}"
                    + "".join(f"{spread(each, '.1f'):26}" for each in found[-1])
                )
            for what, small, large in zip(("time", "CPU", "memory"), *found, strict=True):
                targets.at_most(f"growth of {what}", median(large) / median(small), 10)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
