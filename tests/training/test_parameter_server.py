"""The parameter-server strategy, in sync and async mode."""

from collections import Counter

import pytest
import torch
from torch.optim import AdamW, lr_scheduler

from dlctl.spec.placement.roles import assign_to_shards
from tests.support.command import events_of
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

NUMBERED = {"hooks": ["watchers.py:Diary"], "data.train": "sets.py:numbered"}
SLOW_FIRST = {"step": {"factory": "nets.py:slow_step", "args": {"seconds": 0.1}}}


def server(mode, **settings):
    return {"strategy": {"kind": "parameter-server", "mode": mode, **settings}}


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_one_worker_is_plain_pytorch(local_cluster, mode):
    changes = {
        "model": "nets.py:normalised",
        "data.train.args.count": 38,
        "optimizer": {"factory": "torch.optim:AdamW"},
        "scheduler": {
            "factory": "torch.optim.lr_scheduler:OneCycleLR",
            "args": {"max_lr": 0.05},
            "interval": "step",
        },
    }
    plain = train_plainly(
        nets.normalised,
        sets.points(38),
        4,
        optimizer=AdamW,
        scheduler=lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 20),
    )
    assert_same_weights(local_cluster.train(1, server(mode) | changes, ps=2).weights, plain, 0)


@pytest.mark.parametrize(
    ("model", "data", "changes", "plainly"),
    [
        (nets.mlp, sets.points, {"training.clip_norm": 0.2}, {"clip": 0.2}),
        (nets.Tagger, sets.sentences, {}, {}),
        (lambda: nets.Tagger(True), sets.sentences, {"model.args.sparse": True}, {}),
        (nets.Branching, sets.points, {}, {}),
        (nets.mlp, lambda: sets.points(2), {"data.train.args.count": 2}, {}),
    ],
    ids=["clipped", "padded and tied", "sparse", "unused", "more workers than examples"],
)
def test_sync_over_two_shards_is_one_process_with_the_summed_batch(
    local_cluster, model, data, changes, plainly
):
    is_tagger = data is sets.sentences
    name = "Tagger" if is_tagger else model.__name__
    names = {
        "model": f"nets.py:{name}",
        "data.train": f"sets.py:{'sentences' if is_tagger else 'points'}",
    }
    run = local_cluster.train(3, server("sync") | names | changes, ps=2)
    assert_same_weights(run.weights, train_plainly(model, data(), 12, **plainly))
    assert {task.activity for task in run.state.tasks.values()} == {"finished"}
    assert [event["code"] for event in events_of(run.folder.path, "exit")] == [0] * 5


def test_lazy_layers_an_epochs_scheduler_and_bf16(local_cluster):
    scheduler = {"factory": "nets.py:decay", "interval": "epoch"}
    changes = {"model": "nets.py:lazy", "scheduler": scheduler}
    ours = local_cluster.train(2, server("sync", compression="bf16") | changes, ps=1).weights
    theirs = local_cluster.train(2, changes).weights
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert not torch.allclose(ours["0.weight"], theirs["0.weight"], rtol=0, atol=1e-6)


def test_sync_takes_the_mean_of_the_workers_buffers(local_cluster):
    changes = {"model": "nets.py:normalised", "training.steps": 1}
    weights = local_cluster.train(2, server("sync") | changes, ps=2).weights
    torch.manual_seed(0)
    expected = 0.1 * nets.normalised()[0](sets.points().tensors[0][:8]).mean(0)
    torch.testing.assert_close(weights["1.running_mean"], expected)
    assert weights["1.num_batches_tracked"] == 1


def test_async_gives_a_slow_worker_less_and_uses_every_example_once(local_cluster):
    changes = {
        "data.train.args.count": 203,
        "training.eval_every": 30,
        "data.eval": "sets.py:points",
    }
    run = local_cluster.train(3, server("async") | NUMBERED | SLOW_FIRST | changes, ps=2)
    slow, *fast = run.seen()
    assert Counter(slow + fast[0] + fast[1]) == dict.fromkeys(range(203), 2)
    assert len(slow) < min(map(len, fast))
    assert run.state.step == run.state.total_steps == 2 * 51
    assert [step for kind, _, step in run.notes(0)["calls"] if kind == "eval"] == [
        30,
        51,
        60,
        90,
        102,
    ]
    assert run.notes(0)["weights"] == run.notes(1)["weights"] == run.notes(2)["weights"]


@pytest.mark.parametrize("bound", [0, 2])
def test_no_worker_gets_further_ahead_than_the_bound(local_cluster, tmp_path, bound):
    hook = {"factory": "watchers.py:LogsGradientOrder", "args": {"log": str(tmp_path / "log")}}
    changes = {"hooks": [hook], "data.train.args.count": 400, "training.steps": 17}
    run = local_cluster.train(3, server("async", max_staleness=bound) | SLOW_FIRST | changes, ps=1)
    assert (run.error, run.state.step) == (None, 17)
    taken, leads = dict.fromkeys("012", 0), []
    for rank in (tmp_path / "log").read_text().split():
        leads.append(taken[rank] - min(taken.values()))
        taken[rank] += 1
    assert max(leads) == bound


def test_a_backup_worker_drops_the_stragglers_batches_alone(local_cluster):
    changes = {"data.train.args.count": 240, "training.epochs": 1}
    run = local_cluster.train(
        3, server("sync", backup_workers=1) | NUMBERED | SLOW_FIRST | changes, ps=2
    )
    seen = run.seen()
    assert all(number // 4 % 3 == rank for rank in range(3) for number in seen[rank])
    assert Counter(number // 12 for own in seen for number in own) == dict.fromkeys(range(20), 8)
    assert len(seen[0]) < len(seen[1])
    assert (run.state.step, run.state.examples) == (20, 160)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_workers_that_finish_unevenly(local_cluster, mode):
    run = local_cluster.train(
        3, server(mode) | NUMBERED | {"data.train": "sets.py:OwnStream"}, ps=1
    )
    assert run.seen() == [[0, 1, 2] * 2, list(range(3, 17)) * 2, []]
    assert run.state.step == (10 if mode == "async" else 8)


def test_a_hook_stops_all_workers(local_cluster):
    hooks = {"hooks": [{"factory": "watchers.py:At", "args": {"do": "stop", "step": 3}}]}
    run = local_cluster.train(2, server("sync") | hooks, ps=2)
    torch.testing.assert_close(run.weights, local_cluster.train(2, {"training.steps": 3}).weights)


def test_a_nan_gradient_is_named_and_not_applied(local_cluster):
    run = local_cluster.train(2, server("sync") | {"step": "nets.py:nan_gradient_step"}, ps=1)
    assert (run.error.task, run.state.step) == ("worker:1", 0)
    assert "gradient is not finite" in run.error.message


def test_tensors_are_assigned_to_shards_unsplit_and_by_size():
    sizes = {"a": 10, "b": 60, "c": 20, "d": 30}
    assert assign_to_shards(sizes, 2) == [
        ["b"],
        ["d", "c", "a"],
    ]
