"""This measures `checkpoint.every: auto` against saving only at the end. It needs root."""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support.command import events_of
from tests.support.namespaces import NetworkLab

STEPS, PAIRS, MOST_SHARE = 1500, 5, 0.03


def train(lab, project, every):
    """Return the seconds of training, the seconds paused for checkpoints, and their number."""
    out = Path(tempfile.mkdtemp(dir=project.parent), "run")
    settings = [f"--set=checkpoint.every={every}", f"--set=training.steps={STEPS}"]
    outcome = lab.dlctl("train", "run.yaml", "--run-dir", out, *settings, cwd=project)
    assert outcome.code == 0, outcome
    seconds = sum(event["seconds"] for event in events_of(out, "progress"))
    paused = max(event["seconds"].get("checkpoint", 0) for event in events_of(out, "status"))
    return seconds, paused, len({event["checkpoint"] for event in events_of(out, "saved")})


def main():
    with tempfile.TemporaryDirectory() as folder, NetworkLab(Path(folder, "lab")) as lab:
        project = shutil.copytree(Path(__file__).with_name("project"), Path(folder, "project"))
        shares = []
        for _ in range(PAIRS):
            (bare, final, _), (seconds, paused, count) = (
                train(lab, project, e) for e in ("1d", "auto")
            )
            shares.append((seconds + paused) / (bare + final) - 1)
            print(f"{bare:.1f} s without; {seconds:.1f} s and {paused:.2f} s paused with {count}")
    print(f"checkpoints cost {median(shares):+.1%} ({min(shares):+.1%} to {max(shares):+.1%})")
    return median(shares) < MOST_SHARE


if __name__ == "__main__":
    sys.exit(not main())
