"""A run that is stopped or hit by a fault must end with the same result as an undisturbed one."""

import pytest
import torch
from safetensors.torch import load_file

from dlctl.errors import SettingError, StoppedError
from dlctl.protocol.checkpoint_layout import write_manifest
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, classify, train_plainly

RECOVERS = {"recovery": {"host_timeout": "1s"}}
HARD = RECOVERS | {
    "model": "nets.py:noisy",
    "data": {
        "train": {"factory": "sets.py:points", "args": {"count": 48}},
        "eval": "sets.py:points",
    },
    "optimizer": {"factory": "torch.optim:AdamW", "args": {"lr": 0.01}},
    "scheduler": {"factory": "nets.py:decay", "interval": "step"},
    "training.epochs": 3,
}
COUNTING = RECOVERS | {
    "model": "nets.py:Counter",
    "loss": "nets.py:Total",
    "data": {"train": "sets.py:numbered"},
    "optimizer.args.lr": 1,
    "training.batch_size": 2,
}
AVERAGE = "watchers.py:Average"
AVERAGING = {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 4, "outer": {}}}


def at(do, mark=None, *others, **args):
    args = {"do": do, "mark": mark and str(mark), **args}
    return {"hooks": [*others, {"factory": "watchers.py:At", "args": args}]}


def in_step(do, rank, call, tmp_path):
    args = {"do": do, "rank": rank, "call": call, "mark": str(tmp_path / "mark")}
    return {"step": {"factory": "nets.py:faulty_step", "args": args}}


def stopped(local_cluster, workers, changes, *hooks, step, resume=None, **jobs):
    folder = resume.folder if resume else local_cluster.next_folder
    args = {"request": str(folder.stop_request), "step": step}
    hooks = [*hooks, {"factory": "stopping.py:RequestStop", "args": args}]
    run = local_cluster.train(workers, changes | {"hooks": hooks}, resume=resume, **jobs)
    assert isinstance(run.error, StoppedError), run.error
    return run


def assert_identical(run, other):
    torch.testing.assert_close(run.weights, other.weights, rtol=0, atol=0)
    assert (run.state.step, run.state.examples) == (other.state.step, other.state.examples)
    assert run.metrics["loss"] == pytest.approx(other.metrics["loss"])


def counts(run):
    return set(torch.cat(list(run.weights.values())).tolist())


@pytest.fixture(scope="module")
def undisturbed(local_cluster):
    return local_cluster.train(2, HARD | {"hooks": [AVERAGE]})


@pytest.mark.parametrize(
    ("do", "rank", "words"),
    [
        ("SIGKILL", 0, "was killed by SIGKILL"),
        ("SIGSEGV", 1, "was killed by SIGSEGV"),
        ("SIGSTOP", 0, "is frozen"),
        ("SIGSTOP", 1, "is frozen"),
    ],
)
def test_either_worker_killed_or_frozen(either_cluster, undisturbed, tmp_path, do, rank, words):
    run = either_cluster.train(2, HARD | {"hooks": [AVERAGE]} | in_step(do, rank, 4, tmp_path))
    assert_identical(run, undisturbed)
    [fault] = run.state.faults
    assert fault.startswith(f"worker:{rank} on localhost {words}")
    assert (run.starts(), run.state.restarts) == ([0, 3], 1)


def test_a_worker_killed_while_it_evaluates(local_cluster, undisturbed, tmp_path):
    run = local_cluster.train(2, HARD | {"hooks": [AVERAGE]} | in_step("SIGKILL", 1, 8, tmp_path))
    assert_identical(run, undisturbed)
    assert run.starts() == [0, 6]


def test_stopped_and_resumed(local_cluster, undisturbed):
    first = stopped(local_cluster, 2, HARD, AVERAGE, step=7)
    assert first.state.step == 8, "the next step's all-reduce tells all workers"
    run = local_cluster.train(2, HARD | {"hooks": [AVERAGE]}, resume=first)
    assert_identical(run, undisturbed)
    assert (run.starts(), run.state.restarts) == ([0, first.state.step], 0)


def test_three_workers_agree_to_rounding_and_fp16_keeps_its_scale(local_cluster, tmp_path):
    changes = RECOVERS | {"training.precision": "fp16"}
    run, undisturbed = (
        local_cluster.train(3, changes | in_step("SIGKILL", 0, 6, tmp_path)),
        local_cluster.train(3, changes),
    )
    torch.testing.assert_close(run.weights, undisturbed.weights, rtol=0, atol=1e-4)
    assert run.starts() == [0, 5]


def test_a_thawed_layer_stays_thawed(either_cluster, tmp_path):
    changes, thaw = RECOVERS | {"model": "nets.py:half_frozen"}, "watchers.py:Thaw"
    run = either_cluster.train(2, changes | at("die", tmp_path / "mark", thaw, step=7))
    assert_identical(run, either_cluster.train(2, changes | {"hooks": [thaw]}))


def test_averaging_stopped_and_resumed(local_cluster):
    changes = HARD | AVERAGING | {"checkpoint.every": 3}
    first = stopped(local_cluster, 2, changes, AVERAGE, step=7)
    assert first.state.step == 10, "it finishes its round"
    run = local_cluster.train(2, changes | {"hooks": [AVERAGE]}, resume=first)
    assert_identical(run, local_cluster.train(2, HARD | AVERAGING | {"hooks": [AVERAGE]}))


def test_under_averaging_a_lost_worker_costs_one_round(local_cluster, tmp_path):
    changes = RECOVERS | AVERAGING
    run = local_cluster.train(2, changes | at("die", tmp_path / "mark", step=7))
    assert run.starts() == [0, 5]
    assert_identical(run, local_cluster.train(2, changes))  # SGD has no state for it to lose


def test_a_lost_worker_takes_a_survivors_optimizer_state(local_cluster, tmp_path):
    changes = HARD | AVERAGING | {"training.steps": 12, "checkpoint.keep": 1}
    run = local_cluster.train(2, changes | at("die", tmp_path / "mark", step=9))
    [folder] = run.folder.checkpoints.iterdir()

    def adams_steps(part):
        return {t.item() for t in load_file(folder / f"{part}.safetensors").values() if not t.ndim}

    assert adams_steps("worker-1") == adams_steps("worker-0") and min(adams_steps("worker-1")) >= 12


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("do", ["die", "kill_ps"])
def test_the_parameter_server_loses_and_repeats_no_example(local_cluster, tmp_path, mode, do):
    changes = COUNTING | {"strategy": {"kind": "parameter-server", "mode": mode}}
    changes |= {"checkpoint.every": 4}
    run = local_cluster.train(
        2 if mode == "sync" else 1, changes | at(do, tmp_path / "mark", rank=0, step=6), ps=2
    )
    assert counts(run) == {2}
    assert run.starts() == [0, 6 if do == "die" else 4]


def test_a_parameter_server_resumes_on_other_shards_with_its_optimizer(local_cluster):
    changes = HARD | {"strategy": {"kind": "parameter-server", "mode": "sync"}}
    first = stopped(local_cluster, 2, changes, step=7, ps=2)
    assert_identical(
        local_cluster.train(2, changes, resume=first, ps=1), local_cluster.train(2, changes, ps=1)
    )


@pytest.mark.parametrize(
    "changes", [{"data.repartition": "on-resize"}, {"strategy.kind": "parameter-server"}]
)
def test_another_number_of_workers_skips_and_repeats_nothing(local_cluster, changes):
    slow = {"factory": "watchers.py:Until", "args": {"file": "never"}}
    first = stopped(
        local_cluster,
        1 if "strategy.kind" in changes else 3,
        COUNTING | changes,
        slow,
        step=2,
        ps=1,
    )
    run = local_cluster.train(2, COUNTING | changes, resume=first, ps=1)
    assert 0 < run.starts()[1] < run.state.step == run.state.total_steps
    assert (counts(run), run.state.examples) == ({2}, 74)


def test_more_epochs_and_another_rate(local_cluster):
    run = local_cluster.train(2, {"training.epochs": 3}, resume=local_cluster.train(2))
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8, epochs=3))
    changes = {"training.epochs": 4, "optimizer.args.lr": 0.5, "hooks": ["watchers.py:Diary"]}
    assert local_cluster.train(2, changes, resume=run).notes(0)["rates"] == [0.5] * 5


def test_a_schedule_is_stretched_over_more_epochs(local_cluster):
    changes = {"scheduler": HARD["scheduler"], "hooks": ["watchers.py:Diary"]}
    run = local_cluster.train(
        2, changes | {"training.epochs": 4}, resume=local_cluster.train(2, changes)
    )
    assert run.notes(0)["rates"] == pytest.approx([0.1 * (1 - n / 20) for n in range(10, 20)])


def test_an_exception_that_comes_once_is_a_fault(local_cluster, undisturbed, tmp_path):
    changes = HARD | {"checkpoint.every": 4} | at("fail", tmp_path / "mark", AVERAGE, step=7)
    run = local_cluster.train(2, changes)
    assert_identical(run, undisturbed)
    assert run.starts() == [0, 4], "the hook that raised must run again"


def test_an_exception_that_comes_again_is_a_bug(local_cluster):
    run = local_cluster.train(2, RECOVERS | at("fail"))
    assert ("a bug and not a fault" in str(run.error), run.state.restarts) == (True, 1)


def test_restarts_run_out(local_cluster):
    run = local_cluster.train(1, {"recovery.max_restarts": 2} | at("die", rank=0))
    assert ("2 restarts did not help" in str(run.error), run.state.restarts) == (True, 2)


def test_a_stuck_worker_is_named_with_its_stack(local_cluster, tmp_path):
    changes = {"recovery": {"hang_timeout": "1s"}} | at("sleep", tmp_path / "mark", step=3)
    run = local_cluster.train(2, changes)
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8))
    [error] = (event["error"] for event in run.events("fault"))
    assert error["message"].startswith("worker:1 on localhost has been stuck at step")
    assert error["traceback"].splitlines()[-1].startswith('  File "watchers.py", line ')
    assert error["traceback"].endswith("in sleep\n")


def test_a_slow_first_step_and_a_long_evaluation_are_no_fault(local_cluster):
    step = {"factory": "nets.py:slow_at_first", "args": {"seconds": 1.6}}
    changes = {"step": step, "data.eval": "sets.py:points"}
    run = local_cluster.train(
        2, changes | {"recovery": {"hang_timeout": "0.5s", "host_timeout": "1s"}}
    )
    assert (run.error, run.state.faults) == (None, [])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "shard-0.safetensors has "),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "fails its checksum"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(local_cluster, damage, words):
    args = {"folder": str(local_cluster.next_folder.checkpoints), "step": 9}
    hook = {"factory": "watchers.py:WaitsForFetch", "args": args}
    first = local_cluster.train(2, {"checkpoint": {"every": 4, "keep": 2}, "hooks": [hook]})
    before, last = sorted(first.folder.checkpoints.iterdir())
    (last / "shard-0.safetensors").write_bytes(damage((last / "shard-0.safetensors").read_bytes()))
    run = local_cluster.train(2, {"training.epochs": 3}, resume=first)
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8, epochs=3))
    assert run.starts()[1] == int(before.name.split("-")[1]) < 10
    [warning] = run.state.warnings
    assert last.name in warning and words in warning


def test_a_run_with_no_complete_checkpoint_or_a_newer_format_is_refused(local_cluster):
    first = local_cluster.train(1, {"checkpoint": {"keep": 1, "fetch": "final"}})
    [manifest] = first.folder.checkpoints.glob("*/course.json")
    assert not first.events("fetched")[:-1]
    for words in ("course.json cannot be read", "upgrade"):
        manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 3'))  # one bit
        if words == "upgrade":
            write_manifest(manifest, {"format": 2})
        error = local_cluster.train(1, resume=first).error
        assert (error.exit_code, words in str(error), manifest.exists()) == (2, True, True)


def test_a_changed_model_names_the_tensors(local_cluster):
    error = local_cluster.train(1, {"model.args.hidden": 9}, resume=local_cluster.train(1)).error
    assert error.exit_code == 2
    assert "0.weight is [8, 5], and the model's is [9, 5]" in error.hints


def test_a_full_disk_keeps_the_last_good_checkpoint(local_cluster):
    run = local_cluster.train(1, {"checkpoint.every": 2} | at("fill_disk", rank=0, step=6))
    assert "localhost cannot write checkpoints" in run.state.warnings[0]
    assert "cannot write the model" in run.error.message
    resumed = local_cluster.train(1, resume=run)
    assert resumed.starts()[1] == 4
    assert_same_weights(resumed.weights, train_plainly(nets.mlp, sets.points(), 4), 0)


@pytest.mark.parametrize("jobs", [{}, {"evaluator": 1}])
def test_the_best_weights_are_kept(local_cluster, jobs):
    changes = {"checkpoint.best": {"metric": "eval_loss", "mode": "max"}, "training.epochs": 3}
    run = local_cluster.train(2, changes | {"data.eval": "sets.py:points"}, **jobs)
    scores = [e["values"]["eval_loss"] for e in run.events("metrics") if "eval_loss" in e["values"]]
    model = nets.mlp()
    model.load_state_dict(load_file(run.folder.best))
    assert classify(model, sets.points().tensors).item() == pytest.approx(max(scores))
    assert run.state.best["value"] == max(scores)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"checkpoint.best": {"metric": "los", "mode": "min"}}, "did you mean loss?"),
        ({"hooks": ["watchers.py:Unsaveable"]}, "cannot be saved"),
    ],
)
def test_what_cannot_be_saved_is_a_wrong_setting(local_cluster, changes, words):
    run = local_cluster.train(1, RECOVERS | changes)
    assert isinstance(run.error, SettingError)
    assert (words in str(run.error), run.state.restarts) == (True, 0)
