"""Parameter averaging is compared with the same rounds written in plain PyTorch."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader

from dlctl.training.strategies.averaging.reduce import reduction_levels
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, classify, train_plainly

ADAM = {"optimizer": {"factory": "torch.optim:Adam", "args": {"lr": 0.01}}}
DIARY = {"hooks": ["watchers.py:Diary"]}


def averaging(frequency, **settings):
    strategy = {"kind": "parameter-averaging", "averaging_frequency": frequency, **settings}
    return {"strategy": strategy}


def average_plainly(build, frequency, *, state="keep", outer=None):
    """Two workers with Adam on 36 points. The second has no batch in an epoch's fifth step."""
    torch.manual_seed(0)
    shared = build()
    models = [copy.deepcopy(shared) for _ in range(2)]
    optimizers = [Adam(model.parameters(), lr=0.01) for model in models]
    outer = (
        SGD(shared.parameters(), *outer, nesterov=True) if outer else SGD(shared.parameters(), 1)
    )
    batches = list(DataLoader(sets.points(36), 4))
    for start in [*range(0, len(batches), 2 * frequency)] * 2:
        shares = [batches[start : start + 2 * frequency][rank::2] for rank in range(2)]
        for model, optimizer, local_batches in zip(models, optimizers, shares, strict=True):
            model.load_state_dict(shared.state_dict())
            for batch in local_batches:
                optimizer.zero_grad()
                classify(model, batch).backward()
                optimizer.step()

        def mean(first, second, shares=shares):
            return (first * len(shares[0]) + second * len(shares[1])) / (
                len(shares[0]) + len(shares[1])
            )

        for ours, *theirs in zip(*(m.parameters() for m in (shared, *models)), strict=True):
            ours.grad = (ours - mean(*theirs)).detach()
        outer.step()
        for ours, *theirs in zip(*(m.buffers() for m in (shared, *models)), strict=True):
            ours.copy_(mean(*theirs) if ours.is_floating_point() else theirs[0])
        for first, second in zip(*(each.state.values() for each in optimizers), strict=False):
            for name in first if state == "average" else ():
                value = first[name] if name == "step" else mean(first[name], second[name])
                first[name], second[name] = value.clone(), value.clone()
        for optimizer in optimizers if state == "reset" else ():
            optimizer.state.clear()
    return shared


def test_one_worker_is_plain_pytorch_bit_for_bit(local_cluster):
    run = local_cluster.train(1, averaging(3) | ADAM)
    plain = train_plainly(nets.mlp, sets.points(), 4, optimizer=lambda each: Adam(each, lr=0.01))
    assert_same_weights(run.weights, plain, 0)


@pytest.mark.parametrize(
    ("workers", "model", "data"),
    [(3, "mlp", "points"), (3, "Tagger", "sentences"), (2, "Branching", "points")],
)
def test_frequency_one_with_sgd_is_one_process_with_the_summed_batch(
    local_cluster, workers, model, data
):
    names = {"model": f"nets.py:{model}", "data.train": f"sets.py:{data}"}
    run = local_cluster.train(workers, averaging(1) | names)
    plain = train_plainly(getattr(nets, model), getattr(sets, data)(), 4 * workers)
    assert_same_weights(run.weights, plain)


def test_more_workers_than_examples(local_cluster):
    run = local_cluster.train(3, averaging(2) | {"data.train.args.count": 2})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(2), 2))


@pytest.mark.parametrize(
    ("settings", "plainly"),
    [
        ({}, {}),
        ({"optimizer_state": "average"}, {"state": "average"}),
        ({"optimizer_state": "reset"}, {"state": "reset"}),
        ({"outer": {}}, {"outer": (0.7, 0.9)}),
        ({"outer": {"lr": 0.5, "momentum": 0.6}}, {"outer": (0.5, 0.6)}),
    ],
)
def test_rounds_with_buffers_and_a_short_last_one(local_cluster, settings, plainly):
    changes = {"model": "nets.py:normalised", "data.train.args.count": 36}
    run = local_cluster.train(2, averaging(3, **settings) | ADAM | changes)
    assert_same_weights(run.weights, average_plainly(nets.normalised, 3, **plainly))


def test_bf16_rounds_the_changes_and_not_the_weights(local_cluster):
    run = local_cluster.train(
        2, averaging(3, compression="bf16") | ADAM | {"data.train.args.count": 36}
    )
    exact = average_plainly(nets.mlp, 3)
    assert_same_weights(run.weights, exact, 5e-4)  # a weight's own rounding would be 2e-3
    assert not torch.allclose(run.weights["0.weight"], exact[0].weight, rtol=0, atol=1e-6)


@given(st.lists(st.sampled_from("abcdefghi"), min_size=1, max_size=40), st.integers(1, 6))
def test_a_tree_counts_each_worker_once(hosts, depth):
    levels, held = reduction_levels(hosts, depth), {rank: [rank] for rank in range(len(hosts))}
    assert len(levels) <= depth
    for level in levels:
        held = {group[0]: [n for rank in group for n in held[rank]] for group in level}
    assert [sorted(ranks) for ranks in held.values()] == [list(range(len(hosts)))]


def test_a_tree_begins_within_hosts():
    assert reduction_levels("abab", 1) == [[[0, 1, 2, 3]]]
    assert reduction_levels("abab", 2) == [[[0, 2], [1, 3]], [[0, 1]]]
    assert reduction_levels("aabcd", 3)[1:] == [[[0, 2], [3, 4]], [[0, 3]]]


def test_streams_of_unequal_length_and_the_round_hook(local_cluster):
    run = local_cluster.train(3, averaging(3) | DIARY | {"data.train": "sets.py:OwnStream"})
    assert run.seen() == [[0, 1, 2] * 2, list(range(3, 17)) * 2, []]
    assert [call[2] for call in run.notes(2)["calls"] if call[0] == "round"] == [3, 4, 7, 8]
    assert run.notes(0)["weights"] == run.notes(1)["weights"] == run.notes(2)["weights"]


def test_a_thawed_layer_is_averaged_from_then_on(local_cluster):
    changes = {"model": "nets.py:half_frozen", "hooks": ["watchers.py:Thaw"]}
    ours, theirs = local_cluster.train(2, averaging(1) | changes), local_cluster.train(2, changes)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=1e-5)


def test_a_hook_stops_the_run_when_the_round_ends(local_cluster):
    hook = {"factory": "watchers.py:At", "args": {"do": "stop", "step": 2}}
    assert local_cluster.train(2, averaging(3) | {"hooks": [hook]}).state.step == 3


@pytest.mark.parametrize(
    "changes",
    [
        {"step": "nets.py:nan_gradient_step"},
        {"data.train": "sets.py:poisoned", "data.train.args.index": 5},
        {"model": "nets.py:by_rank"},
    ],
)
def test_a_worker_with_nan_or_another_model_is_named_and_not_averaged_in(local_cluster, changes):
    run = local_cluster.train(2, averaging(1) | changes)
    assert "worker:1 on localhost" in run.error.message
    assert (run.state.step, run.folder.model.exists()) == (0, False)
