"""This runs twenty seeded hangs and twenty healthy runs with long pauses. It needs root."""

import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.figures import Targets
from tests.support.command import events_of
from tests.support.namespaces import NetworkLab

HOSTS = ["h1", "h2", "h3"]
PAUSES = [
    *("before importing torch", "before joining", "before wrapping the model", "sleeps"),
    *("computes", "waits for a lock", "holds the GIL", "waits for a child"),
    *("in the forward pass", "in the backward pass", "in a loader process"),
    *("before a subgroup's collective", "before an async collective", "before sending"),
]
HANGS = [
    *PAUSES,
    *("waits for a queue", "is frozen", "calls a barrier alone", "receives from nobody"),
    *("gathers objects alone", "exits early"),
]
HANG_TIMEOUT, PAUSE = 10, 25


def train(lab, project, kind, seed, seconds, *flags):
    """Return the seeded rank that stalls, the run's result and its faults."""
    rng, out = random.Random(seed), Path(tempfile.mkdtemp(dir=project.parent), "run")
    rank, step = rng.randrange(len(HOSTS)), rng.randrange(2, 25)
    flags = [f"--hosts={','.join(HOSTS)}", f"--run-dir={out}", "--json", *flags]
    outcome = lab.dlctl("train", "stalls.py", *flags, "--", kind, rank, step, seconds, cwd=project)
    return rank, outcome.json, events_of(out, "fault")


def is_blamed_rightly(lab, project, seed):
    timeout = f"--set=recovery.hang_timeout={HANG_TIMEOUT}s"
    rank, result, _ = train(lab, project, HANGS[seed], seed, 10_000, timeout)
    error = result["error"] or {"task": None, "host": None, "message": "it succeeded"}
    is_right = (error["task"], error["host"]) == (f"worker:{rank}", HOSTS[rank])
    message = error["message"].partition("\n")[0]
    print(f"{'right' if is_right else 'WRONG'}  rank {rank} {HANGS[seed]}: {message}", flush=True)
    return is_right


def is_left_alone(lab, project, seed):
    """Half of the runs have the default, and half a timeout that is twice their pause."""
    kind = [*PAUSES, "all ranks pause"][seed % (len(PAUSES) + 1)]
    flags = [f"--set=recovery.hang_timeout={2 * PAUSE}s"] * (seed % 2)
    _, result, faults = train(lab, project, kind, 100 + seed, PAUSE, *flags)
    print(f"{result['status']}  {kind}, with {len(result['warnings'])} warnings", flush=True)
    return result["status"] == "succeeded" and not faults


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab"), HOSTS) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))
        with ThreadPoolExecutor(3) as pool:
            right = sum(pool.map(lambda seed: is_blamed_rightly(lab, project, seed), range(20)))
            spared = sum(pool.map(lambda seed: is_left_alone(lab, project, seed), range(20)))
    targets.at_least("hangs blamed on the right rank", right, 20)
    targets.at_least("healthy runs that were not killed", spared, 20)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
