"""Ordinary PyTorch code that is easy to train wrongly without any error."""

import gzip

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

SYNC = {"strategy": {"kind": "parameter-server", "mode": "sync"}}
ADAM = {"optimizer": {"factory": "torch.optim:AdamW"}}
DIARY = {"hooks": ["watchers.py:Diary"]}


def test_averaging_takes_buffers_that_begin_infinite_or_empty(local_cluster):
    changes = {"model": "nets.py:WithObserverBuffers", "training.steps": 1}
    weights = local_cluster.train(2, changes | {"strategy.kind": "parameter-averaging"}).weights
    halves = sets.points().tensors[0][:8].view(2, 4, 5)
    torch.testing.assert_close(weights["lowest"], halves.amin((1, 2)).mean())
    torch.testing.assert_close(weights["last"], halves[:, 0].mean(0))


def own_streams(*counts):
    return {"data.train": {"factory": "sets.py:StreamOfLength", "args": {"counts": list(counts)}}}


def buffers_after(count, seed):
    model = nets.WithHistory()
    for points, _ in DataLoader(sets.points(count, seed), 4):
        model(points)
    return dict(model.named_buffers())


@pytest.mark.parametrize(
    "settings", [{}, {"fragments": 2, "overlap": 1}], ids=["plain", "streaming"]
)
def test_a_buffer_that_grows_is_averaged_over_the_workers_with_its_shape(two_hosts, settings):
    """The first host has the busiest worker and one without data. The last worker has one batch."""
    strategy = {"kind": "parameter-averaging", "averaging_frequency": 8, **settings}
    changes = {"model": "nets.py:WithHistory", "strategy": strategy, "training.epochs": 1}
    run = two_hosts.train(2, changes | own_streams(0, 28, 26, 4) | DIARY)
    busiest, other = buffers_after(28, 1), buffers_after(26, 2)
    mean = (28 * busiest["history"] + 26 * other["history"]) / 54
    torch.testing.assert_close(run.weights["history"], mean)
    assert run.weights["sizes"].tolist() == [4] * 7
    assert all(run.notes(rank)["weights"] == run.notes(0)["weights"] for rank in range(4))


@pytest.mark.parametrize("settings", [{}, {"compression": "int8"}], ids=["plain", "streaming"])
def test_rounds_go_on_while_one_worker_grows_a_buffer_and_one_has_no_data(two_hosts, settings):
    strategy = {"kind": "parameter-averaging", "averaging_frequency": 2, **settings}
    changes = {"model": "nets.py:WithHistory", "strategy": strategy}
    run = two_hosts.train(2, changes | own_streams(0, 28, 0, 0) | DIARY)
    plain = train_plainly(nets.WithHistory, sets.points(28, 1), 4)
    assert_same_weights(run.weights, plain, 1e-2 if settings else 1e-5)
    assert all(run.notes(rank)["weights"] == run.notes(0)["weights"] for rank in range(4))


def test_a_ps_takes_a_buffer_whose_shape_differs_from_the_first_worker(local_cluster):
    changes = SYNC | {"model": "nets.py:WithBatchShapedBuffer", "training.epochs": 1}
    run = local_cluster.train(2, changes | own_streams(4, 3), ps=1)
    torch.testing.assert_close(run.weights["batch"], sets.points(4, 0).tensors[0])


def test_a_ps_run_resumes_with_a_buffer_that_began_empty(local_cluster):
    changes = SYNC | {"model": "nets.py:WithObserverBuffers", "data.train.args.count": 8}
    first = local_cluster.train(1, changes | {"training.epochs": 1}, ps=1)
    run = local_cluster.train(1, changes, resume=first, ps=1)
    assert_same_weights(run.weights, train_plainly(nets.WithObserverBuffers, sets.points(8), 4))


def test_a_ps_keeps_what_its_optimizer_counts_in_its_groups(local_cluster):
    changes = SYNC | {"optimizer.factory": "nets.py:WarmingUp"}
    run = local_cluster.train(
        2, changes, resume=local_cluster.train(2, changes | {"training.epochs": 1}, ps=2), ps=2
    )
    plain = train_plainly(nets.mlp, sets.points(), 8, optimizer=lambda p: nets.WarmingUp(p, 0.1))
    assert_same_weights(run.weights, plain)


def test_a_ps_trains_a_layer_that_a_hook_thaws(local_cluster):
    changes = {"model": "nets.py:half_frozen", "hooks": ["watchers.py:Thaw"]}
    ours, theirs = local_cluster.train(2, SYNC | changes, ps=2), local_cluster.train(2, changes)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=1e-5)


def test_a_functional_loss_that_is_a_sum(local_cluster):
    run = local_cluster.train(2, {"loss": "nets.py:summed_squares", "optimizer.args.lr": 0.01})
    plain = train_plainly(
        nets.mlp,
        sets.points(),
        8,
        loss=lambda model, batch: nets.summed_squares(model(batch[0]), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01),
    )
    assert_same_weights(run.weights, plain)


def test_shifted_labels_still_count_when_a_term_is_added_to_the_loss(local_cluster):
    data = {"data.train": "sets.py:mappings", "data.eval": "sets.py:mappings"}
    plain, added = (
        local_cluster.train(2, data | {"model": f"nets.py:{m}"})
        for m in ("NextToken", "WithPenalty")
    )
    assert added.metrics == pytest.approx(plain.metrics)


def test_generators_are_made_anew_for_each_pass(local_cluster):
    run = local_cluster.train(
        2, {"data.train": "sets.py:generated", "data.eval": "sets.py:generated"}
    )
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8))
    assert len(run.events("metrics")) == 2


def test_fp16_with_a_worker_that_is_idle_from_the_start(either_cluster):
    assert (
        either_cluster.train(2, {"training.precision": "fp16", "data.train.args.count": 3}).error
        is None
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data.train": "sets.py:sharded_by_itself"}, "take `rank` in its factory"),
        ({"loss": "nets.py:LossWithTemperature"}, "temperature is not trained"),
        (
            {
                "model": "nets.py:NextToken",
                "data.train": "sets.py:mappings",
                "loss": "nets.py:flat_loss",
            },
            "loss has no effect",
        ),
    ],
)
def test_what_would_mislead_gets_a_warning(local_cluster, changes, words):
    [warning] = local_cluster.train(2, changes).state.warnings
    assert words in warning


def test_a_misspelt_hook_method(local_cluster):
    assert "did you mean on_epoch?" in str(
        local_cluster.train(1, {"hooks": ["watchers.py:Misspelt"]}).error
    )


def test_what_user_code_leaves_to_the_interpreters_exit_is_written(local_cluster):
    outputs = local_cluster.train(1, {"hooks": ["watchers.py:LeavesFilesOpen"]}).folder.outputs
    written = {path.name: path.read_bytes() for path in outputs.iterdir()}
    for name in ("global.gz", "own.gz"):
        written[name] = gzip.decompress(written[name])
    names = ["unclosed", "global.gz", "own.gz", "global", "own", "at exit", "thread"]
    assert written == dict.fromkeys(names, b"kept")


def test_what_is_in_an_open_file_outlives_a_failure(local_cluster):
    failing = {"factory": "watchers.py:At", "args": {"do": "fail", "rank": 0, "step": 3}}
    run = local_cluster.train(1, {"hooks": ["watchers.py:KeepsFileOpen", failing]})
    assert "the kettle is empty" in str(run.error)
    assert (run.folder.outputs / "steps").read_text() == "1 2 3 "


@pytest.mark.parametrize("gaps", [False, True])
def test_a_weight_that_a_hook_gives_new_strides_trains_as_before(either_cluster, gaps):
    hook = {"factory": "watchers.py:ChangesStrides", "args": {"gaps": gaps}}
    run = either_cluster.train(2, ADAM | {"hooks": [hook]})
    plain = train_plainly(nets.mlp, sets.points(), 8, optimizer=torch.optim.AdamW)
    assert_same_weights(run.weights, plain)


def test_a_ps_task_fuses_adam_for_lazy_layers(local_cluster):
    changes = ADAM | {"model": "nets.py:lazy"}
    run = local_cluster.train(2, SYNC | changes, ps=1)
    unfused = local_cluster.train(2, changes | {"optimizer.args.fused": False})
    torch.testing.assert_close(run.weights, unfused.weights, rtol=0, atol=1e-5)


def test_a_resumed_run_decides_on_fusing_by_its_current_workers(local_cluster):
    changes = ADAM | {"hooks": ["watchers.py:IsFused"]}
    run, fused = None, []
    for epochs, workers in enumerate([1, 2, 1], 1):
        run = local_cluster.train(workers, changes | {"training.epochs": epochs}, resume=run)
        fused.append(run.metrics["fused"])
    assert fused == [0, 1, 0]
