"""Sharding settings that contradict the rest of a run are refused before any host is reached."""

import pytest

from dlctl.errors import SpecError
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.placement.api import place_offline
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.sharding import ShardingSettings
from tests.support import PROJECT

AVERAGING = "strategy.kind=parameter-averaging"
UNEQUAL = "cluster.jobs={worker: [a*2, b]}"


def load(*overrides):
    return load_run_file(PROJECT / "run.yaml", overrides=overrides).config


@pytest.mark.parametrize(
    ("overrides", "message", "remedy"),
    [
        (
            ["strategy.kind=parameter-server"],
            "cannot be combined with parameter-server",
            "all-reduce",
        ),
        ([AVERAGING], "only one model to average", "over: host"),
        (["data.partition=weighted"], "same number of batches", "remove it"),
        (
            ["data.eval=sets.py:points", "cluster.jobs={worker: a, evaluator: b}"],
            "evaluator",
            "remove",
        ),
        (["sharding={offload: true}", "sharding.over=none"], "no effect", "over: all"),
        (["sharding.layers={blocks: none}"], "not a list of layers", "blocks.*"),
        (["sharding.layers=[]"], "not a list of layers", "auto"),
        (["sharding.over=hosts"], "hosts", "host"),
        (["sharding.over=host", UNEQUAL], "a has 2 and b has 1", "1 worker on each host, or set"),
        (["sharding={over: auto, offload: true}", AVERAGING, UNEQUAL], "a has 2", "1 worker"),
    ],
)
def test_contradictions_are_refused_with_a_remedy(overrides, message, remedy):
    with pytest.raises(SpecError) as refusal:
        place_offline(load("sharding.over=all", *overrides))
    assert message in refusal.value.message
    assert remedy in " ".join(refusal.value.hints)


@pytest.mark.parametrize(
    ("written", "layers"),
    [("blocks.*", ["blocks.*"]), ("[0, 2-3]", ["0", "2-3"]), ("auto", "auto")],
)
def test_layers_are_one_pattern_or_a_list_and_survive_the_run_folder(written, layers):
    config = load(f"sharding.layers={written}")
    assert RunConfig.from_yaml(config.to_yaml()).sharding.layers == layers


@pytest.mark.parametrize(
    ("settings", "hosts", "replicas"),
    [
        ({"over": "host"}, "abab", [[0, 2], [1, 3]]),
        ({"over": "all"}, "aab", [[0, 1, 2]]),
        ({"over": "host"}, "ab", None),
        ({"over": "all"}, "a", None),
        ({"over": "all", "offload": True}, "a", [[0]]),
        ({}, "aa", None),
    ],
)
def test_replicas(settings, hosts, replicas):
    assert ShardingSettings(**settings).replicas(list(hosts)) == replicas


@pytest.mark.parametrize(
    ("hosts", "in_rounds", "scopes"),
    [
        ("a", False, "none"),
        ("aa", False, "none host"),
        ("ab", False, "none all"),
        ("aab", False, "none all"),
        ("aabb", False, "none host all"),
        ("aabb", True, "none host"),
    ],
)
def test_what_auto_chooses_from(hosts, in_rounds, scopes):
    assert ShardingSettings(over="auto").scopes(list(hosts), in_rounds) == scopes.split()
