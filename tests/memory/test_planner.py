"""These tests check the plans of `cache.default: auto`, and the remedies that name them."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlctl.memory.planner.candidates import Candidate
from dlctl.memory.planner.search import cheapest_choice
from dlctl.spec.parse.yaml_io import load_yaml
from dlctl.spec.run.activations import CacheMode
from tests.memory.plan_comparison import compare
from tests.memory.reports import report_of, settings_of, shallow_settings, unusual_settings

pytestmark = pytest.mark.usefixtures("fixed_baseline")
PEAK = 100


@st.composite
def candidates(draw):
    start = draw(st.integers(0, 8))
    order = range(start, start + draw(st.integers(1, 3)))
    cost, freed, outside = (draw(st.integers(1, most)) for most in (50, 30, PEAK))
    return Candidate("layer", CacheMode.NONE, order, 1, cost, freed, outside)


def holds(chosen, target):
    freed, reached = 0, 0
    for candidate in sorted(chosen, key=lambda each: each.order.start):
        if candidate.order.start < reached or candidate.peak_outside - freed > target:
            return False
        freed, reached = freed + candidate.freed_bytes, candidate.order.stop
    return PEAK - freed <= target


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(candidates(), max_size=8), st.integers(30, PEAK - 1))
def test_the_search_equals_trying_every_subset(offered, target):
    subsets = (s for n in range(len(offered) + 1) for s in itertools.combinations(offered, n))
    costs = [sum(each.cost for each in subset) for subset in subsets if holds(subset, target)]
    chosen = cheapest_choice(offered, PEAK, target)
    if costs:
        assert holds(chosen, target) and sum(each.cost for each in chosen) == min(costs)
    else:
        assert chosen is None


def test_a_real_plan_stays_in_budget_and_works_no_more_than_checkpoint_sequential():
    [(_, budget, peak, ours, theirs)] = compare("mlp with batch norm", [3])
    assert peak <= budget < 0.9
    assert ours <= theirs


def planned(share, **layers):
    """Return an auto plan's report, for a budget of `share` of the peak plus the headroom."""
    plain = report_of(shallow_settings(32768))
    with_headroom = 1 + plain.headroom_bytes / plain.required_bytes
    budget = int((plain.required_bytes - (1 - share) * plain.peak_bytes) * with_headroom)
    auto = shallow_settings(32768, cache={"default": "auto", "layers": layers})
    return report_of(auto, budget=budget)


def test_a_plan_leaves_the_headroom_and_its_yaml_gives_the_same_peak():
    report = planned(0.7)
    assert report.required_bytes + report.headroom_bytes <= report.budget_bytes
    assert all("-" in pattern for pattern in report.plan.cache.layers)  # blocks alone save nothing
    pasted = shallow_settings(32768, **load_yaml(report.plan_yaml))
    assert report_of(pasted).peak_bytes == report.peak_bytes


def test_a_plan_keeps_the_users_own_modes():
    report = planned(0.8, **{"1": "device", "2.0": "device", "10": "none"})
    modes = {row.name: row.cache_mode for row in report.layers}
    assert report.plan.added_flops and report.fits
    assert [modes[name] for name in ("1", "1.0", "2.0", "10")] == ["device"] * 3 + ["none"]


def test_nothing_is_recomputed_where_all_fits():
    report = planned(1.2)
    assert (report.plan.cache.layers, report.plan.added_flops) == ({}, 0)


def test_on_a_gpu_layers_that_are_costly_to_recompute_are_offloaded():
    model = {"factory": "tests.memory.zoo:deep_mlp", "args": {"width": 8192, "depth": 6}}
    run = {**settings_of("deep mlp", {"batch_size": 65536}), "model": model}
    budget = report_of(run, device="cuda").required_bytes
    report = report_of({**run, "cache": {"default": "auto"}}, device="cuda", budget=budget)
    assert set(report.plan.cache.layers.values()) == {"host"}
    assert report.required_bytes + report.headroom_bytes <= budget


def test_a_refusal_names_settings_that_do_fit():
    run, budget = shallow_settings(32768), 640 << 20
    smaller, *others = report_of(run, budget=budget).remedies
    size = int(smaller.removeprefix("it fits with --set training.batch_size="))
    assert report_of(shallow_settings(size), budget=budget).fits
    auto = "or with --set cache.default=auto (activation checkpointing: recomputes "
    assert any(each.startswith(auto) for each in others)
    assert report_of({**run, "cache": {"default": "auto"}}, budget=budget).fits


def test_a_refusal_names_a_smaller_batch_and_a_plan_where_neither_is_enough():
    example = [{"shape": [32768, 128]}, {"shape": [10], "dtype": "int64"}]
    run, budget = shallow_settings(4, example=example), 640 << 20
    [both] = report_of(run, budget=budget).remedies
    assert both.startswith("it fits with --set training.batch_size=1 --set cache.default=auto")
    changed = shallow_settings(1, example=example, cache={"default": "auto"})
    assert report_of(changed, budget=budget).fits


def test_a_model_that_cannot_be_recomputed_is_still_refused():
    run = {**unusual_settings("tied", 65536), "model": "tests.memory.unusual_models:never_twice"}
    report = report_of(run, budget=1 << 30)
    assert report.fits is False
    assert report.remedies[0] == f"it fits with --set training.batch_size={report.max_batch_size}"
    assert not any("cache.default" in each for each in report.remedies)
    assert report.warnings[0].startswith("a cache plan was given up")
    assert report.warnings[0].endswith("this layer cannot run again")
