"""Checkpoints leave out the frozen weights that can be rebuilt, and never one that cannot."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import dlctl
from dlctl.errors import SpecError
from dlctl.training.checkpoints.storage import read_part
from tests.support import PROJECT
from tests.support.project import frozen, sets
from tests.support.reference import assert_same_weights, train_plainly

FROZEN = {"model": {"factory": "frozen.py:build"}, "optimizer.factory": "frozen.py:all_weights"}
SHARDED = pytest.param(2, {"sharding.over": "all"}, {}, marks=pytest.mark.sharding, id="sharded")
AVERAGING = {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 1}}
PS = {"strategy": {"kind": "parameter-server", "mode": "sync"}}
WAYS = [(1, {}, {}), (2, {}, {}), (2, AVERAGING, {}), (2, PS, {"ps": 2}), SHARDED]


def saves_frozen(run):
    assert run.error is None, f"{run.error}\n{run.error.traceback}"
    parts = max(run.folder.checkpoints.glob("step-*")).glob("shard-*.safetensors")
    return any("0.weight" in read_part(part)["model"] for part in parts)


def in_two_launches(cluster, workers, settings, jobs):
    first = cluster.train(workers, settings | {"training.epochs": 1}, **jobs)
    is_saved = saves_frozen(first)
    return is_saved, cluster.train(workers, settings, resume=first, **jobs)


@pytest.mark.parametrize(("workers", "changes", "jobs"), WAYS)
def test_they_are_rebuilt_on_resume(local_cluster, workers, changes, jobs):
    is_saved, run = in_two_launches(local_cluster, workers, FROZEN | changes, jobs)
    assert (is_saved, saves_frozen(run)) == (False, False)
    assert_same_weights(run.weights, train_plainly(frozen.build, sets.points(), 4 * workers))


@pytest.mark.parametrize(("workers", "changes", "jobs"), WAYS)
def test_one_that_was_thawed_for_a_while_is_saved(local_cluster, workers, changes, jobs):
    settings = FROZEN | changes | {"hooks": ["frozen.py:Thaws"]}
    is_saved, run = in_two_launches(local_cluster, workers, settings, jobs)
    whole = local_cluster.train(workers, settings | {"checkpoint.save_frozen": True}, **jobs)
    assert is_saved and saves_frozen(run)
    torch.testing.assert_close(run.weights, whole.weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("workers", "changes", "jobs"), [(1, {}, {}), SHARDED])
def test_one_that_a_hook_changes_is_saved(local_cluster, workers, changes, jobs):
    settings = FROZEN | changes | {"hooks": ["frozen.py:ShrinksFirstRows"]}
    first = local_cluster.train(workers, settings | {"training.epochs": 1})
    # One worker now loads the rows that two have saved, of which only the first saved any.
    alone = {"sharding.over": "none", "training.batch_size": 4 * workers}
    run = local_cluster.train(1, settings | alone, resume=first)
    torch.testing.assert_close(run.weights, local_cluster.train(1, settings | alone).weights)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "noise", [{"model.args": {"noise": True}}, {"model": "frozen.py:from_import"}]
)
def test_one_that_is_built_differently_each_time_is_saved(local_cluster, workers, noise):
    settings = FROZEN | noise
    first = local_cluster.train(workers, settings | {"training.epochs": 1})
    before = first.weights["0.weight"].clone()
    assert torch.equal(
        local_cluster.train(workers, settings, resume=first).weights["0.weight"], before
    )


def test_a_resume_is_refused_if_the_factory_now_builds_others(local_cluster):
    first = local_cluster.train(1, FROZEN | {"training.epochs": 1})
    run = local_cluster.train(1, FROZEN | {"model.args": {"scale": 2}}, resume=first)
    assert isinstance(run.error, SpecError) and "0.weight is no longer built" in str(run.error)


def test_save_frozen_keeps_them(local_cluster):
    assert saves_frozen(local_cluster.train(2, FROZEN | {"checkpoint.save_frozen": True}))


def test_an_evaluator_scores_the_workers_weights(local_cluster):
    settings = FROZEN | {"data.eval": "sets.py:points", "training.epochs": 3}
    inline, remote = (local_cluster.train(1, settings, **jobs) for jobs in ({}, {"evaluator": 1}))
    assert remote.metrics["eval_loss"] == pytest.approx(inline.metrics["eval_loss"])


SEEDED = {"model": "seeds_at_import.py:build", "data.train": "seeds_at_import.py:points"}


@pytest.mark.parametrize(("workers", "changes", "jobs"), WAYS[1:])
def test_a_resumed_run_may_train_them(local_cluster, workers, changes, jobs):
    def in_two_stages(settings):
        first = local_cluster.train(workers, settings | {"training.epochs": 1}, **jobs)
        second = settings | {"model": "frozen.py:thawed"}
        return local_cluster.train(workers, second, resume=first, **jobs).weights

    saved = in_two_stages(FROZEN | changes | {"checkpoint.save_frozen": True})
    torch.testing.assert_close(in_two_stages(FROZEN | changes), saved, atol=1e-6, rtol=0)


def test_a_ps_task_thaws_the_workers_weights_and_not_its_own(local_cluster):
    settings = FROZEN | SEEDED | {"hooks": ["frozen.py:Thaws"]}
    with_ps = local_cluster.train(2, settings | PS, ps=1)
    torch.testing.assert_close(with_ps.weights, local_cluster.train(2, settings).weights)


def test_a_checkpoint_is_exported_though_its_factorys_file_seeds_torch(local_cluster, tmp_path):
    run = local_cluster.train(2, FROZEN | SEEDED)
    assert not saves_frozen(run)
    shutil.copytree(PROJECT, run.folder.code)
    events = run.folder.events.read_text().splitlines(keepends=True)
    run.folder.events.write_text("".join(events[:-1]))
    assert dlctl.export_model(run.folder.path, tmp_path).weights.startswith("checkpoint")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), run.weights)
