"""Training time to 86% on Fashion-MNIST over slow links: parameter averaging against stock DDP.

Two namespace hosts, so it needs root. Start-up and evaluation are left out on both sides. The
targets are held against averaging with fused Adam, which is dlctl's default.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.strategies.runs import curve_of, make_project, with_dlctl, with_stock_script
from tests.support.namespaces import NetworkLab

TARGET, STEPS, EVERY, SEEDS = 0.86, 896, 32, (0, 1, 2)
LEAST_RATIOS = {"1gbit": 4, "100mbit": 20}
MOST_POINTS_LOST = 0.3
HOSTS = ["h1", "h2"]
AVERAGING = {
    "cluster": {"jobs": {"worker": HOSTS}},
    "training.steps": STEPS,
    "training.eval_every": EVERY,
    "strategy": {
        "kind": "parameter-averaging",
        "averaging_frequency": 32,
        "compression": "bf16",
        "outer": {"lr": 0.7, "momentum": 0.9},
    },
}


def row(name, curves, whole=True):
    """Prints and returns the median seconds to the target, and the mean final accuracy."""
    times = [next((s for s, accuracy in c if accuracy >= TARGET), float("inf")) for c in curves]
    final = 100 * fmean(curve[-1][1] for curve in curves)
    spread = f"{min(times):.1f} to {max(times):.1f}"
    print(
        f"{name:32}{median(times):8.1f} s ({spread:>14}){f'{final:8.2f}%' if whole else ''}",
        flush=True,
    )
    return median(times), final


def main():
    met = True
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = make_project(Path(folder))

        def stock(hosts, enough=1, fused=False):
            arguments = (STEPS, EVERY, enough, fused)
            return [with_stock_script(lab, project, hosts, seed, *arguments) for seed in SEEDS]

        def averaging(fused):
            settings = AVERAGING | {"optimizer.args.fused": fused}
            runs = (with_dlctl(lab, project, settings | {"training.seed": s}) for s in SEEDS)
            return list(map(curve_of, runs))

        row("one process", stock(HOSTS[:1]))
        for rate, least in LEAST_RATIOS.items():
            for host in HOSTS:
                lab.network.limit(host, rate)
            whole = rate == "1gbit"  # the link's speed does not change where DDP ends
            curves = stock(HOSTS, 1 if whole else TARGET)
            theirs, their_end = row(f"{rate}, stock DDP", curves, whole)
            if whole:
                row(f"{rate}, DDP, fused Adam", stock(HOSTS, TARGET, fused=True), whole=False)
            for fused in (False, True):
                name = f"{rate}, averaging" + ", fused Adam" * fused
                ours, our_end = row(name, averaging(fused))
                points = f", {our_end - their_end:+.2f} points" * whole
                print(f"  {theirs / ours:.1f} times sooner than stock DDP{points}")
            met &= theirs / ours >= least and (not whole or their_end - our_end <= MOST_POINTS_LOST)
    return met


if __name__ == "__main__":
    sys.exit(not main())
