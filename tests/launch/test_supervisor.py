import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlctl.errors import StoppedError
from dlctl.launch.supervisor.commands import Finish, RecordEvent, ReportFault, StartGeneration
from tests.launch.simulation import World

SECONDS_TO_BLAME = {"dies": 0.5, "raises": 0.5, "freezes": 6, "sticks": 31, "is cut": 6}
SECONDS_TO_BLAME |= {"reboots": 0.5, "is parted": 6}
HARMLESS = ["loses its link", "launcher is offline", "nothing"]


def disturb(world, what, host, number):
    other = next(each for each in world.members if each != host)
    match what:
        case "dies":
            world.end(host, -9)
            world.break_peers()
        case "raises":
            world.fail(host, f"Error{number}: the cause")
            world.break_peers()
        case "freezes":
            world.frozen[host] = world.now
        case "sticks":
            world.stuck.add(host)
        case "reboots":
            world.reboot(host)
        case "is cut":
            world.cut.add(host)
        case "is parted":
            world.apart = [(other, host), (host, other)]
        case "loses its link":
            world.unheard.add(host)
        case "launcher is offline":
            world.unheard |= set(world.hosts)


def check_faults(hosts, happenings, elastic, chance):
    world = World(hosts, chance, hosts - 1 if elastic else hosts, hang_timeout="30s")
    for number, what in enumerate(happenings):
        world.run(17)  # past the excuse that an outage gives
        host, before, step = chance.choice(world.members), len(world.all(ReportFault)), world.step
        assert len(world.members) == hosts, "it has grown back"
        disturb(world, what, host, number)
        world.run(SECONDS_TO_BLAME.get(what, 12))
        blamed = [command.fault.error for command in world.all(ReportFault)[before:]]
        if what in HARMLESS:
            assert not blamed and world.step > step
        else:
            [error] = blamed
            assert host in (error.host, what == "is parted" and error.message.split()[0])
            assert "connection reset" not in str(error)
            world.run(4)
            assert (world.step > step) == (elastic or what not in ("is cut", "is parted"))
        world.cut, world.unheard, world.apart = set(), set(), []
    world.last_step = world.step + 40
    world.run(40)
    assert world.outcome == Finish(None)
    assert not world.tasks
    restarts = sum(command.fields.get("restart", 0) for command in world.all(RecordEvent))
    assert restarts == sum(what not in HARMLESS for what in happenings)


happenings = st.lists(st.sampled_from([*SECONDS_TO_BLAME, *HARMLESS]), max_size=5)


@settings(max_examples=40)
@given(st.integers(2, 12), happenings, st.booleans(), st.randoms(use_true_random=True))
def test_each_fault_is_blamed_once_in_time_and_survived(hosts, happenings, elastic, chance):
    check_faults(hosts, happenings, elastic, chance)


@pytest.mark.parametrize("elastic", [False, True])
def test_with_a_thousand_hosts(elastic):
    chance = random.Random(elastic)
    check_faults(1000, chance.sample([*SECONDS_TO_BLAME, *HARMLESS], 5), elastic, chance)


@given(
    st.lists(
        st.tuples(st.sampled_from([*SECONDS_TO_BLAME, *HARMLESS]), st.floats(0, 8)), max_size=8
    ),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_faults_on_top_of_each_other_leave_no_task_and_no_wait(happenings, stop, chance):
    world = World(4, chance, 2, hang_timeout="10s")
    for number, (what, seconds) in enumerate(happenings):
        if running := [host for host in world.members if host in world.tasks]:
            disturb(world, what, chance.choice(running), number)
        world.run(seconds)
    world.cut, world.unheard, world.apart = set(), set(), []
    error = StoppedError.from_signal(2) if stop else None
    if stop:
        world.run(1)
        world.carry_out(world.supervisor.on_stop(error, world.now))
    world.last_step = world.step + 10
    world.run(60)
    assert (world.outcome, world.tasks) == (Finish(error), {})


def test_restarts_come_back_with_steady_progress():
    world = World(2, random.Random(0), max_restarts=1)
    for seconds in (1, 30, 1):
        world.run(seconds)
        assert not world.outcome
        disturb(world, "dies", "h1", 0)
        world.run(1)
    assert "1 restart did not help" in str(world.outcome.error)


def test_steps_that_are_done_again_give_no_restart_back():
    world = World(2, random.Random(0), max_restarts=1)
    for _ in range(2):
        assert not world.outcome
        world.step = 0
        world.run(40)
        disturb(world, "dies", "h1", 0)
        world.run(1)
    assert "1 restart did not help" in str(world.outcome.error)


def test_one_error_in_two_evaluations_is_no_bug():
    world = World(2, random.Random(0))
    for _ in range(2):
        world.run(2)
        world.fail("h1", place="while evaluating")
        world.break_peers()
    world.run(2)
    assert (world.outcome, world.generation) == (None, 2)


def test_a_detached_run_is_not_stopped_until_its_hosts_have_heard():
    world, stop = World(2, random.Random(0), detached=True), StoppedError.from_signal(15)
    world.unheard = {"h0", "h1"}
    world.run(5)
    world.carry_out(world.supervisor.on_stop(stop, world.now))
    world.run(60)
    assert not world.outcome
    world.unheard = set()
    world.run(5)
    assert (world.outcome, world.tasks) == (Finish(stop), {})


def test_a_host_that_stays_away_is_waited_for_only_so_long():
    world = World(2, random.Random(0), return_timeout="1m")
    world.cut.add("h1")
    world.run(60)
    assert (
        RecordEvent("waiting", {"hosts": ["h1"], "seconds": 60}) in world.log and not world.outcome
    )
    world.run(10)
    assert (world.outcome.error.exit_code, world.outcome.error.host) == (4, "h1")


def test_an_attached_launcher_gives_up_when_its_hosts_have():
    world = World(2, random.Random(0), launcher_timeout="1m")
    world.unheard = {"h0", "h1"}
    world.run(90)
    assert "no host has answered" in world.outcome.error.message
    assert len(world.all(StartGeneration)) == 1


def test_a_kill_for_want_of_memory_is_called_that():
    world = World(2, random.Random(0), max_restarts=0)
    world.end("h1", -9, out_of_memory=True)
    world.run(1)
    assert world.outcome.error.message.startswith("worker:1 on h1 ran out of memory")


def test_an_echo_with_no_cause_names_who_was_silent():
    world = World(2, random.Random(0), max_restarts=0)
    world.fail("h0", echo=True)
    world.run(10)
    assert "nothing was heard from worker:1 on h1" in str(world.outcome.error)


def test_a_survivor_that_blocks_on_its_gpu_is_not_blamed_for_a_lost_host():
    world = World(2, random.Random(0))
    world.run(17)
    world.cut.add("h1")
    world.stuck.add("h0")  # it says that it works, as it is in no call to torch.distributed
    world.run(7)
    [blame] = world.all(ReportFault)
    assert blame.fault.error.message.startswith("h1 is lost")


@pytest.mark.parametrize("seconds_apart", [0, 1, 4])
@pytest.mark.parametrize("how", ["is cut", "reboots"])
def test_two_hosts_that_are_lost_together_are_both_named(how, seconds_apart):
    world = World(4, random.Random(0), fewest=2)
    world.run(17)
    disturb(world, "is cut", "h1", 0)
    world.run(seconds_apart)
    disturb(world, how, "h3", 0)
    world.run(15)
    assert sorted(blame.fault.error.host for blame in world.all(ReportFault)) == ["h1", "h3"]
    assert "h1" not in world.members
