"""This compares required_bytes with the peak RSS of real `dlctl train` tasks on a CPU."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dlctl.memory.accounting import CPU_HEADROOM
from tests.memory import zoo

MIB = 1 << 20
WIDE = {"model": {"factory": "zoo.py:deep_mlp", "args": {"width": 2048, "depth": 10}}}
EVERY_COPY = {"optimizer_state": "average", "outer": {}, "compression": "bf16"}
# Each run has a case, a batch size, a number of workers and other settings.
RUNS = [
    ("mlp", 256, 1, {}),
    ("deep mlp", 1024, 1, {}),
    ("deep mlp", 16384, 1, {}),
    ("cnn", 1024, 1, {}),
    ("resnet-18", 32, 2, {}),
    ("u-net", 64, 1, {}),
    ("gru", 512, 1, {}),
    ("bi-lstm", 128, 1, {}),
    ("encoder stack", 8, 1, {}),
    ("encoder stack", 64, 1, {}),
    ("gpt-2", 32, 2, {}),
    ("llama", 64, 1, {"cache": {"default": "none"}}),
    (
        "deep mlp",
        64,
        2,
        WIDE | {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 2}},
    ),
    ("deep mlp", 64, 2, WIDE | {"strategy": {"kind": "parameter-averaging", **EVERY_COPY}}),
    ("deep mlp", 64, 2, WIDE | {"strategy": {"kind": "parameter-server"}}),
]


def compare(case, batch_size, workers, settings):
    """Train, and return the memory report and each task's peak RSS."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(zoo.__file__, folder)
        count = 3 * batch_size * workers
        run_file = {
            "model": {"factory": "zoo.py:model", "args": {"case": case}},
            "data": {
                "train": {"factory": "zoo.py:examples", "args": {"case": case, "count": count}}
            },
            "training": {"batch_size": batch_size, "steps": 6, "threads": 1},
            "cluster": {"jobs": {"worker": [f"localhost*{workers}"], "ps": ["localhost*2"]}},
            **settings,
        }
        Path(folder, "run.json").write_text(json.dumps(run_file))

        def dlctl(*arguments):
            command = [sys.executable, "-m", "dlctl", *arguments, "run.json", "--json"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        report = dlctl("train", "--dry-run")["memory"]
        lines = Path(folder, dlctl("train")["run_dir"], "events.jsonl").read_text().splitlines()
        events = [event for event in map(json.loads, lines) if event["type"] == "status"]
        return report, {event["task"]: event["peak_bytes"] for event in events}


def main():
    print(
        f"{'model':16}{'batch':>6}{'task':>10}{'tensors':>9}{'required':>10}{'RSS':>7}{'error':>8}"
    )
    held = True
    for case, batch_size, workers, settings in RUNS:
        if sys.argv[1:] and case not in sys.argv[1:]:
            continue
        report, peaks = compare(case, batch_size, workers, settings)
        for task in report["tasks"]:
            required, resident = task["required_bytes"], peaks[task["task"]]
            error = required / resident - 1
            held &= abs(error) <= 0.2 and required * (1 + CPU_HEADROOM) >= resident
            sizes = f"{report['peak_bytes'] // MIB:9}{required // MIB:10}{resident // MIB:7}"
            print(f"{case:16}{batch_size:6}{task['task']:>10}{sizes}{error:+8.1%}", flush=True)
    print("Sizes in MiB. Within 20%, and never below with headroom:", "yes" if held else "NO")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
