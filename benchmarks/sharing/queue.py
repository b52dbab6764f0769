"""This times how soon waiting runs get GPUs that have come free, on stand-in GPUs over SSH."""

import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, spread
from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.shared_hosts import SharedHosts

REPEATS, WAITERS = 5, 4


def measure(hosts, number):
    """One run frees four GPUs. Return the seconds from its exit until the last is taken."""
    names, runs = [f"waiter-{number}-{n}" for n in range(WAITERS)], hosts.project / "runs"
    before, holder = len(hosts.starts()), f"holder-{number}"
    launchers = [hosts.train(holder, f"--gpus={WAITERS}", is_held=True)]
    wait_until(lambda: len(hosts.starts()) == before + WAITERS)
    launchers += [hosts.train(name, "--gpus=1", "--wait=forever") for name in names]
    wait_until(lambda: all(events_of(runs / name, "queued") for name in names))
    hosts.release(holder)
    assert all(command.finish(each).code == 0 for each in launchers)
    freed = events_of(runs / holder, "exit")[-1]["time"]
    return [
        max(events_of(runs / name, kind)[-1]["time"] for name in names) - freed
        for kind in ("supervisor", "running")
    ]


def main():
    with tempfile.TemporaryDirectory() as folder, SharedHosts(Path(folder, "lab")) as hosts:
        taken, started = zip(*(measure(hosts, number) for number in range(REPEATS)), strict=True)
    print(f"the last of {WAITERS} waiters has its GPU after {spread(taken)} s")
    print(f"and has started its task after {spread(started)} s")
    targets = Targets()
    targets.at_most("the slowest handover, in seconds", max(taken), 5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
