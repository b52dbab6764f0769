"""Streaming averaging is compared with a one-process simulation, and with undisturbed runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.optim import SGD, Adam

from dlctl.errors import SettingError, SpecError
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.averaging import quantization
from tests.support import PROJECT
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.training.streaming_reference import StreamingSimulation, compressed
from tests.training.test_recovery import (
    AVERAGE,
    COUNTING,
    HARD,
    RECOVERS,
    assert_identical,
    at,
    in_step,
    stopped,
)

ADAM = {"optimizer": {"factory": "torch.optim:Adam", "args": {"lr": 0.01}}}
OUTER = {"outer": {"lr": 0.7, "momentum": 0.9}}
DIARY = {"hooks": ["watchers.py:Diary"]}
LONG = {"data.train.args.count": 132}
"""Two workers have 17 steps in an epoch, and the second has no batch in the last."""


def streaming(frequency=6, fragments=2, overlap=2, **others):
    given = {"averaging_frequency": frequency, "fragments": fragments, "overlap": overlap}
    return {"strategy": {"kind": "parameter-averaging", **given, **others}}


def simulated(build, hosts, settings, **options):
    return StreamingSimulation(build, hosts, settings["strategy"]).train(
        sets.points(132), **options
    )


INT4 = streaming(compression="int4", **OUTER)


@pytest.mark.parametrize(
    "settings",
    [
        streaming(7, 3, 0),
        streaming(4, 1, 3, compression="bf16"),
        streaming(5, 1, 0, compression="int8", outer={"lr": 0.5, "momentum": 0.6}),
        INT4,
    ],
    ids=["fragments", "overlap", "int8", "all"],
)
def test_two_workers_match_the_simulation(local_cluster, settings):
    run = local_cluster.train(2, settings | ADAM | LONG)
    assert_same_weights(run.weights, simulated(nets.mlp, [[0], [1]], settings), 1e-4)
    assert (run.state.step, run.state.examples) == (34, 264)


def test_buffers_and_evaluations_in_the_middle_of_an_exchange(local_cluster):
    changes = {"model": "nets.py:normalised", "data.eval": "sets.py:points"}
    settings = streaming(**OUTER)
    run = local_cluster.train(2, settings | ADAM | LONG | changes | {"training.eval_every": 10})
    expected = simulated(nets.normalised, [[0], [1]], settings, eval_every=10)
    assert_same_weights(run.weights, expected, 1e-4)


def test_a_hosts_workers_are_one_sender(two_hosts):
    settings = streaming(compression="int8", **OUTER)
    run = two_hosts.train(2, settings | ADAM | LONG)
    assert_same_weights(run.weights, simulated(nets.mlp, [[0, 1], [2, 3]], settings), 1e-3)


def test_with_a_depth_of_one_each_worker_is_a_sender(two_hosts):
    settings = streaming(compression="int8", aggregation_depth=1, **OUTER)
    run = two_hosts.train(2, settings | ADAM | LONG)
    assert_same_weights(run.weights, simulated(nets.mlp, [[0], [1], [2], [3]], settings), 1e-3)


def in_half_precision(dtype):
    """Adam's epsilon is zero in fp16, so these runs use SGD."""
    model = {"factory": "nets.py:InHalfPrecision", "args": {"dtype": dtype}}
    return {"model": model, "optimizer.args.lr": 0.01, "data.train.args.count": 160}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("settings", [streaming(), INT4], ids=["uncompressed", "int4 and outer"])
def test_half_precision_weights_match_the_simulation(two_hosts, dtype, settings):
    run = two_hosts.train(2, settings | in_half_precision(dtype))
    simulation = StreamingSimulation(
        lambda: nets.InHalfPrecision(dtype), [[0, 1], [2, 3]], settings["strategy"], SGD
    )
    assert_same_weights(run.weights, simulation.train(sets.points(160)), 0)


def test_one_worker_is_plain_pytorch_bit_for_bit(local_cluster):
    run = local_cluster.train(1, streaming(compression="int4") | ADAM)
    plain = train_plainly(nets.mlp, sets.points(), 4, optimizer=lambda each: Adam(each, lr=0.01))
    assert_same_weights(run.weights, plain, 0)


def test_a_slow_worker_and_checkpoints_change_nothing(local_cluster):
    slow = {"step": {"factory": "nets.py:slow_step", "args": {"rank": "1", "seconds": 0.03}}}
    run = local_cluster.train(2, INT4 | ADAM | LONG | slow | {"checkpoint.every": 1})
    assert_identical(run, local_cluster.train(2, INT4 | ADAM | LONG))
    assert len({event["checkpoint"] for event in run.events("saved")}) > 2
    seconds = run.state.tasks["worker:0"].seconds
    assert seconds["waiting"] > seconds["communication"], "the wait was not for the link"


def test_error_feedback_keeps_what_int4_rounds_away(local_cluster):
    """Without it, a change below a fourteenth of its block's largest would never be sent."""
    changes = {"model": "nets.py:Drifting", "loss": "nets.py:Total", "optimizer.args.lr": 1}
    changes |= {"data.train.args.count": 1600, "training.epochs": 1}
    run = local_cluster.train(2, streaming(2, 1, 1, compression="int4") | changes)
    exact = local_cluster.train(2, streaming(2, 1, 1) | changes).weights["position"].tolist()
    assert exact[1] == pytest.approx(exact[0] / 50, rel=1e-4)
    assert run.weights["position"].tolist() == pytest.approx(exact, rel=0.05)


def test_streams_of_unequal_length_and_the_round_hook(local_cluster):
    run = local_cluster.train(3, streaming(2, 1, 1) | DIARY | {"data.train": "sets.py:OwnStream"})
    assert run.seen() == [[0, 1, 2] * 2, list(range(3, 17)) * 2, []]
    assert [call[2] for call in run.notes(2)["calls"] if call[0] == "round"] == [3, 4, 4, 7, 8, 8]
    assert run.notes(0)["weights"] == run.notes(1)["weights"] == run.notes(2)["weights"]


def test_a_thawed_layer_and_an_observers_buffers_end_alike_on_all_workers(local_cluster):
    thawing = {"model": "nets.py:half_frozen", "hooks": ["watchers.py:Thaw", "watchers.py:Diary"]}
    for changes in thawing, {"model": "nets.py:WithObserverBuffers"} | DIARY:
        run = local_cluster.train(2, streaming(2, 2, 0, compression="int8") | LONG | changes)
        plain = local_cluster.train(2, LONG | changes)
        assert run.notes(0)["weights"] == run.notes(1)["weights"]
        assert run.metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=0.02)


def test_a_buffer_that_begins_infinite_ignores_a_worker_without_data(local_cluster):
    changes = {"model": "nets.py:RunningMinimum", "data.train": "sets.py:OwnStream"}
    run = local_cluster.train(3, streaming(1, 1, 0, compression="int8") | changes)
    assert run.weights["minimum"].isfinite()


@pytest.mark.parametrize(("step", "every", "last"), [(2, 1000, 5), (4, 1000, 8), (4, 1, 8)])
def test_a_hook_that_stops_the_run_gets_the_merged_model(local_cluster, step, every, last):
    changes = at("stop", None, "watchers.py:Diary", step=step) | {"checkpoint.every": every}
    run = local_cluster.train(2, INT4 | LONG | changes)
    assert run.state.step == last
    assert run.notes(0)["weights"] == run.notes(1)["weights"]


@pytest.mark.sharding
def test_sharded_hosts_equal_whole_ones(two_hosts):
    settings = streaming(**OUTER) | ADAM | {"model": "sharded.py:WithTemperature"}
    settings |= {"data.train.args.count": 160}
    weights = two_hosts.train(2, settings | {"sharding.over": "host"}).weights
    whole = two_hosts.train(1, settings | {"training.batch_size": 8}).weights
    torch.testing.assert_close(weights, whole, rtol=0, atol=1e-4)


# Checkpoints and faults


@pytest.mark.parametrize(("slow_rank", "seconds"), [("1", 0.05), ("0", 0.2)])
def test_stopped_and_resumed_in_the_middle_of_a_round(local_cluster, slow_rank, seconds):
    changes = HARD | INT4 | LONG
    slow = {"factory": "nets.py:slow_step", "args": {"rank": slow_rank, "seconds": seconds}}
    first = stopped(local_cluster, 2, changes | {"step": slow}, AVERAGE, step=7)
    assert first.state.step == 11, "the fragment sent after step 9 has told all workers"
    run = local_cluster.train(2, changes | {"hooks": [AVERAGE]}, resume=first)
    assert_identical(run, local_cluster.train(2, changes | {"hooks": [AVERAGE]}))


def test_half_precision_weights_stopped_and_resumed(local_cluster):
    changes = INT4 | in_half_precision("bfloat16")
    run = local_cluster.train(2, changes, resume=stopped(local_cluster, 2, changes, step=7))
    assert run.starts() == [0, 11]
    assert_identical(run, local_cluster.train(2, changes))


@pytest.mark.sharding
def test_sharded_hosts_stopped_and_resumed(two_hosts):
    changes = RECOVERS | INT4 | ADAM | {"model": "sharded.py:noisy", "sharding.over": "host"}
    changes |= {"data.train.args.count": 160}
    run = two_hosts.train(2, changes, resume=stopped(two_hosts, 2, changes, step=2))
    assert run.starts() == [0, 5]
    assert_identical(run, two_hosts.train(2, changes))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_killed_during_an_exchange(local_cluster, tmp_path, rank):
    """A fragment leaves after step 9, and may still arrive. `on_round` has committed step 8."""
    changes = RECOVERS | INT4 | ADAM | LONG | {"scheduler": HARD["scheduler"]}
    run = local_cluster.train(2, changes | DIARY | in_step("SIGKILL", rank, 10, tmp_path))
    calm = local_cluster.train(2, changes | DIARY)
    assert run.starts()[1] in (8, 9)
    assert (run.state.step, run.state.examples) == (calm.state.step, calm.state.examples)
    assert run.notes(0)["rates"] == calm.notes(0)["rates"][run.starts()[1] :]
    assert run.notes(0)["weights"] == run.notes(1)["weights"]
    assert run.metrics["loss"] == pytest.approx(calm.metrics["loss"], rel=0.15)


def test_a_fault_at_the_end_of_a_round_skips_no_round_hook(local_cluster, tmp_path):
    changes = RECOVERS | INT4 | LONG | DIARY | in_step("SIGKILL", 1, 8, tmp_path)
    run = local_cluster.train(2, changes)
    assert (run.starts(), run.notes(0)["calls"][0]) == ([0, 3], ["round", 0, 8])


@pytest.mark.sharding
def test_a_sharded_replica_has_one_value_of_a_whole_tensor_after_a_fault(two_hosts, tmp_path):
    changes = RECOVERS | streaming(6, 1, 2) | ADAM | {"model": "sharded.py:WithTemperature"}
    changes |= {"sharding.over": "host", "data.train.args.count": 320, "checkpoint.every": 1000}
    hook = {"hooks": ["sharded.py:NotesTemperature"]}
    run = two_hosts.train(2, changes | hook | in_step("SIGKILL", 3, 11, tmp_path))
    assert run.starts() == [0, 6]
    assert len({run.notes(rank) for rank in range(4)}) == 1


def test_resumed_just_after_a_layer_was_thawed(local_cluster):
    changes = streaming(6, 2, 0) | LONG
    changes |= {"model": "nets.py:half_frozen", "hooks": ["watchers.py:Thaw"]}
    first = local_cluster.train(2, changes | {"training.epochs": 1})
    assert_identical(local_cluster.train(2, changes, resume=first), local_cluster.train(2, changes))


def test_a_run_that_failed_on_a_nan_gradient_can_be_resumed(local_cluster):
    changes = streaming(2, 1, 0, compression="int4") | ADAM
    failed = local_cluster.train(2, changes | {"step": "nets.py:nan_gradient_step"})
    assert "not finite" in failed.error.message
    run = local_cluster.train(2, changes, resume=failed)
    assert all(each.isfinite().all() for each in run.weights.values())


def test_the_schedule_and_hooks_go_back_to_the_committed_step(local_cluster, tmp_path):
    changes = RECOVERS | INT4 | LONG | {"scheduler": HARD["scheduler"]}
    counter = {"hooks": ["watchers.py:CountsSteps"]}
    run = local_cluster.train(2, changes | counter | in_step("SIGKILL", 1, 9, tmp_path))
    calm = local_cluster.train(2, changes | counter)
    assert run.starts() == [0, 6]
    assert run.metrics["steps_seen"] == 34
    assert run.metrics["sum_of_rates"] == calm.metrics["sum_of_rates"]


def test_fewer_workers_go_on_from_their_own_weights(local_cluster):
    changes = COUNTING | streaming(4, 1, 1) | {"data.repartition": "on-resize"}
    first = stopped(local_cluster, 3, changes, step=1)
    run = local_cluster.train(1, changes, resume=first)
    assert (run.starts(), run.state.examples) == ([0, 5], 74)
    # Each example adds 1 to a weight of its own, and a mean over three workers leaves a third.
    # In step 5, the survivor's examples are in its own weights only, and the others' are lost.
    counts = torch.cat(list(run.weights.values())) - 1
    assert sorted(counts.tolist()) == pytest.approx([0] * 4 + [1 / 3] * 24 + [1] * 9, abs=1e-6)


def test_a_run_can_turn_streaming_on_and_off(local_cluster):
    plain = {"strategy": {"kind": "parameter-averaging", **OUTER}} | LONG
    first = stopped(local_cluster, 2, plain, step=2)
    second = stopped(local_cluster, 2, INT4 | LONG, step=7, resume=first)
    run = local_cluster.train(2, plain | DIARY, resume=second)
    assert run.starts() == [0, 5, 10]
    assert (run.state.step, run.state.examples) == (34, 264)
    assert run.notes(0)["weights"] == run.notes(1)["weights"]


def test_a_change_that_is_not_finite_reaches_no_peer_and_no_checkpoint(local_cluster):
    run = local_cluster.train(2, streaming(2, 1, 0, compression="int4") | at("poison", step=4))
    assert "worker:1 on localhost" in run.error.message
    assert "not finite" in run.error.message
    shards = list(run.folder.checkpoints.glob("*/shard-0.safetensors"))
    saved = [*shards, *run.folder.checkpoints.glob("*/worker-0.safetensors")]
    assert shards and all(t.isfinite().all() for path in saved for t in load_file(path).values())
    resumed = local_cluster.train(2, streaming(2, 1, 0, compression="int4"), resume=run)
    assert all(each.isfinite().all() for each in resumed.weights.values())


# Settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (streaming(8, 2, 4), ["strategy.overlap", "every 4 steps", "use 3 at most", "10 or more"]),
        (streaming(4, 5, 0), ["strategy.fragments", "use 4 at most"]),
        (streaming(optimizer_state="average"), ["strategy.optimizer_state", "use keep"]),
        (streaming(aggregation_depth=3), ["strategy.aggregation_depth", "use 1 or 2"]),
        ({"strategy.fragments": 2}, ["belongs to parameter-averaging"]),
        ({"strategy.overlap": 0}, ["belongs to parameter-averaging"]),
        ({"strategy.compression": "int8"}, ["int8 belongs to parameter-averaging", "use bf16"]),
        ({"strategy": {"kind": "parameter-server", "compression": "int4"}}, ["int4 belongs to"]),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(SpecError) as refusal:
        load_run_file(PROJECT / "run.yaml", overrides=settings)
    assert [word for word in words if word not in str(refusal.value)] == []


def test_more_fragments_than_tensors(local_cluster):
    error = local_cluster.train(2, streaming(10, 5, 0)).error
    assert isinstance(error, SettingError)
    assert "use 4 at most" in error.hints


@given(st.integers(1, 60), st.integers(1, 60))
def test_each_fragment_leaves_once_a_round_and_far_enough_apart(length, count):
    length, count = max(length, count), min(length, count)
    settings = StrategySettings(**streaming(length, count, 0)["strategy"])
    turns = {n: settings.fragment_sent_after(n) for n in range(1, 2 * length + 1)}
    steps = [n for n, fragment in turns.items() if fragment is not None]
    assert [turns[n] for n in steps] == [*range(count)] * 2
    assert min(b - a for a, b in zip([0, *steps], steps, strict=False)) >= length // count


@given(
    st.sampled_from(["none", "bf16", "int8", "int4"]),
    st.lists(st.integers(0, 12), max_size=3),
    st.sampled_from([0, 1e-20, 1, 1e30]),
)
def test_a_tensor_comes_back_as_its_format_rounds_it(compression, shape, size):
    delta = size * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    data = torch.zeros(quantization.encoded_size(delta, compression), dtype=torch.uint8)
    quantization.encode(delta, compression, data)
    expected = compressed(delta, compression) if delta.numel() else delta
    assert torch.equal(quantization.decode(data, compression, delta), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_and_complex_tensors(dtype):
    delta = torch.randn(5, 9, dtype=dtype).T
    for compression, tolerance in ("none", 0), ("int8", 0.05):
        data = torch.zeros(quantization.encoded_size(delta, compression), dtype=torch.uint8)
        quantization.encode(delta, compression, data)
        back = quantization.decode(data, compression, delta)
        torch.testing.assert_close(back, delta, rtol=0, atol=tolerance)
