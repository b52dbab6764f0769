"""Streaming averaging on two hosts at 100 Mbit/s: its speed, its traffic and what it learns.

Each namespace host has one core, and it needs root. The speeds are measured again with 50 ms of
delay if the kernel has netem.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.strategies.runs import (
    OneCoreLab,
    make_project,
    step_seconds,
    with_dlctl,
    with_stock_script,
)

HOSTS, SEEDS, REPEATS = ["h1", "h2"], (0, 1, 2), 3
AVERAGING = {"kind": "parameter-averaging", "averaging_frequency": 32}
BLOCKING = AVERAGING | {"compression": "bf16", "outer": {}}
STREAMING = AVERAGING | {"overlap": 8, "compression": "int4", "outer": {"momentum": 0.7}}
WITH_DELAY = STREAMING | {"averaging_frequency": 128, "overlap": 64}
FOR_TEXT = AVERAGING | {"averaging_frequency": 8, "fragments": 4, "overlap": 1}
FOR_TEXT |= {"compression": "int4"}
# The launcher fetches checkpoints over the same link for a twentieth of the time. A speed is
# measured over one whole such cycle.
TIMED_STEPS = 8192
STEPS = {"run.yaml": 896, "text.yaml": 3072}


class Runs:
    def __init__(self, lab, project):
        self.lab, self.project = lab, project

    def train(self, strategy, run_file="run.yaml", **others):
        settings = {"strategy": strategy, "training.steps": STEPS[run_file], **others}
        flags = ["--hosts=h1,h2", "--no-memory-check"]
        return with_dlctl(self.lab, self.project, settings, *flags, run_file=run_file)

    def set_link(self, rate, delay=None):
        self.lab.set_rate(rate)
        return not delay or all(self.lab.network.delay(host, delay, rate) for host in HOSTS)

    def steps_per_second(self, strategy, rate, delay=None):
        self.set_link(rate, delay)
        if strategy:
            settings = {"data.eval": None, "training.steps": TIMED_STEPS}
            return 1 / step_seconds(self.train(strategy, **settings))
        [(first, _), (second, _)] = with_stock_script(
            self.lab, self.project, HOSTS, 0, 20, 10, 1, 0
        )
        return 10 / (second - first)

    def final_metrics(self, strategy, run_file, rate):
        """Return each seed's metrics. The link's speed does not change them."""
        self.set_link(rate)
        results = []
        for seed in SEEDS:
            settings = {"training.seed": seed, "hooks": ["parts.py:Traffic"]}
            settings["checkpoint.fetch"] = "final"  # so that only training's bytes are counted
            events = self.train(strategy, run_file, **settings)
            values = (event["values"] for event in events if event["type"] == "metrics")
            results.append({name: value for each in values for name, value in each.items()})
        return results


def compare_speed(runs, targets, strategy, delay=None):
    link = "100 Mbit/s" + (f" and {delay}" if delay else "")
    contenders = {
        "streaming, free link": lambda: runs.steps_per_second(strategy, None),
        "streaming": lambda: runs.steps_per_second(strategy, "100mbit", delay),
        "blocking bf16": lambda: runs.steps_per_second(BLOCKING, "100mbit", delay),
        "stock DDP": lambda: runs.steps_per_second(None, "100mbit", delay),
    }
    results = in_turns(contenders, REPEATS)
    print_table(f"Steps a second at {link}", results, "stock DDP", ".1f")
    share = ratio(results, "streaming", "streaming, free link")
    targets.at_least(f"{link}: share of its speed on a free link", share, 0.85)
    targets.at_least(f"{link}: times stock DDP", ratio(results, "streaming", "stock DDP"), 30)


def compare_quality(runs, strategy, run_file, metric):
    """Return the metric's mean under streaming and under all-reduce."""
    means = []
    print(f"\n{metric} after {STEPS[run_file]:,} steps of {run_file}")
    for name, settings, rate in ("streaming", strategy, "100mbit"), ("all-reduce", {}, None):
        results = runs.final_metrics(settings, run_file, rate)
        means.append(fmean(each[metric] for each in results))
        seeds = ", ".join(f"{each[metric]:.4f}" for each in results)
        sent = fmean(each["bytes_per_step"] for each in results)
        print(f"  {name:14}{means[-1]:.4f} ({seeds}); a host sends {sent:,.0f} bytes a step")
    return means


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, OneCoreLab(Path(folder, "lab")) as lab:
        runs = Runs(lab, make_project(Path(folder)))
        parts = sys.argv[1:] or ["speed", "images", "text"]
        if "speed" in parts:
            compare_speed(runs, targets, STREAMING)
            if runs.set_link("100mbit", "50ms"):
                compare_speed(runs, targets, WITH_DELAY, "50ms")
            else:
                print("This kernel has no netem, so no delay can be added.")
        if "images" in parts:
            ours, theirs = compare_quality(runs, STREAMING, "run.yaml", "eval_accuracy")
            targets.at_most("Fashion-MNIST: points below all-reduce", 100 * (theirs - ours), 0.3)
        if "text" in parts:
            ours, theirs = compare_quality(runs, FOR_TEXT, "text.yaml", "eval_loss")
            targets.at_most("text: held-out loss over all-reduce's", ours / theirs, 1.02)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
