"""These tests cover the layouts that `dlctl plan` compares, and what it predicts for slow links."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl.planning import step_model
from dlctl.planning.candidates import CandidateFactory
from dlctl.planning.layouts import HostOffer, candidate_layouts
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.placement.resources import Resources
from dlctl.spec.run.strategy import StrategySettings
from tests.support import PROJECT

MEGABIT = 125_000


def gpu_host(name, count, kind="A100", gib=80):
    return HostOffer(name, [kind] * count, count * gib << 30, 64, 1)


def trial(step_seconds, sizes, all_reduce_seconds=0, latency=0):
    times = {"all_reduce_seconds": all_reduce_seconds, "latency_seconds": latency}
    return {"step_seconds": step_seconds, "trainable": sizes, **times}


def test_each_kind_of_host_is_tried_alone_and_the_largest_together():
    hosts = [gpu_host("small", 2, "T4", 16), gpu_host("a", 8), gpu_host("b", 8)]
    assert candidate_layouts(hosts, 48, several_hosts=True) == [
        {"a": 1},
        {"a": 8},
        {"small": 1},
        {"small": 2},
        {"a": 8, "b": 8},
        {"a": 8, "b": 8, "small": 2},
        {"a": 2, "b": 2, "small": 2},  # 18 workers do not divide the batch, and these 6 do
    ]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=9), st.integers(1, 300), st.booleans())
def test_layouts_use_only_free_gpus_and_one_keeps_the_batch(counts, batch, several):
    hosts = {f"h{n}": gpu_host(f"h{n}", count) for n, count in enumerate(counts)}
    layouts = candidate_layouts(list(hosts.values()), batch, several_hosts=several)
    assert all(0 < n <= len(hosts[name].gpus) for each in layouts for name, n in each.items())
    assert all(sum(each.values()) <= batch and (several or len(each) == 1) for each in layouts)
    assert any(batch % sum(each.values()) == 0 for each in layouts)


def test_only_the_buckets_before_the_last_hide_behind_the_backward_pass():
    one_bucket, many = [1000] * 10, [4_000_000] * 100
    assert step_model.all_reduce_step_seconds(trial(1, one_bucket, 0.5), 1) == 1.5
    assert step_model.all_reduce_step_seconds(trial(1, many, 0.5), 1) < 1.01
    assert step_model.all_reduce_step_seconds(trial(1, many, 10), 1) == pytest.approx(10.4)


@given(
    st.floats(1e-3, 10),
    st.lists(st.integers(1, 10**8), min_size=1, max_size=30),
    st.sampled_from([10, 100, 1000, 10_000]),
    st.integers(2, 8),
)
def test_the_chosen_streaming_settings_are_valid_and_hide_the_link(step, sizes, megabits, hosts):
    alone, speed = trial(step, sizes, latency=0.05), megabits * MEGABIT
    settings = StrategySettings(**step_model.choose_streaming(alone, hosts, speed))
    settings.check_fragments(len(sizes))
    seconds = step_model.streaming_step_seconds(alone, settings, hosts, speed)
    assert seconds == step or settings.averaging_frequency == 512


def test_a_candidates_flags_keep_the_users_settings_and_the_hosts_logins():
    cluster = {
        "jobs": {"worker": ["ann@a", "b:4000", "c"]},
        "defaults": {"ssh_port": 22, "variables": {"QUOTED": "it's: {a}, #b", "ON": "no"}},
        "hosts": {"b": {"python": "/opt/my env/python"}, "c": {"user": "cy"}},
    }
    given = ["training.epochs=9", "training.batch_size=6", "recovery.min_workers=3"]
    config = load_run_file(PROJECT / "run.yaml", overrides=given).config
    config = config.model_copy(update={"cluster": config.cluster.model_validate(cluster)})
    resources = {name: Resources(machine=name, cores=4) for name in "abc"}
    factory = CandidateFactory(PROJECT / "run.yaml", given, (), config, resources, {})
    candidate = factory.make({"a": 1, "b": 1}, {"training.batch_size": 9, "cache": {}})
    assert candidate.hosts == ["ann@a", "b"]
    assert [each.partition("=")[0] for each in candidate.overrides] == [
        *("training.epochs", "training.batch_size", "recovery.min_workers"),
        *("cluster.defaults", "cluster.hosts"),
    ]
    expected = {name: config.cluster.host_settings()[name].model_dump() for name in "ab"}
    found = candidate.config.cluster.host_settings()
    assert {name: each.model_dump() for name, each in found.items()} == expected
    assert (candidate.config.training.epochs, candidate.global_batch) == (9, 18)
