"""`checkpoint.every` says when a checkpoint is saved, and `checkpoint.fetch` when it is copied."""

import types

import pytest

from dlctl.spec.run.recovery import CheckpointSettings
from dlctl.training.checkpoints import interval


@pytest.mark.parametrize(
    ("every", "save_seconds", "due_at"),
    [(30, 1, 30), ("10m", 1, 300), ("auto", 3, 100), ("auto", 0, 1)],
)
def test_a_checkpoint_is_due_after_steps_or_time(monkeypatch, every, save_seconds, due_at):
    step = 0  # Each takes 2 s.
    monkeypatch.setattr(interval, "time", types.SimpleNamespace(monotonic=lambda: 2 * step))
    countdown = interval.CheckpointInterval(CheckpointSettings(every=every).every)
    countdown.restart(step, save_seconds)
    while not countdown.is_due(step) and step < 1000:
        step += 1
    assert step == due_at


@pytest.mark.processes
@pytest.mark.parametrize(("fetch", "is_early"), [("latest", True), ("final", False)])
def test_only_latest_fetches_while_the_run_trains(local_cluster, fetch, is_early):
    pause = {"factory": "watchers.py:At", "args": {"do": "sleep_briefly", "rank": 0, "step": 3}}
    run = local_cluster.train(1, {"checkpoint": {"every": 2, "fetch": fetch}, "hooks": [pause]})
    steps = [event["step"] for event in run.events("fetched")]
    assert (steps[0] < run.state.step, steps[-1]) == (is_early, run.state.step)
