"""Tests of what a new user does first: install dlctl, run `init`, and train an example."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from safetensors.torch import load_file

import dlctl
from tests.support import ROOT, command
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow


def test_the_digits_example_from_python(tmp_path):
    example = ROOT / "examples/digits"
    result = dlctl.train(example / "run.yaml", run_dir=tmp_path, overrides={"training.epochs": 4})
    assert (result.status, result.examples) == ("succeeded", 4 * 1437)
    user_code = runpy.run_path(example / "digits.py")
    model = user_code["build"]()
    model.load_state_dict(load_file(result.run_dir / "model.safetensors"))
    images, labels = user_code["test_set"]()[list(range(360))]
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    assert result.metrics["eval_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.93


def test_python_callers_get_errors_with_a_result(project):
    with pytest.raises(dlctl.SpecError) as caught:
        dlctl.train(project / "run.yaml", overrides=["training.epoch=1"])
    assert (caught.value.exit_code, caught.value.result.status) == (2, "failed")


def test_installed_from_a_wheel_init_and_train_in_a_terminal(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "dlctl", source / "dlctl")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)

    # The new environment uses this one's libraries, but not its editable install of dlctl.
    venv.create(tmp_path / "env", symlinks=True)  # a copy would not find conda's libraries
    python, installed = tmp_path / "env/bin/python", tmp_path / "env/bin/dlctl"
    [wheel], [libraries] = tmp_path.glob("*.whl"), tmp_path.glob("env/lib/*/site-packages")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel]
    subprocess.run(install, check=True, capture_output=True)
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    subprocess.run([installed, "init", "my project"], cwd=tmp_path, check=True)
    train = [installed, "train", "my project/run.yaml", "--set", "training.steps=40"]
    terminal = Terminal(train, tmp_path, os.environ)
    *during, last = terminal.screens()
    assert terminal.finish() == 0, last
    live = ["my-project  training", "/40", " left", "examples/s", "█", "worker:0  localhost"]
    assert any(all(words in screen for words in live) for screen in during)
    assert "succeeded in" in last
    assert "worker:0  localhost" not in last
    assert "dlctl train 'my project/run.yaml' --hosts" in last
    [run] = tmp_path.glob("runs/*")
    assert (run / "outputs/sample.txt").read_text().startswith("The function ")
    [epoch] = command.events_of(run, "metrics")
    assert epoch["values"]["eval_loss"] < 3.5  # guessing among 256 bytes gives 5.5
