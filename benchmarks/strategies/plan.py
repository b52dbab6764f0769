"""Compares what `dlctl plan` predicts with real runs of every option, on two namespace hosts.

It covers four models and three link speeds, times the plan of each example, and runs the command
that the first of those ends on. It needs root.
"""

import json
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from huggingface_hub import constants, snapshot_download

from benchmarks.figures import Targets
from benchmarks.strategies.runs import OneCoreLab, make_project, step_seconds, with_dlctl
from tests.support import ROOT, command

MODELS = {
    "MLP": ["run.yaml"],
    "wide MLP": ["run.yaml", "--set=model.args.hidden=[2048, 1024]"],
    "convolutional": ["run.yaml", "--set=model=parts.py:convolutional"],
    "transformer": ["text.yaml"],
}
RATES = ("100mbit", "1gbit", None)
EXAMPLES = ("digits", "fashion-mnist", "distilgpt2")
MODEL_FILES = ["*.json", "*.txt", "model.safetensors"]
RUN_SECONDS, FEWEST_STEPS = 4, 5


def plan(lab, project, *arguments):
    outcome = command.finish(lab.start("plan", *arguments, "--hosts=h1,h2", cwd=project), 600)
    assert outcome.code == 0, outcome
    return outcome.stdout


def measure(lab, project, run_file, option):
    steps = max(FEWEST_STEPS, round(RUN_SECONDS / option["step_seconds"]))
    flags = [f"--hosts={','.join(option['hosts'])}", *(f"--set={o}" for o in option["overrides"])]
    settings = {"training.steps": steps, "data.eval": None}
    events = with_dlctl(lab, project, settings, *flags, "--no-memory-check", run_file=run_file)
    return step_seconds(events)


def compare(lab, project):
    """Return the error of each prediction, and how much slower each first option is."""
    errors, losses = [], []
    print(f"{'':36}{'predicted':>12}{'measured':>12}")
    for rate in RATES:
        lab.set_rate(rate)
        for name, arguments in MODELS.items():
            print(f"{name}, {rate or 'free link'}")
            measured = []
            for option in json.loads(plan(lab, project, *arguments, "--json"))["options"]:
                measured.append(seconds := measure(lab, project, arguments[0], option))
                errors.append(abs(option["step_seconds"] / seconds - 1))
                how = f"{','.join(option['hosts'])}, {option['strategy']}"
                figures = f"{1000 * option['step_seconds']:9.1f} ms{1000 * seconds:9.1f} ms"
                print(f"  {how:34}{figures}", flush=True)
            losses.append(measured[0] / min(measured) - 1)
    return errors, losses


def time_examples(lab, folder, targets):
    lab.set_rate("1gbit")
    for name in EXAMPLES:
        project = shutil.copytree(ROOT / "examples" / name, folder / name)
        flags = []
        if name == "distilgpt2":  # The hosts have no route to the Hub, so they share this cache.
            snapshot_download("distilbert/distilgpt2", allow_patterns=MODEL_FILES)
            flags = [f"--env=HF_HUB_CACHE={constants.HF_HUB_CACHE}", "--env=HF_HUB_OFFLINE=1"]
        began = time.monotonic()
        printed = plan(lab, project, "run.yaml", *flags)
        print(printed)
        targets.at_most(f"seconds to plan {name}", time.monotonic() - began, 60)
        if name == EXAMPLES[0]:
            _, *words = shlex.split(printed.splitlines()[-1])
            code = command.finish(lab.start(*words, cwd=project), 600).code
            targets.at_most("exit code of its command, as printed", code, 0)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, OneCoreLab(Path(folder, "lab")) as lab:
        if "examples" not in sys.argv:
            errors, losses = compare(lab, make_project(Path(folder)))
            print(f"The largest error of {len(errors)} predictions is {max(errors):.0%}.")
            targets.at_most("median error of the step time", median(errors), 0.2)
            targets.at_most("the first option's time over the best, at worst", max(losses), 0.1)
        time_examples(lab, Path(folder), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
