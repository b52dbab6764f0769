"""The supervisor's state machine, against a simulated cluster."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dlctl.errors import StoppedError
from dlctl.launch.supervisor.commands import Finish, RecordEvent, ReportFault, StartGeneration
from tests.launch.simulation import SimulatedCluster

SECONDS_TO_DETECT = {"dies": 0.5, "raises": 0.5, "freezes": 6, "hangs": 31, "is isolated": 6}
SECONDS_TO_DETECT |= {"reboots": 0.5, "is partitioned": 6}
HARMLESS = ["loses its link", "launcher is offline", "nothing"]


def inject(cluster, what, host, number):
    other = next(each for each in cluster.members if each != host)
    match what:
        case "dies":
            cluster.end(host, -9)
            cluster.break_peers()
        case "raises":
            cluster.fail(host, f"Error{number}: the cause")
            cluster.break_peers()
        case "freezes":
            cluster.frozen[host] = cluster.now
        case "hangs":
            cluster.stuck.add(host)
        case "reboots":
            cluster.reboot(host)
        case "is isolated":
            cluster.isolated.add(host)
        case "is partitioned":
            cluster.partitions = [(other, host), (host, other)]
        case "loses its link":
            cluster.unreachable.add(host)
        case "launcher is offline":
            cluster.unreachable |= set(cluster.hosts)


def check_faults(hosts, faults, elastic, rng):
    cluster = SimulatedCluster(hosts, rng, hosts - 1 if elastic else hosts, hang_timeout="30s")
    for number, what in enumerate(faults):
        cluster.run(17)  # past the grace period that follows an outage
        host, before, step = (
            rng.choice(cluster.members),
            len(cluster.all(ReportFault)),
            cluster.step,
        )
        assert len(cluster.members) == hosts, "it has grown back"
        inject(cluster, what, host, number)
        cluster.run(SECONDS_TO_DETECT.get(what, 12))
        reported = [command.fault.error for command in cluster.all(ReportFault)[before:]]
        if what in HARMLESS:
            assert not reported and cluster.step > step
        else:
            [error] = reported
            assert host in (error.host, what == "is partitioned" and error.message.split()[0])
            assert "connection reset" not in str(error)
            cluster.run(4)
            assert (cluster.step > step) == (
                elastic or what not in ("is isolated", "is partitioned")
            )
        cluster.isolated, cluster.unreachable, cluster.partitions = set(), set(), []
    cluster.last_step = cluster.step + 40
    cluster.run(40)
    assert cluster.outcome == Finish(None)
    assert not cluster.tasks
    restarts = sum(command.event.get("restart", 0) for command in cluster.all(RecordEvent))
    assert restarts == sum(what not in HARMLESS for what in faults)


faults = st.lists(st.sampled_from([*SECONDS_TO_DETECT, *HARMLESS]), max_size=5)


@settings(max_examples=40)
@given(st.integers(2, 12), faults, st.booleans(), st.randoms(use_true_random=True))
def test_each_fault_is_reported_once_in_time_and_survived(hosts, faults, elastic, rng):
    check_faults(hosts, faults, elastic, rng)


@pytest.mark.slow
@pytest.mark.parametrize("elastic", [False, True])
def test_with_a_thousand_hosts(elastic):
    rng = random.Random(elastic)
    check_faults(1000, rng.sample([*SECONDS_TO_DETECT, *HARMLESS], 5), elastic, rng)


@given(
    st.lists(
        st.tuples(st.sampled_from([*SECONDS_TO_DETECT, *HARMLESS]), st.floats(0, 8)), max_size=8
    ),
    st.booleans(),
    st.randoms(use_true_random=True),
)
@example([("reboots", 0), ("loses its link", 3)], True, random.Random(0))
def test_overlapping_faults_leave_no_task_running_and_the_run_ends(faults, stop, rng):
    cluster = SimulatedCluster(4, rng, 2, hang_timeout="10s")
    for number, (what, seconds) in enumerate(faults):
        if running := [host for host in cluster.members if host in cluster.tasks]:
            inject(cluster, what, rng.choice(running), number)
        cluster.run(seconds)
    cluster.isolated, cluster.unreachable, cluster.partitions = set(), set(), []
    error = StoppedError.from_signal(2) if stop else None
    if stop:
        cluster.run(1)
        cluster.execute(cluster.supervisor.on_stop(error, cluster.now))
    cluster.last_step = cluster.step + 10
    cluster.run(60)
    assert (cluster.outcome, cluster.tasks) == (Finish(error), {})


def test_the_restart_count_resets_after_steady_progress():
    cluster = SimulatedCluster(2, random.Random(0), max_restarts=1)
    for seconds in (1, 30, 1):
        cluster.run(seconds)
        assert not cluster.outcome
        inject(cluster, "dies", "h1", 0)
        cluster.run(1)
    assert "1 restart did not help" in str(cluster.outcome.error)


def test_repeated_steps_do_not_reset_the_restart_count():
    cluster = SimulatedCluster(2, random.Random(0), max_restarts=1)
    for _ in range(2):
        assert not cluster.outcome
        cluster.step = 0
        cluster.run(40)
        inject(cluster, "dies", "h1", 0)
        cluster.run(1)
    assert "1 restart did not help" in str(cluster.outcome.error)


def test_the_same_error_in_two_evaluations_is_not_fatal():
    cluster = SimulatedCluster(2, random.Random(0))
    for _ in range(2):
        cluster.run(2)
        cluster.fail("h1", place="while evaluating")
        cluster.break_peers()
    cluster.run(2)
    assert (cluster.outcome, cluster.generation) == (None, 2)


def test_a_detached_run_is_not_stopped_until_the_command_reaches_its_hosts():
    cluster, stop = (
        SimulatedCluster(2, random.Random(0), detached=True),
        StoppedError.from_signal(15),
    )
    cluster.unreachable = {"h0", "h1"}
    cluster.run(5)
    cluster.execute(cluster.supervisor.on_stop(stop, cluster.now))
    cluster.run(60)
    assert not cluster.outcome
    cluster.unreachable = set()
    cluster.run(5)
    assert (cluster.outcome, cluster.tasks) == (Finish(stop), {})


def test_a_lost_host_is_awaited_only_until_the_return_timeout():
    cluster = SimulatedCluster(2, random.Random(0), return_timeout="1m")
    cluster.isolated.add("h1")
    cluster.run(60)
    assert (
        RecordEvent({"type": "waiting", "hosts": ["h1"], "seconds": 60}) in cluster.log
        and not cluster.outcome
    )
    cluster.run(10)
    assert (cluster.outcome.error.exit_code, cluster.outcome.error.host) == (4, "h1")


def test_an_attached_launcher_gives_up_when_its_hosts_have():
    cluster = SimulatedCluster(2, random.Random(0), launcher_timeout="1m")
    cluster.unreachable = {"h0", "h1"}
    cluster.run(90)
    assert "no host has answered" in cluster.outcome.error.message
    assert len(cluster.all(StartGeneration)) == 1


def test_an_out_of_memory_kill_is_reported_as_one():
    cluster = SimulatedCluster(2, random.Random(0), max_restarts=0)
    cluster.end("h1", -9, out_of_memory=True)
    cluster.run(1)
    assert cluster.outcome.error.message.startswith("worker:1 on h1 ran out of memory")


def test_a_secondary_failure_with_no_root_cause_names_the_silent_tasks():
    cluster = SimulatedCluster(2, random.Random(0), max_restarts=0)
    cluster.fail("h0", secondary=True)
    cluster.run(10)
    assert "nothing was heard from worker:1 on h1" in str(cluster.outcome.error)


def test_a_survivor_that_blocks_on_its_gpu_is_not_blamed_for_a_lost_host():
    cluster = SimulatedCluster(2, random.Random(0))
    cluster.run(17)
    cluster.isolated.add("h1")
    cluster.stuck.add("h0")  # it reports work, as it is not inside torch.distributed
    cluster.run(7)
    [report] = cluster.all(ReportFault)
    assert report.fault.error.message.startswith("h1 is lost")


@pytest.mark.parametrize("seconds_apart", [0, 1, 4])
@pytest.mark.parametrize("how", ["is isolated", "reboots"])
def test_two_hosts_that_are_lost_together_are_both_named(how, seconds_apart):
    cluster = SimulatedCluster(4, random.Random(0), min_workers=2)
    cluster.run(17)
    inject(cluster, "is isolated", "h1", 0)
    cluster.run(seconds_apart)
    inject(cluster, how, "h3", 0)
    cluster.run(15)
    assert sorted(report.fault.error.host for report in cluster.all(ReportFault)) == ["h1", "h3"]
    assert "h1" not in cluster.members
