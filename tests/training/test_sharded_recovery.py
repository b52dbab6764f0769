"""A sharded run must resume from its checkpoints on any workers, and survive faults."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dlctl.errors import TrainingError
from dlctl.model.rows import SavedRows, copy_saved, merge_rows, shard_rows
from dlctl.protocol.checkpoint_layout import list_parts
from dlctl.protocol.paths import CHECKPOINTS
from tests.support.project import sets, sharded
from tests.support.reference import assert_same_weights, classify
from tests.training.test_recovery import assert_identical, at, in_step, stopped
from tests.training.test_sharding import ADAMW, adamw

pytestmark = pytest.mark.sharding

SETTINGS = ADAMW | {
    "model": "sharded.py:WithTemperature",
    "sharding.over": "all",
    "data.train.args.count": 48,
    "recovery": {"host_timeout": "2s"},
}
NOISY = SETTINGS | {"model": "sharded.py:noisy", "training.epochs": 3}
AVERAGING = {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 2, "outer": {}}}
AVERAGE = "sharded.py:MovingAverage"


@given(st.integers(1, 40), st.integers(1, 9))
def test_shards_have_the_rows_that_torch_gives_them_and_merge_back(rows, shards):
    whole = torch.arange(rows * 2.0).view(rows, 2)
    spans = [shard_rows(rows, shard, shards) for shard in range(shards)]
    assert [len(span) for span in spans if span] == [len(each) for each in whole.chunk(shards)]
    first, *others = (
        {"state": [SavedRows(whole.shape, [(span.start, whole[span.start : span.stop])])]}
        for span in reversed(spans)
    )
    for other in others:
        with pytest.raises(TrainingError, match="lacks some rows"):
            copy_saved(torch.empty(rows, 2), first["state"][0])
        merge_rows(first, other)
    assert torch.equal(copy_saved(torch.empty(rows, 2), first["state"][0]), whole)


def plain_with_average():
    """Train plainly on batches of 12, and return the model with its weights' moving average."""
    torch.manual_seed(0)
    model, average = sharded.WithTemperature(), None
    optimizer = adamw(model.parameters())
    for batch in [*DataLoader(sets.points(48), 12)] * 2:
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
        weights = {name: each.clone() for name, each in model.state_dict().items()}
        average = {name: (average or weights)[name].lerp(weights[name], 0.25) for name in weights}
    model.load_state_dict(average)
    return model


def on(workers, over):
    return {"training.batch_size": 12 // workers, "sharding.over": over}


@pytest.mark.parametrize(
    ("before", "after"),
    [((4, "all"), (3, "all")), ((2, "all"), (2, "all")), ((3, "all"), (2, "none"))],
)
def test_resuming_on_other_workers_restores_weights_optimizer_and_hooks(
    local_cluster, before, after
):
    run = stopped(local_cluster, before[0], SETTINGS | on(*before), AVERAGE, step=3)
    [parts] = [each for name, each in list_parts(run.folder.checkpoints).items()][-1:]
    assert {f"shard-{n}-of-{before[0]}" for n in range(before[0])} <= parts.keys()
    run = local_cluster.train(after[0], SETTINGS | on(*after) | {"hooks": [AVERAGE]}, resume=run)
    assert 3 <= run.starts()[-1] < 8
    assert_same_weights(run.weights, plain_with_average())


def test_sharding_can_be_turned_on_in_a_resumed_run(local_cluster):
    run = stopped(local_cluster, 2, SETTINGS | on(2, "none"), step=3)
    run = local_cluster.train(3, SETTINGS | on(3, "all"), resume=run)
    assert 3 <= run.starts()[-1] < 8
    calm = local_cluster.train(1, SETTINGS | on(1, "none"))
    torch.testing.assert_close(run.weights, calm.weights, rtol=0, atol=1e-5)


def test_a_dead_worker_costs_the_steps_since_the_last_checkpoint(local_cluster, tmp_path):
    calm = local_cluster.train(2, NOISY)
    run = local_cluster.train(
        2, NOISY | {"checkpoint.every": 4} | in_step("SIGKILL", 1, 11, tmp_path)
    )
    assert run.starts() == [0, 8]
    assert_identical(run, calm)
    assert any("lacks shard-1-of-2; going on from step 8" in text for text in run.state.warnings)


@pytest.mark.parametrize("strategy", [{}, AVERAGING], ids=["all-reduce", "averaging"])
def test_a_replica_that_survives_saves_the_last_step(two_hosts, tmp_path, strategy):
    settings = NOISY | strategy | {"sharding.over": "host"}
    if strategy:  # Under averaging, a survivor's optimizer has gone on beyond the saved round.
        settings["optimizer"] = {"factory": "torch.optim:SGD", "args": {"lr": 0.1}}
    calm = two_hosts.train(2, settings)
    run = two_hosts.train(2, settings | in_step("SIGKILL", 1, 6, tmp_path))
    assert run.starts() == [0, 5]
    assert_identical(run, calm)


def test_each_host_keeps_its_own_optimizer_under_averaging(two_hosts):
    settings = NOISY | AVERAGING | {"sharding.over": "host"}
    calm = two_hosts.train(2, settings)
    run = two_hosts.train(2, settings, resume=stopped(two_hosts, 2, settings, step=2))
    assert 2 <= run.starts()[-1] < 9
    assert_identical(run, calm)


@pytest.mark.parametrize(
    ("damaged_on", "start", "warning"),
    [
        (["h2"], 4, "on h2 is damaged: shard-3-of-4.safetensors fails its checksum"),
        (["h1", "h2"], 2, "on h1 is damaged: shard-3-of-4.safetensors fails its checksum"),
        ([], 4, "h2 lacks shard-3-of-4 of checkpoint step-000000004"),
    ],
    ids=["one copy", "both copies", "deleted"],
)
def test_a_bad_shard_falls_back_and_says_so(two_hosts, tmp_path, damaged_on, start, warning):
    settings = NOISY | {"checkpoint": {"every": 2, "fetch": "final", "keep": 2}}
    folders = {n: str(Path(h.facts["folder"], CHECKPOINTS)) for n, h in two_hosts.hosts.items()}
    damage = {
        "factory": "sharded.py:DamageShard",
        "args": {
            "folders": list(folders.values()),
            "flip_in": [folders[host] for host in damaged_on],
            "mark": str(tmp_path / "mark"),
        },
    }
    run = two_hosts.train(2, settings | {"hooks": [damage]})
    assert run.starts() == [0, start]
    assert any(warning in text for text in run.state.warnings), run.state.warnings
    assert_identical(run, two_hosts.train(2, settings))


def test_a_full_disk_does_not_leave_workers_waiting_to_send_the_best_weights(local_cluster):
    settings = (
        SETTINGS | {"checkpoint.best": {"metric": "loss", "mode": "min"}} | at("fill_disk", rank=0)
    )
    run = local_cluster.train(2, settings)
    assert "cannot write the model" in run.error.message
    assert any("cannot write checkpoints" in text for text in run.state.warnings)
