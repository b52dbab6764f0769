"""Simulates a run with several would-be supervisors, each with the real state machine and quorum.

The network may be split in any way, messages of an election or a commit may be lost, and a
supervisor may die between any two of them.
"""

import itertools
from dataclasses import dataclass, field

from dlctl.errors import HostError, TrainingError
from dlctl.launch.failover import quorum
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.state_machine import Supervisor
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.strategy import StrategySettings

TICK, SILENCE, TURN = 0.25, 3, 0.75
LAUNCHER = "launcher"


def hosts_in(standbys):
    return list(dict.fromkeys(itertools.chain(*standbys)))


class Died(Exception):
    """The supervisor's process has ended."""


@dataclass
class Agent:
    vote: dict | None = None
    head: dict | None = None
    last_seen: float = 0
    is_provisioned: bool = True
    task: int | None = None  # its generation
    spool: list = field(default_factory=list)


class World:
    """Holds the hosts, each with one worker, and checks that only one generation ever commits."""

    def __init__(self, hosts, rng, min_workers):
        self.rng, self.min_workers, self.now = rng, min_workers, 0.0
        self.agents = {f"h{number}": Agent() for number in range(hosts)}
        self.sides, self.down, self.loss = {}, set(), 0.0
        self.segments, self.members, self.supervisors = {}, {}, {}
        self.record, self.launcher_term, self.imported = [], 0, {}
        self.step, self.stepping, self.stepped_at, self.last_step = 0, -1, 0.0, None
        self.outcome, self.ids = None, itertools.count()
        vote = {"term": 1, "supervisor": next(self.ids)}
        first = Process(self, LAUNCHER, vote, [], [])
        first.execute(first.machine.start(0))

    def reaches(self, first, second):
        is_up = not {first, second} & self.down
        return is_up and self.sides.get(first) == self.sides.get(second)

    def is_lost(self):
        return self.rng.random() < self.loss

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self._train()
            for place in self.rng.sample([LAUNCHER, *self.agents], len(self.agents) + 1):
                try:
                    if place in self.supervisors:
                        self.supervisors[place].tick()
                    elif not self.outcome and place not in self.down:
                        self._stand(place)
                except Died:
                    self.supervisors.pop(place, None)

    def emit(self, host, type, **fields):
        agent = self.agents[host]
        label = {"task": f"worker:{host[1:]}", "generation": agent.task, "host": host}
        agent.spool.append({"type": type, "offset": len(agent.spool) + 1, **label, **fields})

    def end_task(self, host, code):
        self.emit(host, "exit", code=code)
        self.agents[host].task = None

    def kill_worker(self, host):
        generation = self.agents[host].task
        self.end_task(host, -9)
        error = TrainingError("connection reset").to_record()
        for peer in self.members[generation]:
            if self.agents[peer].task == generation and self.reaches(host, peer):
                fields = {"echo": True, "certain": False, "committed": None, "place": "here"}
                self.emit(peer, "failure", error=error, **fields)
                self.end_task(peer, 1)

    def crash(self, host):
        """The host's disk keeps its vote and its journal."""
        self.down.add(host)
        self.supervisors.pop(host, None)
        self.agents[host].task, self.agents[host].is_provisioned = None, False

    def accept(self, host, vote):
        agent = self.agents[host]
        if agent.vote and agent.vote != vote and vote["term"] <= agent.vote["term"]:
            return False
        agent.vote, agent.last_seen = vote, self.now
        return True

    def _train(self):
        for generation in {agent.task for agent in self.agents.values()} - {None}:
            hosts = self.members[generation]
            if all(self.agents[h].task == generation and self.reaches(h, hosts[0]) for h in hosts):
                assert generation >= self.stepping, "two generations have committed steps"
                self.step, self.stepping, self.stepped_at = self.step + 1, generation, self.now
                for host in hosts if self.last_step and self.step >= self.last_step else ():
                    self.emit(host, "status", activity="finished")
                    self.end_task(host, 0)

    def _stand(self, place):
        """Try to become the supervisor, as the launcher or an agent's own process would."""
        is_launcher, hosts = place == LAUNCHER, list(self.agents)
        if not is_launcher:
            agent = self.agents[place]
            hosts = hosts_in(agent.head["standbys"]) if agent.head else []
            if place not in hosts or not agent.is_provisioned:
                return
            if self.now - agent.last_seen <= SILENCE + TURN * hosts.index(place):
                return
            if newest := quorum.newest_journal(self._poll(place, hosts)):
                hosts = hosts_in([hosts, *newest[1]["standbys"]])

        def can_win(statuses):
            if not is_launcher:
                return quorum.host_can_win(statuses)
            return quorum.has_quorum(self._standbys_needed(statuses), statuses, is_launcher=True)

        polled = self._poll(place, hosts)
        if not can_win({h: s for h, s in polled.items() if is_launcher or not s["is_supervised"]}):
            return
        term = quorum.next_term(polled, self.launcher_term * is_launcher)
        vote = {"term": term, "supervisor": next(self.ids)}
        voters = [host for host in polled if not self.is_lost() and self.accept(host, vote)]
        votes = self._poll(place, voters)
        if not can_win(votes) or self.is_lost():
            return
        head = quorum.newest_journal(votes)[1]
        if is_launcher:
            standbys = self._standbys_needed(votes)
            self._catch_up(head)
            process = Process(self, place, vote, [], standbys)
        else:
            process = Process(self, place, vote, head["segments"], head["standbys"])
        process.take_over()

    def _poll(self, place, hosts):
        return {
            host: {"vote": a.vote, "head": a.head, "is_supervised": self.now - a.last_seen < 2.4}
            for host in hosts
            if self.reaches(place, host) and not self.is_lost()
            if (a := self.agents[host]).is_provisioned or place == LAUNCHER
        }

    def _standbys_needed(self, statuses):
        recorded = []
        for event in self.record:
            if event["type"] in ("generation", "running"):
                recorded = [*recorded, event["standbys"]] if "standbys" in event else recorded[-1:]
        return quorum.standbys_for_launcher(statuses, recorded, self.launcher_term)

    def _catch_up(self, head):
        for term, size in head["segments"][1:] * (quorum.last_term(head) > self.launcher_term):
            self.record += self.segments[term][self.imported.get(term, 0) : size]
            self.imported[term] = max(size, self.imported.get(term, 0))


class Process:
    """One supervisor, which plays the driver for its state machine."""

    def __init__(self, world, place, vote, segments, standbys):
        self.world, self.place, self.vote, self.term = world, place, vote, vote["term"]
        assert self.term not in world.segments, "two supervisors have won the same epoch"
        self.earlier, self.standbys = segments, standbys
        if place == LAUNCHER:
            self.events, world.launcher_term = world.record, self.term
            world.segments[self.term] = list(world.record)
        else:
            self.events = [e for term, size in segments for e in world.segments[term][:size]]
            world.segments[self.term] = []
        self.offsets = {e["host"]: e["offset"] for e in self.events if "offset" in e}
        self.gone = set()
        self.machine = Supervisor(
            {f"worker:{host[1:]}": TaskSlot(host, "worker") for host in world.agents},
            world.min_workers,
            RecoverySettings(max_restarts=999, return_timeout="7d"),
            StrategySettings(),
            last_generation=max((e["generation"] for e in self.events if "tasks" in e), default=-1),
            detached=True,
            is_quorum=self.has_quorum,
            grace_seconds=15 if place == LAUNCHER else 1,
        )
        world.supervisors[place] = self

    def has_quorum(self, hosts):
        return quorum.has_quorum(self.standbys, hosts, is_launcher=self.place == LAUNCHER)

    def take_over(self):
        for host in self.connected():
            self.machine.on_provisioned(host, self.world.now)
        start = max(number for number, event in enumerate(self.events) if "tasks" in event)
        self.execute(self.machine.take_over(self.events[start:], self.world.now))

    def connected(self):
        world = self.world
        hosts = [host for host in world.agents if world.reaches(self.place, host)]
        hosts = [h for h in hosts if world.agents[h].is_provisioned or self.place == LAUNCHER]
        if [host for host in hosts if not world.accept(host, self.vote)]:
            raise Died
        return hosts

    def tick(self):
        world, hosts = self.world, self.connected()
        if self.place != LAUNCHER and not self.has_quorum(hosts):
            raise Died
        for host, agent in world.agents.items():
            is_gone = world.reaches(self.place, host) and not agent.is_provisioned
            if is_gone and host not in self.gone:
                self.gone.add(host)
                self.execute(self.machine.on_agent_lost(HostError("gone", host=host), world.now))
            if host in hosts and agent.is_provisioned:
                self._read(host, agent)
        self.execute(self.machine.on_tick(world.now))
        self._copy_journal()

    def execute(self, batch):
        world = self.world
        for command in batch:
            match command:
                case commands.StartGeneration(number, hosts):
                    self._start(number, hosts)
                case commands.SignalTasks(_, generation) | commands.KillTasks(generation):
                    for host in self.connected():
                        task, only = world.agents[host].task, getattr(command, "host", None)
                        if task is not None and task <= generation and only in (None, host):
                            world.end_task(host, -9)
                case commands.ProbeNetwork(hosts):
                    partitions = [] if set(hosts) <= set(self.connected()) else None
                    self.execute(self.machine.on_probed(hosts, partitions, world.now))
                case commands.ProvisionHost(host) if self.place == LAUNCHER:
                    world.agents[host].is_provisioned = True
                    self.gone.discard(host)
                    self.machine.on_provisioned(host, world.now)
                case commands.RecordEvent(event):
                    self._record(event)
                case commands.FetchResults():
                    self.execute(self.machine.on_results_fetched(None, world.now))
                case commands.Finish():
                    world.outcome = command
                    raise Died

    def _read(self, host, agent):
        world = self.world
        for event in agent.spool[self.offsets.get(host, 0) :]:
            self.offsets[host] = event["offset"]
            self._record(event)
            self.execute(self.machine.on_event(event, world.now))
        waited = world.now - world.stepped_at
        beat = {"task": f"worker:{host[1:]}", "generation": agent.task, "role": "worker"}
        beat |= {"step": world.step, "phase": "step", "longest": TICK, "longest_wait": 0.01}
        beat |= {"still": waited, "waited": waited, "busy": False, "mute": 0, "frozen": 0}
        beats = [beat] if agent.task is not None else []
        self.execute(self.machine.on_heartbeats(host, beats, world.now))

    def _record(self, event):
        self.events.append(event)
        self.world.segments[self.term].append(event)

    def _copy_journal(self):
        """Return the hosts that now have all of it."""
        world, size = self.world, len(self.world.segments[self.term])
        head = {"segments": [*self.earlier, (self.term, size)], "standbys": self.standbys}
        standbys = hosts_in(self.standbys)
        hosts = [host for host in self.connected() if host in standbys and not world.is_lost()]
        for host in hosts:
            world.agents[host].head = head
        return hosts

    def _start(self, number, hosts):
        world, error = self.world, HostError("silent", host=hosts[0])
        ready = {host for host in self.connected() if world.agents[host].is_provisioned}
        if not ready.issuperset(hosts):
            return self.execute(self.machine.on_start_failed(error, world.now))
        for host in (host for host in hosts if world.agents[host].task is not None):
            world.end_task(host, -9)
        event = {"type": "generation", "generation": number, "tasks": [{"host": h} for h in hosts]}
        event["standbys"] = quorum.choose_standbys(hosts)
        self.standbys = quorum.joined(self.standbys, [event["standbys"]])
        world.segments[self.term].append(event)
        is_committed = self.has_quorum(self._copy_journal())
        if world.is_lost():
            raise Died
        if not is_committed:
            return self.execute(self.machine.on_start_failed(error, world.now))
        self.events.append(event)
        assert number > max(world.members, default=-1), "a generation's number was used twice"
        world.members[number], world.stepped_at = hosts, world.now
        for host in hosts:
            world.agents[host].task = number
        if world.is_lost():
            raise Died
        self._record({"type": "running"})
        self.standbys = [event["standbys"]]
        return self.machine.on_started()
