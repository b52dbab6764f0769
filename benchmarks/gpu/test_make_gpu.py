"""Keeps `make gpu` working between the rare times that it runs on a GPU."""

import json
import os
import subprocess
import sys
import time
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu import step_time, wheels
from benchmarks.gpu.parts import Part, run_parts
from tests.support import ROOT
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.slow


def test_only_what_the_machine_lacks_is_installed_and_never_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # a machine's own may constrain torch
    folder, target = tmp_path / "wheels", tmp_path / "target"
    write_wheel(folder, "small", "1", {"small.py": ""}, needs=["numpy", "torch"])
    write_wheel(folder, "greedy", "1", {"greedy.py": ""}, needs=["torch<2"])
    for name in ("numpy", "torch"):
        write_wheel(folder, name, "1.0", {f"{name}.py": ""})
    assert wheels.install(folder, ["small"], target) == ["small"]
    with pytest.raises(SystemExit, match="asks for another torch"):
        wheels.install(folder, ["greedy"], target)
    assert [file.name for file in target.glob("*.py")] == ["small.py"]


def test_a_part_that_fails_or_hangs_does_not_stop_the_others(capfd):
    scripts = {"fails": "exit 3", "hangs": "echo early; sleep 99", "works": "echo late"}
    parts = {name: Part(["sh", "-c", script], 1) for name, script in scripts.items()}
    outcomes = run_parts(parts, time.monotonic() + 1, dict(os.environ))
    assert [each["outcome"] for each in outcomes.values()] == ["failed", "out of time", "passed"]
    assert {"early", "late"} < set(capfd.readouterr().out.split())


def with_dependencies(lines, found):
    for wanted in map(Requirement, lines):
        name = canonicalize_name(wanted.name)
        if name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found.add(name)
            with_dependencies(metadata.requires(name) or (), found)
    return found


WITH_FEW_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # importing these now fails
import pytest
from benchmarks.gpu import __main__ as command, cases, memory, recovery
assert pytest.main(["--collect-only", "-qq", "-m", "gpu", *command.gpu_test_files()]) == 0
for name in cases.cases("cpu"):
    assert cases.Examples(name, "cpu", 1)[0] and cases.model(name, "cpu")
on_gpu = memory.report_of(cases.run_file("small mlp", "cuda", 1), device="cuda")
reserved = memory.predicted_reserved_bytes(on_gpu)
assert reserved > on_gpu.peak_bytes and reserved % (2 << 20) == 0, "it reserves 2 MiB blocks"
memory.measure("vit-base", "cpu")
"""


def test_the_gpu_tests_and_the_benchmarks_need_only_torch_and_the_wheels():
    # conda's torch needs optree, and says so only in conda's own metadata.
    present = with_dependencies([*wheels.requirements(), "torch"], {"dlctl", "optree"})
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if not present & set(map(canonicalize_name, packages))
        and module not in ("tests", "benchmarks", *sys.stdlib_module_names)
    ]
    assert "transformers" in absent
    done = subprocess.run(
        [sys.executable, "-c", WITH_FEW_PACKAGES, *absent],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert abs(json.loads(done.stdout.splitlines()[-1])["allocated"]["error"]) < 0.03


def test_both_contenders_of_the_step_time_do_the_same_training(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    row = step_time.compare("small mlp", "cpu", window=2)
    assert "failure" not in row, row
    ours, plain = row["mean_loss"].values()
    assert ours == pytest.approx(plain, rel=1e-4)
    assert [len(each) for each in row["milliseconds"].values()] == [step_time.WINDOWS] * 2
