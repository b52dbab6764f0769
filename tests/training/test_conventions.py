"""dlctl follows the conventions of Hugging Face's Trainer and Lightning for a user's objects."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from dlctl.errors import SettingError, SpecError
from dlctl.spec.load.run_file import load_run_file
from tests.support import PROJECT
from tests.support.project import conventions, nets, sets
from tests.support.reference import assert_same_weights, classify, train_plainly
from tests.training.test_recovery import RECOVERS, in_step

ROWS = {"data.train": "conventions.py:rows"}
DIARY = {"hooks": ["watchers.py:Diary"]}
SCHEDULE_FREE = {"optimizer": {"factory": "schedulefree:AdamWScheduleFree", "args": {"lr": 0.05}}}
SYNC = {"kind": "parameter-server", "mode": "sync"}


@pytest.mark.parametrize(
    ("workers", "more"),
    [
        (1, {"step": "conventions.py:step_that_skips"}),
        (2, {"step": "conventions.py:step_that_skips"}),
        (2, {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 1}}),
        (2, {"strategy": SYNC}),
    ],
)
def test_a_batch_of_none_is_skipped_and_counted(either_cluster, workers, more):
    data = dict.fromkeys(["data.train", "data.eval"], "conventions.py:with_unreadable_rows")
    jobs = {"ps": 1} if more.get("strategy") is SYNC else {}
    run = either_cluster.train(
        workers, data | more | {"data.collate": "conventions.py:readable"}, **jobs
    )
    kept = [row for row in conventions.with_unreadable_rows() if row]
    assert_same_weights(run.weights, train_plainly(nets.mlp, kept, 4 * workers))
    assert (run.metrics["skipped_batches"], run.metrics["eval_skipped_batches"]) == (2, 1)


def test_a_step_that_returns_nothing_fails_in_its_first_epoch(local_cluster):
    error = local_cluster.train(1, {"step": "conventions.py:step_that_forgets"}).error
    assert "epoch 1 skipped every batch" in error.message


@pytest.mark.parametrize("loaders", [0, 1])
def test_set_epoch(local_cluster, loaders):
    run = local_cluster.train(2, {"data.train": "conventions.py:ByEpoch", "data.loaders": loaders})
    assert_same_weights(run.weights, train_plainly(nets.mlp, conventions.rows(32), 8, epochs=1))


@pytest.mark.parametrize(
    ("train", "loaders", "warns"),
    [
        ("conventions.py:Augmented", 0, True),
        ({"factory": "conventions.py:Augmented", "args": {"own_generator": True}}, 1, True),
        ("conventions.py:ByEpoch", 0, True),
        ("conventions.py:rows", 1, False),
    ],
)
def test_storage_says_when_it_freezes_an_augmentation(local_cluster, train, loaders, warns):
    run = local_cluster.train(
        1, {"data.train": train, "data.storage": "memory", "data.loaders": loaders}
    )
    assert run.error is None
    assert ["data.storage repeats" in each for each in run.state.warnings] == [True] * warns


def test_spare_columns_a_label_and_a_tuple_result(local_cluster):
    data = dict.fromkeys(["data.train", "data.eval"], "conventions.py:with_spare_columns")
    run = local_cluster.train(2, data | {"model": "conventions.py:ReturnsATuple"})
    plain = train_plainly(
        conventions.ReturnsATuple, conventions.rows(), 8, loss=lambda m, batch: m(*batch)[0]
    )
    assert_same_weights(run.weights, plain)
    points, labels = next(iter(DataLoader(conventions.rows(), 16)))
    hits = plain(points, labels)[1].argmax(1) == labels
    assert run.metrics["eval_accuracy"] == hits.float().mean()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_reentrant_checkpointing_on_several_workers(either_cluster, accumulate):
    run = either_cluster.train(
        2, {"model": "conventions.py:Reentrant", "training.accumulate": accumulate}
    )
    plain = train_plainly(conventions.Reentrant, sets.points(), 8 * accumulate)
    assert_same_weights(run.weights, plain)


@pytest.mark.parametrize("call", [None, 3, 6], ids=["no fault", "dies training", "dies evaluating"])
def test_a_schedule_free_optimizer_scores_and_saves_its_averaged_weights(
    local_cluster, tmp_path, call
):
    schedulefree = pytest.importorskip("schedulefree")
    torch.manual_seed(0)
    model = nets.mlp()
    optimizer, losses = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05), []
    for _ in range(2):
        optimizer.train()
        for batch in DataLoader(sets.points(), 8):
            optimizer.zero_grad()
            classify(model, batch).backward()
            optimizer.step()
        optimizer.eval()
        losses.append(classify(model, sets.points().tensors).item())
    changes = SCHEDULE_FREE | RECOVERS | {"data.eval": "sets.py:points", "checkpoint.every": 2}
    changes |= {"checkpoint.best": {"metric": "eval_loss", "mode": "min"}}
    run = local_cluster.train(2, changes | (in_step("SIGKILL", 1, call, tmp_path) if call else {}))
    assert_same_weights(run.weights, model)
    assert_same_weights(load_file(run.folder.best), model)
    assert run.metrics["eval_loss"] == pytest.approx(losses[1], abs=1e-5)
    assert run.starts() == {None: [0], 3: [0, 2], 6: [0, 5]}[call]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer": "torch.optim:LBFGS"}, "LBFGS.step needs a closure"),
        ({"optimizer.factory": "conventions.py:Sam"}, "Sam.step needs a closure"),
        (
            {"early_stopping.metric": "los", "early_stopping.mode": "min"}
            | {"checkpoint.best": {"metric": "loss", "mode": "min"}},
            "early_stopping.metric: there is no los",
        ),
        ({"optimizer.factory": "conventions.py:Lomo"}, "fused_backward"),
        (SCHEDULE_FREE | {"strategy.kind": "parameter-averaging"}, "optimizer_state: average"),
        ({"scheduler": {"factory": "conventions.py:NeedsMore", "interval": "epoch"}}, "progress"),
        ({"scheduler.kind": "cosine", "data.train": "sets.py:Stream"}, "set training.steps"),
    ],
)
def test_unsupported_settings_are_refused_by_name(local_cluster, changes, words):
    error = local_cluster.train(2, changes).error
    assert isinstance(error, SettingError) and words in str(error)


@pytest.mark.parametrize(
    ("scheduler", "theirs", "warmup"),
    [
        ({"kind": "cosine", "warmup": 0.3}, "cosine", 3),
        ({"kind": "linear", "warmup": 2}, "linear", 2),
        ({"kind": "constant", "warmup": 4}, "constant_with_warmup", 4),
        (
            {
                "factory": "conventions.py:hugging_faces_linear",
                "args": {"num_warmup_steps": 1},
                "interval": "step",
            },
            "linear",
            1,
        ),
    ],
)
def test_schedules_are_hugging_faces_even_on_a_stream_with_a_length(
    local_cluster, scheduler, theirs, warmup
):
    from transformers import get_scheduler

    optimizer, expected = torch.optim.SGD(nets.mlp().parameters(), lr=0.1), []
    schedule = get_scheduler(theirs, optimizer, warmup, 8)
    for _ in range(8):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    run = local_cluster.train(
        1, DIARY | {"scheduler": scheduler, "data.train": "conventions.py:SizedStream"}
    )
    assert run.notes(0)["rates"] == pytest.approx(expected)


def test_a_builtin_schedule_continues_after_a_fault(local_cluster, tmp_path):
    changes = RECOVERS | {"scheduler": {"kind": "cosine", "warmup": 2}}
    run = local_cluster.train(2, changes | in_step("SIGKILL", 1, 5, tmp_path))
    torch.testing.assert_close(run.weights, local_cluster.train(2, changes).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("interval", "rates"),
    [("step", [0.1, *(1 / n for n in range(101, 108))]), ("epoch", [0.1] * 4 + [1 / 11] * 4)],
)
def test_a_scheduler_that_is_told_the_count(local_cluster, interval, rates):
    scheduler = {"factory": "conventions.py:CountsUpdates", "interval": interval}
    run = local_cluster.train(1, ROWS | DIARY | {"scheduler": scheduler})
    assert run.notes(0)["rates"] == pytest.approx(rates)


def scripted(*scores):
    hook = {"factory": "conventions.py:ScoresOnRankZero", "args": {"scores": list(scores)}}
    changes = {"data.eval": "conventions.py:rows", "training.eval_every": 1}
    return ROWS | changes | {"hooks": [hook, "watchers.py:Diary"], "training.steps": len(scores)}


def test_a_scheduler_that_follows_a_metric(local_cluster):
    scheduler = {"factory": "conventions.py:FollowsAMetric", "interval": "eval", "metric": "score"}
    run = local_cluster.train(2, scripted(3, 2, 5) | {"scheduler": scheduler})
    assert run.notes(0)["rates"] == run.notes(1)["rates"] == pytest.approx([0.1, 0.3, 0.2])


def test_a_builtin_schedule_covers_a_group_that_a_hook_adds(local_cluster):
    changes = {"model": "nets.py:half_frozen", "scheduler": "linear"}
    run = local_cluster.train(
        1, changes | {"hooks": ["watchers.py:Thaw", "conventions.py:LogsGroups"]}
    )
    assert (run.metrics["groups"], run.metrics["rate"]) == (2, 0)


def test_what_set_epoch_draws_is_the_same_after_a_fault(local_cluster, tmp_path):
    changes = RECOVERS | {"data.train": "conventions.py:Resampled"}
    run = local_cluster.train(2, changes | in_step("SIGKILL", 1, 4, tmp_path))
    torch.testing.assert_close(run.weights, local_cluster.train(2, changes).weights, rtol=0, atol=0)


def test_a_hooks_restored_tensors_have_their_own_storage(local_cluster):
    changes = {"hooks": ["conventions.py:KeepsAGenerator"]}
    assert local_cluster.train(1, changes, resume=local_cluster.train(1, changes)).error is None


def test_counters_in_an_optimizers_groups_outlive_a_new_rate(local_cluster):
    pytest.importorskip("schedulefree")
    changes = SCHEDULE_FREE | {"hooks": ["conventions.py:LogsGroups"]}
    longer = changes | {"training.epochs": 3, "optimizer.args.lr": 0.01}
    run = local_cluster.train(1, longer, resume=local_cluster.train(1, changes))
    assert (run.metrics["count"], run.metrics["rate"]) == (30, 0.01)


@pytest.mark.parametrize("dies", [False, True])
def test_early_stopping_counts_evaluations_and_keeps_the_best(local_cluster, tmp_path, dies):
    changes = scripted(1, 0, 2, 2, 1, 0, 9, 9) | RECOVERS
    changes |= {"early_stopping": {"metric": "score", "mode": "max", "patience": 3}}
    run = local_cluster.train(2, changes | (in_step("SIGKILL", 1, 13, tmp_path) if dies else {}))
    assert (run.error, run.state.step, run.state.restarts) == (None, 6, dies)
    best = run.state.result().best
    assert (best["metric"], best["value"], best["step"]) == ("score", 2, 3)
    model = nets.mlp()
    model.load_state_dict(load_file(run.folder.best))
    points, labels = next(iter(DataLoader(conventions.rows(), 16)))
    assert best["metrics"]["eval_loss"] == pytest.approx(
        cross_entropy(model(points), labels).item()
    )
    assert run.state.warnings == [
        "stopped early at step 6: score has not improved for 3 evaluations"
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"scheduler": {"kind": "cosin"}}, "did you mean cosine?"),
        ({"scheduler": {"kind": "cosine", "warmup": 1.5}}, "is not a warm-up"),
        ({"scheduler": {"kind": "cosine", "warmup_steps": 5}}, "did you mean warmup?"),
        ({"scheduler": {"kind": "cosine", "interval": "epoch"}}, "does not go with kind"),
        ({"early_stopping": {"patience": 2}}, "has no effect without data.eval"),
        ({"early_stopping": {"metric": "eval_f1"}, "data.eval": "sets.py:points"}, "mode"),
    ],
)
def test_wrong_settings(changes, words):
    with pytest.raises(SpecError) as caught:
        load_run_file(PROJECT / "run.yaml", overrides=changes)
    assert words in str(caught.value)
