"""Sharded training on two namespace hosts: its weights, its step time and its memory.

The peers are one plain PyTorch process, a hand-written FSDP2 script under torchrun, and dlctl
without sharding. It needs root.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.strategies.runs import with_stock_script
from tests.support import command
from tests.support.namespaces import NetworkLab

REPEATS, WARM_UP_STEPS, MIB = 5, 5, 1 << 20
# Each layout has its `sharding.over`, its workers on each host, and the script's mesh.
LAYOUTS = {
    "all, 2 × 1 workers": ("all", 1, [2]),
    "all, 2 × 2 workers": ("all", 2, [4]),
    "host, 2 × 2 workers": ("host", 2, [2, 2]),
}


class Bench:
    """This runs the contenders with one size of model."""

    def __init__(self, lab, project, **sizes):
        self.lab, self.project, self.times = lab, project, project.parent / "times.json"
        self.variables = {name.upper(): str(size) for name, size in sizes.items()}
        self.variables["TIMES"] = str(self.times)
        self.out = project.parent / "run"

    def dlctl(self, over, workers_per_host):
        shutil.rmtree(self.out, ignore_errors=True)
        flags = ["--hosts=h1,h2", f"--nproc-per-node={workers_per_host}", f"--run-dir={self.out}"]
        flags += [f"--env={name}={value}" for name, value in self.variables.items()]
        flags += [
            f"--set=training.{n}={self.variables[n.upper()]}" for n in ("steps", "batch_size")
        ]
        flags += [f"--set=sharding.over={over}"]
        outcome = command.finish(self.lab.start("train", "run.yaml", *flags, cwd=self.project), 900)
        assert outcome.code == 0, outcome
        return self._milliseconds()

    def script(self, hosts, workers_per_host, mesh):
        os.environ.update(self.variables)
        with_stock_script(self.lab, self.project, hosts, *mesh, workers_per_host=workers_per_host)
        return self._milliseconds()

    def peak_bytes(self):
        """Return the most RAM that any worker of the last run held."""
        return max(event["peak_bytes"] for event in command.events_of(self.out, "status"))

    def _milliseconds(self):
        noted = json.loads(self.times.read_text())[WARM_UP_STEPS:]
        self.times.unlink()
        return 1000 * (noted[-1] - noted[0]) / (len(noted) - 1)


def compare_steps(bench, targets, name):
    over, workers, mesh = LAYOUTS[name]
    contenders = {
        "dlctl": lambda: bench.dlctl(over, workers),
        "hand-written FSDP2": lambda: bench.script(["h1", "h2"], workers, mesh),
    }
    results = in_turns(contenders, REPEATS)
    print_table(f"{name}: ms a step", results, "hand-written FSDP2")
    targets.at_most(f"{name}: step time / the script's", ratio(results, *contenders), 1.05)
    bench.script(["h1"], 1, [2 * workers])
    ours = load_file(bench.out / "model.safetensors")
    plain = load_file(bench.project / "plain.safetensors")
    error = max((ours[key] - plain[key]).abs().max().item() for key in plain)
    targets.at_most(f"{name}: largest weight error", error, 1e-5)


def compare_memory(lab, project, targets):
    peaks = {}
    for name, width, over in [("tiny", 8, "none"), ("whole", 768, "none"), ("sharded", 768, "all")]:
        bench = Bench(lab, project, width=width, layers=16, batch_size=2, steps=WARM_UP_STEPS + 2)
        bench.dlctl(over, 2)
        peaks[name] = bench.peak_bytes()
    print("\nA worker's peak RAM in MiB:", {name: size // MIB for name, size in peaks.items()})
    share = (peaks["sharded"] - peaks["tiny"]) / (peaks["whole"] - peaks["tiny"])
    targets.at_most("four workers: memory above the interpreter's, sharded / whole", share, 0.4)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))
        bench = Bench(lab, project, width=256, layers=4, batch_size=16, steps=45)
        for name in LAYOUTS:
            compare_steps(bench, targets, name)
        compare_memory(lab, project, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
