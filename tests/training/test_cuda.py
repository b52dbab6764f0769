"""Tests that need a real GPU. `make gpu` runs them, and all others that are marked `gpu`."""

import subprocess
import sys

import pytest
import torch

import dlctl
from dlctl.hosts.environment.requirements import TRAINING_MODULES
from dlctl.model import seeding
from dlctl.serving.replicas.remote import PRELOAD_MODULES
from tests.support.command import events_of
from tests.support.project import nets, sets, sharded
from tests.support.reference import assert_same_weights, train_plainly

FORKING = """
import importlib, os, sys, torch
def refuse(*_):
    raise AssertionError("CUDA was asked for before the fork")
asking, starting = torch.cuda.is_available, torch.cuda._lazy_init
torch.cuda.is_available = torch.cuda._lazy_init = refuse
for name in sys.argv[1:]:
    importlib.import_module(name)
torch.cuda.is_available, torch.cuda._lazy_init = asking, starting
if not os.fork():
    os._exit(int(torch.zeros(1, device="cuda" if asking() else "cpu")))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("where", ["anywhere", pytest.param("with a GPU", marks=pytest.mark.gpu)])
def test_the_fork_servers_imports_do_not_initialize_cuda(where):
    subprocess.run([sys.executable, "-c", FORKING, *TRAINING_MODULES, *PRELOAD_MODULES], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nccl_with_a_device_for_each_worker_through_a_fault(local_cluster, precision, tmp_path):
    workers = min(2, torch.cuda.device_count())
    fault = {"do": "SIGKILL", "rank": workers - 1, "call": 4, "mark": str(tmp_path / "mark")}
    settings = {"training.device": "cuda", "training.precision": precision}
    settings |= {"step": {"factory": "nets.py:faulty_step", "args": fault}}
    run = local_cluster.train(workers, settings | {"recovery.max_restarts": 1})
    assert len({task.device for task in run.state.tasks.values()} - {"cpu"}) == workers
    assert run.state.restarts == 1
    plain = train_plainly(nets.mlp, sets.points(), 4 * workers)
    assert_same_weights(run.weights, plain, 1e-4 if precision == "fp32" else 0.1)


@pytest.mark.gpu
def test_a_worker_reserves_what_was_predicted(project):
    settings = {"training.device": "cuda", "model.args.hidden": 1 << 22}
    result = dlctl.train(project / "run.yaml", overrides=settings, run_dir=project / "out")
    report = events_of(result.run_dir, "memory")[0]["report"]
    parts = report["tasks"][0]["parts"]
    predicted = sum(parts.values()) - parts["context"] + report["reclaimable_bytes"]
    measured = events_of(result.run_dir, "status")[-1]["peak_bytes"]
    print(f"predicted {predicted:,} bytes, reserved {measured:,}")
    assert predicted == pytest.approx(measured, rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_step_waits_for_a_real_gpu_once(local_cluster, precision):
    settings = {"training.device": "cuda", "training.precision": precision}
    settings |= {"model": "nets.py:normalised", "optimizer": {"factory": "torch.optim:AdamW"}}
    settings |= {"hooks": ["watchers.py:CountsWaits"], "training.clip_norm": 1}
    run = local_cluster.train(min(2, torch.cuda.device_count()), settings)
    assert run.notes(0) == {"waits": 1, "fused": True, "batch": "cuda", "device": "cuda"}


@pytest.mark.gpu
def test_a_hooks_state_is_on_the_gpu_after_a_fault(local_cluster, tmp_path):
    fault = {"do": "SIGKILL", "rank": 0, "call": 6, "mark": str(tmp_path / "mark")}
    settings = {"training.device": "cuda", "hooks": ["watchers.py:MovingAverage"]}
    settings |= {"step": {"factory": "nets.py:faulty_step", "args": fault}, "data.loaders": 1}
    run = local_cluster.train(1, settings | {"checkpoint.every": 2, "recovery.max_restarts": 1})
    assert run.error is None
    assert run.starts()[1] > 0


@pytest.mark.gpu
def test_seeding_that_spares_cudnns_dropout_state_still_seeds(monkeypatch):
    monkeypatch.setattr(seeding, "_cuda_generator", None)
    model = torch.nn.LSTM(2, 2, 2, dropout=0.5).to("cuda:0")
    torch.cuda.manual_seed(7)
    expected = torch.rand(4, device="cuda:0")
    seeding.keep_cudnn_dropout_state(model, torch.device("cuda:0"))
    seeding.seed_everything(7)
    assert torch.equal(torch.rand(4, device="cuda:0"), expected)


@pytest.mark.gpu
@pytest.mark.sharding
@pytest.mark.parametrize(
    ("model", "precision", "offload"),
    [
        ("Recurrent", "fp32", False),
        ("WithTemperature", "fp32", True),
        ("WithTemperature", "bf16", False),
        ("WithTemperature", "fp16", True),
    ],
)
def test_sharding_over_nccl_through_a_fault(local_cluster, model, precision, offload, tmp_path):
    workers = min(2, torch.cuda.device_count())
    fault = {"do": "SIGKILL", "rank": workers - 1, "call": 4, "mark": str(tmp_path / "mark")}
    run = local_cluster.train(
        workers,
        {
            "model": f"sharded.py:{model}",
            "step": {"factory": "nets.py:faulty_step", "args": fault},
            # One worker alone is sharded only if it offloads.
            "sharding": {"over": "all", "offload": offload or workers == 1},
            "training": {"device": "cuda", "precision": precision, "batch_size": 4, "epochs": 2},
            "training.clip_norm": 1,
            "data.eval": "sets.py:points",
            "checkpoint.every": 2,
            "recovery.max_restarts": 1,
        },
    )
    assert run.starts() == [0, 2]
    plain = train_plainly(getattr(sharded, model), sets.points(), 4 * workers, clip=1)
    assert_same_weights(run.weights, plain, 1e-3 if precision == "fp32" else 0.1)
