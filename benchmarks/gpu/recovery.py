"""Times a recovery on one device, from a worker's SIGKILL to the end of the next step.

The peer is a plain PyTorch script with checkpoints that is started again the moment it dies. No
launcher that starts a new Python can be faster than that.
"""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from time import sleep, time

from benchmarks.figures import print_table, ratio
from benchmarks.gpu.clock import Tick, ticks
from benchmarks.gpu.contenders import OURS, PLAIN, commands, log_of
from benchmarks.gpu.parts import exit_with
from benchmarks.gpu.plain import CHECKPOINT_STEPS
from tests.support import wait_until

KILLS = 3
_STEPS, _TIMEOUT_SECONDS = 50_000, 60


class Ended(Exception):
    """The contender exited by itself."""


def recoveries(command: list[str], log: Path, restarts_itself: bool) -> list[float]:
    """Kill the training process a few times, and return the seconds that each kill cost."""
    said, seconds, killed = log.with_suffix(".output"), [], set()

    def start() -> subprocess.Popen:
        with said.open("a") as file:
            return subprocess.Popen(command, stdout=file, stderr=file)

    def wait_for_steps(count: int) -> list[Tick]:
        def enough() -> list[Tick] | None:
            if process.poll() is not None:
                raise Ended(said.read_text()[-2000:])
            new = [tick for tick in ticks(log) if tick.pid not in killed]
            return new if len(new) >= count else None

        return wait_until(enough, _TIMEOUT_SECONDS, "training steps")

    process = start()
    try:
        for _ in range(KILLS):
            pid = wait_for_steps(2 * CHECKPOINT_STEPS)[-1].pid
            sleep(1)  # a GPU may take all those steps while the first checkpoint is written
            killed.add(pid)
            began = time()
            os.kill(pid, signal.SIGKILL)
            if not restarts_itself:
                process.wait()
                process = start()
            first = wait_for_steps(1)[0]
            assert first.step > 1, "it started from the beginning, and not from a checkpoint"
            seconds.append(first.seconds - began)
    finally:
        process.terminate()
        process.wait()
    return seconds


def main(device: str, output: str) -> int:
    settings = {"checkpoint": {"every": CHECKPOINT_STEPS}, "recovery": {"max_restarts": KILLS}}
    seconds, failures = {}, {}
    try:
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            contenders = commands(folder, "small mlp", device, _STEPS, 1, **settings)
            contenders[PLAIN].append(f"--checkpoint={folder / 'plain.pt'}")
            for who, command in contenders.items():
                try:
                    seconds[who] = recoveries(command, log_of(folder, who), who == OURS)
                except (Ended, AssertionError) as error:
                    failures[who] = str(error)
                    print(f"{who} FAILED: {error}")
    finally:  # even if time has run out
        row = {"seconds": seconds, "failures": failures}
        row["ratio"] = ratio(seconds, OURS, PLAIN) if len(seconds) == 2 else None
        Path(output).write_text(json.dumps(row, indent=2) + "\n")
        if seconds:
            print_table("seconds from a kill to the next step", seconds, list(seconds)[-1])
    return int(bool(failures))


if __name__ == "__main__":
    exit_with(main)
