"""An all-reduce step on two namespace hosts, beside stock DDP under torchrun. It needs root.

dlctl draws its live view in a terminal, and takes checkpoints as it does by default.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.strategies.runs import with_stock_script
from tests.support.command import events_of
from tests.support.namespaces import NetworkLab

REPEATS, WARM_UP_STEPS = 5, 20
STEPS_AND_LEAST = {"mlp": (400, 1.2), "cnn": (150, 1), "transformer": (150, 1)}


def compare(lab, project, kind, steps):
    times, losses = project.parent / "times.json", {}
    os.environ.update(KIND=kind, STEPS=str(steps), TIMES=str(times))

    def milliseconds():
        noted = json.loads(times.read_text())[WARM_UP_STEPS:]
        times.unlink()
        return 1000 * (noted[-1] - noted[0]) / (len(noted) - 1)

    def ours():
        out = Path(tempfile.mkdtemp(dir=project.parent), "run")
        flags = ["--hosts=h1,h2", f"--run-dir={out}", f"--set=training.steps={steps}"]
        flags += [f"--env={name}" for name in ("KIND", "STEPS", "TIMES")]
        terminal = lab.in_terminal("train", "run.yaml", *flags, cwd=project)
        assert terminal.finish() == 0, terminal.screen
        losses["dlctl"] = events_of(out, "metrics")[-1]["values"]["loss"]
        return milliseconds()

    def theirs():
        [losses["stock DDP"]] = with_stock_script(lab, project, ["h1", "h2"])
        return milliseconds()

    results = in_turns({"dlctl": ours, "stock DDP": theirs}, REPEATS)
    print_table(f"{kind}: ms a step", results, "dlctl")
    return ratio(results, "stock DDP", "dlctl"), abs(losses["dlctl"] / losses["stock DDP"] - 1)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("steps"), Path(folder, "project"))
        for kind in sys.argv[1:] or STEPS_AND_LEAST:
            steps, least = STEPS_AND_LEAST[kind]
            speed, apart = compare(lab, project, kind, steps)
            targets.at_least(f"{kind}: dlctl's speed / stock DDP's", speed, least)
            targets.at_most(f"{kind}: their mean losses differ by", apart, 0.005)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
