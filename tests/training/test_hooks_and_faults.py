"""A worker may die anywhere: in a hook, or while it saves. No call and no file may be lost."""

import gzip
import zipfile

import pytest
from safetensors.torch import load_file

from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.training.test_recovery import RECOVERS, at, stopped

SCORED = RECOVERS | {"data.eval": "sets.py:points", "checkpoint.every": 3}
AVERAGING = {"kind": "parameter-averaging", "averaging_frequency": 1}
SYNC = {"kind": "parameter-server", "mode": "sync"}


def call_files(**args):
    return {"hooks": [{"factory": "watchers.py:Receipts", "args": args}]}


@pytest.mark.parametrize(
    ("strategy", "fatal"),
    [
        *(({}, fatal) for fatal in ("step 4", "eval 5", "epoch 0", "epoch 1", "end")),
        *((AVERAGING, fatal) for fatal in ("step 4", "round 4")),
        *((SYNC, fatal) for fatal in ("step 4", "step 5", "epoch 0")),
    ],
)
def test_a_hook_that_a_fault_interrupted_runs_again(local_cluster, tmp_path, strategy, fatal):
    hooks = call_files(fatal=fatal, mark=str(tmp_path / "mark"))
    run = local_cluster.train(
        2, SCORED | hooks | {"strategy": strategy}, **{"ps": 1} if strategy is SYNC else {}
    )
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8))
    calls = ["eval 5", "eval 10", "epoch 0", "epoch 1", "end"]
    for kind in ("step", "round") if strategy is AVERAGING else ("step",):
        calls += [f"{kind} {step}" for step in range(1, 11)]
    expected = {f"{call} on {rank}" for call in calls for rank in (0, 1)}
    assert {each.name for each in run.folder.outputs.iterdir()} == expected
    assert run.state.restarts == 1


def test_an_asynchronous_workers_hook_runs_for_a_step_that_the_server_counted(
    local_cluster, tmp_path
):
    hooks = call_files(fatal="step 4", mark=str(tmp_path / "mark"))
    run = local_cluster.train(1, RECOVERS | hooks | {"strategy.kind": "parameter-server"}, ps=1)
    steps = {each.name for each in run.folder.outputs.glob("step *")}
    assert steps == {f"step {step} on 0" for step in range(1, 21)}
    assert run.starts() == [0, 4]


@pytest.mark.parametrize("call", [2, 3, 4])
@pytest.mark.parametrize(
    "point",
    ["storage.write_tensors", "CheckpointStorage._finalize", "checkpoint_layout.write_manifest"],
)
def test_a_death_while_saving_costs_one_restart(local_cluster, tmp_path, point, call):
    args = {"point": point, "call": call, "mark": str(tmp_path / "mark")}
    hooks = [{"factory": "fatal_hooks.py:DiesWhileSaving", "args": args}]
    best = {"checkpoint.best": {"metric": "eval_loss", "mode": "max"}}
    run = local_cluster.train(2, SCORED | best | {"hooks": hooks})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8))
    assert (run.state.restarts, run.state.warnings) == (1, [])
    first_epoch = train_plainly(nets.mlp, sets.points(), 8, epochs=1)
    assert_same_weights(load_file(run.folder.best), first_epoch)


def test_a_stop_closes_what_hooks_have_open(local_cluster):
    run = stopped(local_cluster, 1, RECOVERS, "watchers.py:KeepsArchivesOpen", step=3)
    steps, outputs = [str(step + 1) for step in range(run.state.step)], run.folder.outputs
    assert gzip.decompress((outputs / "steps.gz").read_bytes()).decode().split() == steps
    assert zipfile.ZipFile(outputs / "steps.zip").namelist() == steps
    assert (outputs / "farewell").read_text() == "kept"


def test_a_slow_hook_at_the_first_step_is_not_a_hang(local_cluster):
    changes = {"recovery": {"hang_timeout": "0.2s", "max_restarts": 0}, "training.steps": 1}
    run = local_cluster.train(1, changes | at("sleep_briefly", rank=0, step=1))
    assert (run.error, run.state.faults) == (None, [])


@pytest.mark.parametrize(
    ("point", "step", "place"),
    [
        ("pre_update", 2, "at step 3"),
        ("post_update", 3, "at step 3"),
        ("on_epoch", 10, "in on_epoch after step 10"),
        ("on_end", 20, "in on_end after step 20"),
    ],
)
def test_a_hooks_error_names_its_step(local_cluster, point, step, place):
    hook = {"factory": "fatal_hooks.py:FailsIn", "args": {"point": point, "step": step}}
    assert f"failed {place}: ValueError" in local_cluster.train(1, {"hooks": [hook]}).error.message
