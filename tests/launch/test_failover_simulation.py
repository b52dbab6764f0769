"""Failover between the launcher and the hosts, against a simulated cluster."""

import random

import pytest

from dlctl.launch.failover import quorum
from dlctl.launch.supervisor.commands import Finish
from tests.launch.failover_simulation import LAUNCHER, TICK, World


def seconds_to_next_generation(world):
    began, generation = world.now, world.stepping
    while world.stepping == generation and world.now - began < 60:
        world.run(TICK)
    return world.now - began


def disturb(world):
    rng, hosts = world.rng, list(world.agents)
    standbys = quorum.choose_standbys(world.members[max(world.members)])
    match rng.choice(["split", "split", "cut launcher", "heal", "worker", "crash", "supervisor"]):
        case "split":
            world.sides = {
                place: rng.randrange(rng.choice([2, 2, 3])) for place in [LAUNCHER, *hosts]
            }
        case "cut launcher":
            world.sides[LAUNCHER] = "away"
        case "heal":
            world.sides, world.down = {}, set()
        case "worker":
            if running := [host for host in hosts if world.agents[host].task is not None]:
                world.kill_worker(rng.choice(running))
        case "crash":
            world.crash(rng.choice(standbys))
        case "supervisor":
            world.supervisors.clear()


def run_with_faults(hosts, seed, faults):
    world = World(hosts, random.Random(seed), min_workers=1)
    world.run(2)
    world.loss = 0.15
    for _ in range(faults):
        disturb(world)
        world.run(world.rng.choice([0.25, 1, 4, 8, 25]))
    world.sides, world.down, world.loss = {}, set(), 0
    world.run(60)
    assert len(world.members[world.stepping]) == hosts, "it has grown back"
    world.last_step = world.step + 4
    world.run(10)
    assert world.outcome == Finish(None)
    assert all(agent.task is None for agent in world.agents.values())
    return world


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 7])
def test_whatever_the_faults_one_generation_commits_and_the_run_ends(hosts):
    worlds = [run_with_faults(hosts, seed, 20) for seed in range(8)]
    assert any(world.imported for world in worlds), "the hosts have supervised"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_with_a_hundred_hosts(seed):
    assert run_with_faults(100, seed, 40).imported


def test_without_the_quorum_rule_the_simulation_finds_two_supervisors(monkeypatch):
    monkeypatch.setattr(quorum, "has_quorum", lambda standbys, hosts, is_launcher: bool(hosts))
    with pytest.raises(AssertionError, match=r"two generations|used twice|same epoch"):
        for seed in range(10):
            run_with_faults(3, seed, 20)


@pytest.mark.parametrize("hosts", [3, 100])
def test_with_the_launcher_away_faults_are_survived_in_time(hosts):
    world = World(hosts, random.Random(0), min_workers=2)
    world.run(2)
    world.sides[LAUNCHER] = "away"
    world.run(6)
    world.kill_worker("h1")
    assert seconds_to_next_generation(world) <= 2
    for _ in range(min(hosts - 2, 6)):
        [host] = world.supervisors.keys() - {LAUNCHER}
        world.crash(host)
        assert seconds_to_next_generation(world) <= 20
        world.run(1)


@pytest.mark.parametrize(("has_launcher", "goes_on"), [(True, True), (False, False)])
def test_one_of_two_hosts_goes_on_only_with_the_launcher(has_launcher, goes_on):
    world = World(2, random.Random(0), min_workers=1)
    world.run(20)
    world.sides = {"h1": "away"} | ({} if has_launcher else {LAUNCHER: "asleep"})
    assert (seconds_to_next_generation(world) < 60) == goes_on
