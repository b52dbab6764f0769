"""The commands that train one case, with dlctl and with plain PyTorch."""

import json
import sys
from pathlib import Path

from benchmarks.gpu.cases import run_file
from benchmarks.gpu.plain import LEARNING_RATE

OURS, PLAIN = "dlctl", "plain PyTorch"


def commands(
    folder: Path, name: str, device: str, steps: int, every: int, **settings: object
) -> dict[str, list[str]]:
    """Return each contender's command. It notes every so many steps in `log_of` its name."""
    clock = {"log": str(log_of(folder, OURS)), "every": every}
    settings |= run_file(name, device, steps) | {
        "optimizer": {"factory": "torch.optim:AdamW", "args": {"lr": LEARNING_RATE}},
        "scheduler": {
            "factory": "benchmarks.gpu.clock:scheduler",
            "args": clock,
            "interval": "step",
        },
    }
    (file := folder / "project/run.json").parent.mkdir()
    file.write_text(json.dumps(settings))
    ours = ["dlctl", "train", file, f"--run-dir={folder / 'run'}", "--no-memory-check"]
    plain = ["benchmarks.gpu.plain", name, device, steps, log_of(folder, PLAIN), every]
    return {
        OURS: [sys.executable, "-m", *map(str, ours), "--json"],
        PLAIN: [sys.executable, "-m", *map(str, plain)],
    }


def log_of(folder: Path, contender: str) -> Path:
    return folder / f"{contender}.log"
