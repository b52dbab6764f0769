"""A separate evaluator task scores snapshots while the workers continue to train."""

import pytest

from tests.support.command import events_of
from tests.support.project import nets, sets
from tests.support.reference import classify, train_plainly

SCORED = {"data.eval": "sets.py:points", "hooks": ["watchers.py:Diary"], "training.eval_every": 1}


def test_a_slow_evaluator_delays_no_step_and_scores_the_last(local_cluster):
    slow = {"factory": "nets.py:slow_step", "args": {"rank": None, "evaluating": True}}
    run = local_cluster.train(2, SCORED | {"step": slow}, evaluator=1)
    final = classify(train_plainly(nets.mlp, sets.points(), 8), sets.points().tensors).item()
    assert run.metrics["eval_loss"] == pytest.approx(final, abs=1e-5)
    assert run.notes(1)["metrics"]["eval_loss"] == run.metrics["eval_loss"]
    scores = [e for e in events_of(run.folder.path, "metrics") if "eval_loss" in e["values"]]
    assert {event["task"] for event in scores} == {"evaluator:0"}
    assert scores[-1]["step"] == 10 > len(scores)


@pytest.mark.parametrize("kind", ["parameter-averaging", "parameter-server"])
def test_the_evaluator_scores_what_is_saved_under_any_strategy(local_cluster, kind):
    changes = {"strategy.kind": kind, "model": "nets.py:normalised", "data.train.args.count": 32}
    run = local_cluster.train(2, SCORED | changes, evaluator=1, ps=1)
    model = nets.normalised().eval()
    model.load_state_dict(run.weights)
    expected = classify(model, sets.points().tensors).item()
    assert run.metrics["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_an_evaluators_failure_is_the_root_cause(local_cluster):
    error = local_cluster.train(2, {"data.eval": "sets.py:poisoned"}, evaluator=1).error
    assert (error.task, "evaluation loss is nan" in error.message) == ("evaluator:0", True)
