"""Tests the loss of hosts and of links, in network namespaces."""

import shutil
import time

import pytest

from tests.support import command, wait_until
from tests.support.chaos import FAULTS, run_with_faults
from tests.support.live_run import COUNTING, LiveRun
from tests.support.namespaces import NetworkLab

pytestmark = pytest.mark.slow

ELASTIC = {"recovery": {"min_workers": 1, "host_timeout": "2s", "max_restarts": 9}}


@pytest.fixture
def lab(tmp_path):
    with NetworkLab(tmp_path / "lab") as lab:
        yield lab


def test_a_run_shrinks_grows_and_tells_a_lost_link_from_a_lost_host(lab, project):
    run = LiveRun(lab, project, COUNTING | ELASTIC)
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()

    lab.part("head", "h2")
    time.sleep(3)
    lab.cut("head")
    wait_until(lambda: run.events("outage"))
    time.sleep(1)
    lab.part("head", "h2", "delete")
    lab.mend("head")
    seen = len(run.events())
    wait_until(lambda: {"h1", "h2"} <= {event.get("host") for event in run.events()[seen:]})
    assert (run.wait_for_steps(), run.generation, run.faults()) == (["h1", "h2"], 0, [])

    lab.cut("h1")
    assert run.wait_for_steps(1) == ["h2"]
    lab.mend("h1")
    assert run.wait_for_steps(2) == ["h1", "h2"]
    following = run.generation + 1  # a start that loses its connection uses a number up
    lab.part("h1", "h2")
    assert run.wait_for_steps(following) == ["h1"]
    run.end_mark.touch()
    outcome = command.finish(launcher)
    assert (outcome.code, outcome.json["restarts"]) == (0, 2), outcome
    lost, partitioned = run.faults()
    assert lost.startswith("h1 is lost") and "cannot reach h" in partitioned
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_nothing_left()


def test_the_parameter_server_outlasts_the_disk_of_its_host(lab, project):
    cluster = {"jobs": {"worker": ["h1*2"], "ps": ["h2"]}}
    settings = {"cluster": cluster, "strategy.kind": "parameter-server"}
    settings |= {"checkpoint": {"every": 20, "fetch": "final"}, "recovery.host_timeout": "2s"}
    run = LiveRun(lab, project, COUNTING | settings)
    launcher = run.start(*run.train)
    wait_until(lambda: len({e["checkpoint"] for e in run.events("saved") if e["host"] == "h1"}) > 1)
    lab.crash("h2")
    shutil.rmtree(lab.servers["h2"].home / ".cache")
    wait_until(lambda: run.events("waiting"))
    assert run.dlctl("status", "out", "--json").json["status"] == "waiting"
    lab.boot("h2")
    run.wait_for_steps(1)
    run.end_mark.touch()
    outcome = command.finish(launcher)
    assert (outcome.code, run.events("plan")[-1]["start"]["step"] >= 20) == (0, True), outcome
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_nothing_left()


@pytest.mark.timeout(600)
def test_one_fault_of_each_kind(lab, project):
    run_with_faults(lab, project, len(FAULTS), seed=0)
