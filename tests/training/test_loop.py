"""The training loop: data order, hooks, stopping, and how failures are reported."""

import pytest
import torch

from dlctl.errors import SettingError

DIARY = {"hooks": ["watchers.py:Diary"]}
NUMBERED = DIARY | {"data.train": "sets.py:numbered"}


def at(do, **args):
    return {"hooks": [{"factory": "watchers.py:At", "args": {"do": do, **args}}]}


def test_a_shuffled_epoch_uses_every_example_once_in_an_order_set_by_the_seed(local_cluster):
    def seen(seed):
        changes = {"data.shuffle": True, "training.epochs": 1, "training.seed": seed}
        run = local_cluster.train(3, NUMBERED | changes)
        return [index for rank in range(3) for index in run.notes(rank)["seen"]]

    first = seen(1)
    assert sorted(first) == list(range(37))
    assert seen(1) == first != seen(2)


def test_workers_with_shares_of_unequal_length(local_cluster):
    run = local_cluster.train(2, DIARY | {"data.train": "sets.py:own_share"})
    assert run.notes(0)["seen"] == [0, 1, 2] * 2
    assert run.notes(1)["seen"] == list(range(3, 17)) * 2
    assert (run.state.step, run.state.examples) == (8, 34)


def test_steps_ends_the_run_in_mid_epoch_and_hooks_come_in_order(local_cluster):
    changes = {"training.steps": 12, "training.eval_every": 4, "data.eval": "sets.py:points"}
    run = local_cluster.train(2, DIARY | changes)
    assert run.state.step == run.state.total_steps == 12
    assert run.notes(1)["calls"] == [
        ["eval", 0, 4],
        ["eval", 0, 5],
        ["epoch", 0, 5],
        ["eval", 1, 8],
        ["eval", 1, 10],
        ["epoch", 1, 10],
        ["eval", 2, 12],
    ]


def test_what_hooks_see_log_and_write(local_cluster):
    run = local_cluster.train(2, DIARY | {"data.eval": "sets.py:points", "training.threads": 3})
    notes = run.notes(1)
    assert (notes["model"], notes["world_size"], notes["threads"]) == ("Sequential", 2, 3)
    assert notes["metrics"] == run.metrics | {"answer": 43}
    assert run.metrics["answer"] == 42
    outputs = run.folder.outputs
    assert (outputs / "rank.txt").read_text() == "0"
    assert [path.name for path in (outputs / "worker-1").iterdir()] == ["rank.txt"]
    assert (outputs / "worker-1/rank.txt").read_text() == "1"
    assert run.folder.log("worker:1").read_text() == "farewell from rank 1\n"


def test_one_workers_hook_stops_them_all(local_cluster):
    stopped, short = (
        local_cluster.train(2, at("stop", step=3)),
        local_cluster.train(2, {"training.steps": 3}),
    )
    assert stopped.state.step == 3
    torch.testing.assert_close(stopped.weights, short.weights, rtol=0, atol=0)


def test_a_plateau_scheduler_is_given_the_loss(local_cluster):
    scheduler = {
        "factory": "torch.optim.lr_scheduler:ReduceLROnPlateau",
        "args": {"mode": "max", "patience": 0, "factor": 0.5},
        "interval": "epoch",
    }
    run = local_cluster.train(1, DIARY | {"scheduler": scheduler, "training.epochs": 3})
    assert run.notes(0)["rates"][::10] == [0.1, 0.1, 0.05]


def test_one_task_of_a_host_builds_the_data_first(local_cluster):
    assert local_cluster.train(3, {"data.train": "sets.py:downloaded"}).error is None


@pytest.mark.parametrize(
    ("changes", "task", "words"),
    [
        (at("fail"), "worker:1", "at step 2: ValueError: the kettle is empty"),
        (at("fail", rank=0), "worker:0", "the kettle is empty"),
        (at("die", rank=2), "worker:2", "killed by SIGKILL"),
        (at("leave"), "worker:1", "exited with code 0 before it had finished"),
        ({"data.train": "sets.py:poisoned", "data.train.args.index": 21}, "worker:2", "not finite"),
        ({"data.eval": "sets.py:poisoned"}, None, "the evaluation loss is nan"),
        ({"data.train.args.count": 0}, None, "data.train has no examples"),
        ({"data.eval": "sets.py:points", "data.eval.args.count": 0}, None, "data.eval has no"),
        ({"data.train.args.count": 11, "data.drop_last": True}, None, "do not fill one step"),
        ({"data.train": "sets.py:differing"}, None, "38 examples for worker:1 on localhost"),
        ({"data.train": "sets.py:one_shot"}, None, "no examples in epoch 2"),
        ({"step": "nets.py:float_step"}, None, "without .item()"),
        (
            {"loss": {"factory": "torch.nn:CrossEntropyLoss", "args": {"reduction": "none"}}},
            None,
            "the loss has shape [4]",
        ),
    ],
)
def test_a_failure_has_one_root_cause(local_cluster, changes, task, words):
    run = local_cluster.train(3, changes)
    assert words in str(run.error)
    assert (run.error.exit_code, run.error.others) == (1, [])
    assert task in (None, run.error.task)
    assert not run.folder.model.exists()


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"optimizer.factory": "torch.optim:SGDD"}, ("optimizer",), "did you mean SGD?"),
        ({"model.args.hiden": 3}, ("model", "args", "hiden"), "did you mean hidden?"),
        ({"model": "sets.py:points"}, ("model",), "return a torch.nn.Module"),
        ({"data.train": "nets.py:class_weighted"}, ("data", "train"), "not a data set"),
        ({"hooks": ["nets.py:mlp"]}, ("hooks", 0), "not a hook"),
        (
            {
                "data.train": "sets.py:Stream",
                "scheduler": {"factory": "nets.py:decay", "interval": "step"},
            },
            ("scheduler",),
            "set training.steps",
        ),
    ],
)
def test_a_setting_that_only_a_task_can_check_is_named(local_cluster, changes, key, words):
    error = local_cluster.train(1, changes).error
    assert isinstance(error, SettingError)
    assert error.key == key
    assert words in str(error)
