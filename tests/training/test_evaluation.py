"""Evaluation on the workers must score every example once, however many workers there are."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.project import nets, sets

HELD_OUT = {"data.eval": {"factory": "sets.py:points", "args": {"count": 29, "seed": 5}}}


def scored(model, weights, inputs):
    model.load_state_dict(weights)
    with torch.no_grad():
        return model.eval()(inputs)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_scores_are_those_of_the_saved_model_on_the_whole_set(local_cluster, workers):
    changes = {"model": "nets.py:noisy", "metrics.order": "nets.py:in_order"}
    run = local_cluster.train(workers, HELD_OUT | changes | {"data.train.args.count": 34})
    inputs, labels = sets.points(29, 5).tensors
    scores = scored(nets.noisy(), run.weights, inputs)
    assert run.metrics["eval_loss"] == pytest.approx(cross_entropy(scores, labels).item(), 1e-5)
    assert run.metrics["eval_accuracy"] == (scores.argmax(1) == labels).sum().item() / 29
    assert run.metrics["eval_order"] == pytest.approx(nets.in_order(scores, labels).item(), 1e-4)


def test_more_workers_than_batches_and_metrics_beside_a_custom_step(local_cluster):
    changes = {"step": "nets.py:plain_step", "metrics.order": "nets.py:in_order"}
    run = local_cluster.train(3, HELD_OUT | changes | {"data.eval.args.count": 3})
    inputs, labels = sets.points(3, 5).tensors
    scores = scored(nets.mlp(), run.weights, inputs)
    assert run.metrics["eval_loss"] == pytest.approx(cross_entropy(scores, labels).item(), 1e-5)
    assert run.metrics["eval_order"] == pytest.approx(nets.in_order(scores, labels).item(), 1e-4)


def test_a_language_model_is_scored_on_its_shifted_labels(local_cluster):
    data = {"data.train": "sets.py:mappings", "data.eval": "sets.py:mappings"}
    run = local_cluster.train(2, data | {"model": "nets.py:NextToken"})
    tokens, tags = sets.sentences().tensors
    scores, following = scored(nets.Tagger(), run.weights, tokens)[:, :, :-1], tags[:, 1:]
    right = (scores.argmax(1) == following)[following != -100]
    assert run.metrics["eval_loss"] == pytest.approx(cross_entropy(scores, following).item(), 1e-5)
    assert run.metrics["eval_accuracy"] == pytest.approx(right.float().mean().item())


def test_batches_of_differing_lengths_reach_metrics_padded(local_cluster):
    data = {"train": "sets.py:ragged", "eval": "sets.py:ragged", "collate": "sets.py:pad"}
    run = local_cluster.train(
        2, {"model": "nets.py:Tagger", "data": data, "metrics.gaps": "nets.py:padding"}
    )
    assert run.metrics["eval_gaps"] == (sets.pad(sets.ragged())[1] == -100).sum()


def test_eval_steps_counts_the_batches_of_all_workers(local_cluster):
    run = local_cluster.train(2, HELD_OUT | {"training.eval_steps": 3})
    inputs, labels = sets.points(29, 5)[:12]
    loss = cross_entropy(scored(nets.mlp(), run.weights, inputs), labels)
    assert run.metrics["eval_loss"] == pytest.approx(loss.item(), 1e-5)


def test_evaluating_more_often_changes_no_weight(local_cluster):
    changes = HELD_OUT | {"model": "nets.py:noisy", "data.shuffle": True}
    seldom, often = (
        local_cluster.train(2, changes),
        local_cluster.train(2, changes | {"training.eval_every": 1}),
    )
    torch.testing.assert_close(often.weights, seldom.weights, rtol=0, atol=0)
