"""The advice after a run names its bottleneck and a setting to try."""

import pytest

from dlctl.records.bottlenecks import find_bottleneck, recorded_settings
from dlctl.records.task_state import TaskState
from dlctl.spec.run.config import RunConfig

SERVER = {"kind": "parameter-server"}
SLOW = [{"compute": 2, "waiting": 8}, {"compute": 10}]


@pytest.mark.parametrize(
    ("strategy", "seconds", "words"),
    [
        ({}, [{"compute": 9, "communication": 1}] * 2, None),
        ({}, [{"communication": 0.2}] * 2, None),
        ({}, [{"compute": 1, "communication": 9}] * 2, "strategy.kind=parameter-averaging"),
        ({"kind": "parameter-averaging"}, [{"compute": 1, "waiting": 9}] * 2, "frequency=20"),
        ({}, [{"compute": 1, "data": 9}], "data.loaders=2"),
        ({}, SLOW, "h1 is 5.0 times slower than the others, which spent 80%"),
        ({}, SLOW, "weight: 0.2 for h1"),
        (SERVER | {"mode": "sync"}, SLOW, "strategy.backup_workers=1"),
        (SERVER | {"max_staleness": 1}, SLOW, "strategy.max_staleness=null"),
    ],
)
def test_the_bottleneck_is_named_with_its_setting(strategy, seconds, words):
    tasks = {
        f"worker:{rank}": TaskState(f"h{rank}", "cpu", "worker", rank, examples=100, seconds=spent)
        for rank, spent in enumerate(seconds)
    }
    advice = find_bottleneck(tasks, recorded_settings(RunConfig(model="m:f", strategy=strategy)))
    assert words in " ".join(advice) if words else not advice


def test_workers_on_one_host_are_not_told_to_average():
    seconds = {"compute": 1, "communication": 9}
    tasks = {
        f"worker:{rank}": TaskState("h", "cuda:0", "worker", rank, examples=100, seconds=seconds)
        for rank in range(2)
    }
    _, remedy, plan = find_bottleneck(tasks, recorded_settings(RunConfig(model="m:f")))
    assert "training.accumulate" in remedy and "averaging" not in remedy
    assert "`dlctl plan`" in plan
