"""`make gpu`: the GPU tests, and figures for memory, step time and recovery on one GPU.

This file uses only the standard library, as the machine may have nothing but Python and torch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import wheels
from benchmarks.gpu.parts import Part, run_parts
from benchmarks.gpu.wheels import ROOT

SHARES = {"memory": 3, "step_time": 2.5, "recovery": 1.5, "tests": 3}
OLDEST_TORCH = (2, 6)
_SPARE_SECONDS = 10
_DESCRIBE = """
import json, platform, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"python": platform.python_version(), "torch": torch.__version__, "gpu": gpu}))
"""


def describe_machine(device: str) -> dict:
    """Return the versions and the GPU. If this Python has no suitable torch, rerun in .venv."""
    done = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True)
    machine = None if done.returncode else json.loads(done.stdout.splitlines()[-1])
    if machine is None:
        said = done.stderr.strip().rpartition("\n")[2]
        problem = f"{sys.executable} cannot use torch: {said}"
    elif tuple(map(int, machine["torch"].split(".")[:2])) < OLDEST_TORCH:
        problem = f"{sys.executable} has torch {machine['torch']}"
    elif device == "cuda" and not machine["gpu"]:
        sys.exit(
            f"error: torch {machine['torch']} of {sys.executable} finds no GPU\n"
            "  check nvidia-smi, or rehearse on the CPU with `make gpu DEVICE=cpu`"
        )
    else:
        return machine
    python = ROOT / ".venv/bin/python"
    if python.exists() and Path(sys.prefix).resolve() != (ROOT / ".venv").resolve():
        print(f"{problem}; trying {python}", flush=True)
        os.execv(python, [python, "-m", "benchmarks.gpu", *sys.argv[1:]])
    sys.exit(
        f"error: {problem}\n"
        "  this never installs torch; name a Python with 2.6 or later: make gpu PYTHON=PATH"
    )


def gpu_test_files() -> list[str]:
    """Return the files with GPU tests. Other test files import packages that may be missing."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(file) for file in files if "mark.gpu" in file.read_text(encoding="utf-8")]


def part_for(name: str, device: str, figures: Path) -> Part:
    if name == "tests":
        options = ["-m", "gpu", "-v", "-rA", "--tb=short", f"--junitxml={figures / 'tests.xml'}"]
        arguments = ["pytest", "-p", "pytest_timeout", *options, *gpu_test_files()]
    else:
        arguments = [f"benchmarks.gpu.{name}", device, str(figures / f"{name}.json")]
    return Part([sys.executable, "-m", *arguments], SHARES[name])


def main() -> int:
    parser = argparse.ArgumentParser("make gpu", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="PART", help=f"any of {', '.join(SHARES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--figures", type=Path, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    given = parser.parse_args()
    if unknown := [name for name in given.only if name not in SHARES]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(SHARES)}")
    began, figures, folder = time.monotonic(), given.figures.resolve(), given.wheels.resolve()
    try:
        figures.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {figures}: {error.strerror}; name another with FIGURES=FOLDER")
    machine = describe_machine(given.device)
    device = machine["gpu"] if given.device == "cuda" else "the CPU, with small models"
    print(f"Python {machine['python']} and torch {machine['torch']} on {device}", flush=True)

    with tempfile.TemporaryDirectory() as work:
        if not any(folder.glob("*.whl")):
            print(f"{folder} has no wheels, so they are downloaded", flush=True)
            wheels.download(folder := Path(work, "wheels"), wheels.requirements(), [])
        added = wheels.install(folder, wheels.requirements(), Path(work, "site-packages"))
        print(f"added for this run: {', '.join(added) or 'nothing'}", flush=True)
        paths = [str(ROOT), f"{work}/site-packages", os.environ.get("PYTHONPATH")]
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins may not suit our pytest
            "XDG_CACHE_HOME": f"{work}/cache",
        }
        if given.device == "cpu":  # small models gain nothing, and threads spin on a busy machine
            env["OMP_NUM_THREADS"] = "1"
        parts = {name: part_for(name, given.device, figures) for name in given.only or SHARES}
        for name in parts:  # a part that crashes must not leave an earlier run's figures
            (figures / f"{name}.{'xml' if name == 'tests' else 'json'}").unlink(missing_ok=True)
        outcomes = run_parts(parts, began + 60 * given.minutes - _SPARE_SECONDS, env)

    seconds = round(time.monotonic() - began, 1)
    summary = machine | {"device": given.device, "seconds": seconds, "parts": outcomes}
    (figures / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print()
    for name, each in outcomes.items():
        print(f"{name:12}{each['outcome']:14}{each['seconds']:5.0f} s")
    print(f"{seconds:.0f} s in all; the figures are in {figures}")
    return int(any(each["outcome"] != "passed" for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
