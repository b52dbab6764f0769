"""A worker that has fewer batches than its peers still joins the model's own collectives."""

import pytest
import torch

from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, classify, train_plainly

WITH_COLLECTIVE = {"model": "nets.py:Talkative", "recovery.hang_timeout": "20s"}


@pytest.mark.parametrize(("accumulate", "count"), [(1, 13), (2, 41)])
def test_a_collective_in_the_model_when_the_last_step_is_short(local_cluster, accumulate, count):
    settings = {"training.accumulate": accumulate, "data.train.args.count": count}
    run = local_cluster.train(3, WITH_COLLECTIVE | settings)
    plain = train_plainly(nets.mlp, sets.points(count), 12 * accumulate)
    assert_same_weights(run.weights, plain)
    assert run.state.examples == 2 * count


@pytest.mark.parametrize(
    ("strategy", "jobs"),
    [
        ({"kind": "parameter-averaging", "averaging_frequency": 1}, {}),
        ({"kind": "parameter-server", "mode": "sync"}, {"ps": 1}),
    ],
)
def test_padding_under_the_other_synchronous_strategies(local_cluster, strategy, jobs):
    run = local_cluster.train(
        3, WITH_COLLECTIVE | {"strategy": strategy, "data.train.args.count": 13}, **jobs
    )
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(13), 12))


@pytest.mark.parametrize(("eval_steps", "scored"), [(None, 13), (2, 8)])
def test_evaluation_scores_no_padding(local_cluster, eval_steps, scored):
    held_out = {"factory": "sets.py:points", "args": {"count": 13}}
    run = local_cluster.train(
        3, WITH_COLLECTIVE | {"data.eval": held_out, "training.eval_steps": eval_steps}
    )
    model = nets.mlp()
    model.load_state_dict(run.weights)
    expected = classify(model, sets.points(13)[:scored]).item()
    assert run.metrics["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_per_rank_data_sets_of_unequal_length(local_cluster):
    per_rank = {"data.train": "sets.py:own_share", "data.eval": "sets.py:own_share"}
    without, with_collective = (
        local_cluster.train(2, per_rank),
        local_cluster.train(2, WITH_COLLECTIVE | per_rank),
    )
    torch.testing.assert_close(with_collective.weights, without.weights)
    assert with_collective.metrics == pytest.approx(without.metrics)


def test_padding_leaves_batch_norms_statistics_alone(local_cluster):
    """Rank 0, whose buffers all workers take, has one batch, and then three steps with none."""
    settings = {"model": "nets.py:normalised", "data.train": "sets.py:own_share"}
    run = local_cluster.train(2, settings | {"training.epochs": 1})
    assert run.state.step == 4
    assert run.weights["1.num_batches_tracked"] == 1


@pytest.mark.parametrize(("workers", "accumulate"), [(2, 1), (1, 2)])
def test_a_loss_of_zero_over_zero_spoils_no_other_batchs_gradient(
    local_cluster, workers, accumulate
):
    settings = {"model": "nets.py:Tagger", "step": "nets.py:divides_by_its_count"}
    settings |= {"data.train": "sets.py:with_blank_rows", "training.accumulate": accumulate}
    plain = train_plainly(
        nets.Tagger,
        sets.with_blank_rows(),
        8,
        loss=lambda model, batch: nets.divides_by_its_count(model, batch)["loss"],
    )
    assert_same_weights(local_cluster.train(workers, settings).weights, plain)
