"""These tests check the memory check and the cache modes through `dlctl train`."""

import pytest
import torch

from dlctl.launch.memory_report import memory_report
from dlctl.spec.parse.yaml_io import load_yaml
from tests.support import command
from tests.support.command import dlctl, events_of

pytestmark = pytest.mark.slow

MODEL = """
import os
import torch
from torch import nn

def build():
    def block():
        return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(True), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(10)), nn.Linear(64, 4))

def data(count=64):
    return torch.utils.data.TensorDataset(torch.randn(count, 64), torch.randint(4, (count,)))

def data_on_host():
    open(os.environ["IMAGES"]).close()
    return data()
"""
RUN_FILE = """
model: model.py:build
data: {train: model.py:data}
optimizer: {factory: torch.optim:SGD}
training: {batch_size: 8, steps: 3, threads: 1}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    return tmp_path


def train(*settings, run_dir="run"):
    return ["train", "run.yaml", "--json", "--run-dir", run_dir, *(f"--set={s}" for s in settings)]


def is_on_a_host(lab, text):
    files = (path for path in lab.folder.rglob("*") if path.is_file())
    return any(p.stat().st_size == len(text) and p.read_bytes() == text.encode() for p in files)


def test_a_run_trains_within_its_budget_by_the_auto_plan(folder):
    large = ["training.batch_size=16384", "data.train.args.count=16384", "training.steps=2"]
    # Importing a CUDA build of torch takes far more RAM than importing a CPU build.
    interpreter = memory_report(folder / "run.yaml").tightest.requirements[0].parts["interpreter"]
    budget = interpreter + (192 << 20)
    settings = [*large, f"cluster.defaults.memory={budget >> 20}MiB", "cache.default=auto"]
    done = dlctl(*train(*settings), cwd=folder)
    assert done.code == 0, done
    cache = load_yaml((folder / "run/run.yaml").read_text())["cache"]
    assert cache["default"] == "device" and set(cache["layers"].values()) == {"none"}
    [report] = [event["report"] for event in events_of(folder / "run", "memory")]
    measured = max(event.get("peak_bytes") or 0 for event in events_of(folder / "run"))
    assert measured <= report["required_bytes"] + report["headroom_bytes"] <= budget


def test_cache_modes_change_no_weight_under_ddp(local_cluster):
    model = {"model": "nets.py:noisy"}
    cached = local_cluster.train(
        2, {**model, "cache": {"default": "none", "layers": {"0-2": "none"}}}
    )
    torch.testing.assert_close(
        cached.weights, local_cluster.train(2, model).weights, rtol=0, atol=0
    )


def test_data_that_only_the_host_has_is_traced_there_and_refused_before_any_task(folder, lab):
    settings = ["data.train=model.py:data_on_host", "cluster.jobs.worker=[h1]"]
    settings.append(f"cluster.hosts.h1.variables.IMAGES={folder / 'model.py'}")
    settings.append("cluster.hosts.h1.memory=100MiB")
    done = lab.dlctl(*train(*settings), cwd=folder)
    assert done.code == 3, done
    assert "worker:0 on h1 needs" in done.stderr and "no batch size fits" in done.stderr
    assert not events_of(folder / "run", "started")


@pytest.mark.parametrize("flags", [[], ["--no-memory-check"]])
def test_a_wrong_argument_is_reported_with_its_line_before_anything_is_shipped(folder, lab, flags):
    (folder / "run.yaml").write_text(RUN_FILE.replace("SGD}", "SGD, args: {lr: abc}}"))
    (folder / "never-shipped.txt").write_text(marker := f"only in {folder} {flags}")
    done = lab.dlctl(*train("cluster.jobs.worker=[h1]"), *flags, cwd=folder)
    assert done.code == 2, done
    assert "run.yaml:4: optimizer.args.lr: torch.optim:SGD does not accept 'abc'" in done.stderr
    assert not is_on_a_host(lab, marker)


def test_evaluation_data_that_only_the_host_has_is_traced_there(folder, lab):
    settings = ["data.eval=model.py:data_on_host", "cluster.jobs.worker=[h1]"]
    settings.append(f"cluster.hosts.h1.variables.IMAGES={folder / 'model.py'}")
    (folder / "shipped.txt").write_text(marker := f"only in {folder}")
    done = lab.dlctl(*train(*settings), cwd=folder)
    assert (done.code, done.json["warnings"]) == (0, []), done
    [event] = events_of(folder / "run", "memory")
    assert "traced on h1, because data.eval cannot be built here" in event["report"]["assumptions"]
    assert is_on_a_host(lab, marker)


def test_a_budget_gates_a_run_file(project):
    train = ["train", "run.yaml", "--dry-run"]
    refused = command.dlctl(*train, "--budget=1MiB", cwd=project)
    assert (refused.code, "and has 1.0 MiB" in refused.stderr) == (3, True), refused
    assert command.dlctl(*train, "--budget=64GiB", cwd=project).code == 0
