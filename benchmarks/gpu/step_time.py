"""Times a training step on one device, for dlctl and for a plain PyTorch loop."""

import itertools
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, print_table, ratio
from benchmarks.gpu.clock import ticks
from benchmarks.gpu.contenders import OURS, PLAIN, commands, log_of
from benchmarks.gpu.parts import exit_with

WINDOWS = 5
"""So many stretches of steps are timed, after one more that warms up."""
STEPS_IN_A_WINDOW = {
    "cuda": {"small mlp": 200, "resnet-50": 10, "gpt-2": 10},
    "cpu": {"small mlp": 20, "resnet-50": 2, "gpt-2": 2},
}
LOSS_TOLERANCE = 0.05


def compare(name: str, device: str, window: int) -> dict:
    """Return each contender's milliseconds for a step in each window, and its mean loss."""
    times, losses = {}, {}
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for who, command in commands(folder, name, device, (WINDOWS + 1) * window, window).items():
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                return {"failure": f"{who}: {done.stderr.strip()[-2000:]}"}
            printed = json.loads(done.stdout)
            losses[who] = printed["metrics"]["loss"] if who == OURS else printed
            pairs = itertools.pairwise(ticks(log_of(folder, who)))
            times[who] = [1000 * (b.seconds - a.seconds) / (b.step - a.step) for a, b in pairs]
    return {"milliseconds": times, "ratio": ratio(times, OURS, PLAIN), "mean_loss": losses}


def main(device: str, output: str) -> int:
    rows, targets = {}, Targets()
    for name, window in STEPS_IN_A_WINDOW[device].items():
        row = rows[name] = compare(name, device, window)
        Path(output).write_text(json.dumps(rows, indent=2) + "\n")  # time may run out
        if "failure" in row:
            print(f"\n{name} FAILED with {row['failure']}")
            continue
        print_table(f"{name}: ms a step", row["milliseconds"], PLAIN)
        apart = abs(row["mean_loss"][OURS] / row["mean_loss"][PLAIN] - 1)
        targets.at_most("their mean losses differ by", apart, LOSS_TOLERANCE)
    return targets.exit_code or int(any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    exit_with(main)
