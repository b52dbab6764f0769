"""A LoRA fine-tune of SmolLM2-135M-Instruct beside Trainer with peft: its loss and its speed.

Both train in float32, as Trainer takes minutes for a step in bfloat16 on some CPUs.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support import command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS, BATCH_SIZE, EPOCHS = 3, 4, 2


def with_dlctl(project):
    """Return each step's loss, and the time of its end."""
    shutil.rmtree(project / "out", ignore_errors=True)
    settings = {"model.dtype": "float32", "data.shuffle": "false"}
    settings |= {"training.batch_size": BATCH_SIZE, "training.epochs": EPOCHS}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    outcome = command.finish(
        command.start("train", "run.yaml", "--run-dir=out", *flags, cwd=project), 900
    )
    assert outcome.code == 0, outcome
    return [e | {"time": e["host_time"]} for e in command.events_of(project / "out", "progress")]


def with_trainer(project):
    script = [sys.executable, Path(__file__).with_name("trainer.py"), MODEL, "chats.jsonl"]
    done = subprocess.run(
        [*script, str(BATCH_SIZE), str(EPOCHS)], cwd=project, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def tokens_per_second(steps, tokens):
    """Time the second epoch, from the end of the first epoch's last step."""
    ends = {each["step"]: each["time"] for each in steps}
    return tokens / (ends[max(ends)] - ends[max(ends) // EPOCHS])


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        assert command.dlctl("init", "--template=chat", cwd=project).code == 0
        contenders = {
            "dlctl": lambda: with_dlctl(project),
            "Trainer": lambda: with_trainer(project),
        }
        runs = in_turns(contenders, REPEATS)
        [preview] = command.events_of(project / "out", "preview")
    tokens = preview["preview"]["splits"]["train"]["tokens"]
    speeds = {name: [tokens_per_second(run, tokens) for run in runs[name]] for name in runs}
    print_table("Tokens a second", speeds, against="Trainer", form=".0f")
    ours, theirs = ([each["loss"] for each in runs[name][0]] for name in contenders)
    print(f"\nThe loss falls from {theirs[0]:.3f} to {theirs[-1]:.3f} in {len(theirs)} steps")
    gap = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    targets.at_most("the largest gap between the losses of a step", gap, 0.01)
    targets.at_least("tokens a second, over Trainer's", ratio(speeds, "dlctl", "Trainer"), 1.0)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
