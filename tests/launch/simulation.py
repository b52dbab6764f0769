"""Hosts that train in lockstep, for the supervisor to be tested with no process or clock."""

from dlctl.errors import HostError, TrainingError
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.state_machine import Supervisor
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.strategy import StrategySettings

TICK = 0.25


class World:
    """Each host has one worker, and a step takes a tick."""

    def __init__(self, hosts, chance, fewest=None, detached=False, **recovery):
        self.hosts, self.chance = [f"h{number}" for number in range(hosts)], chance
        self.fewest = fewest or hosts
        seats = {self.task(host): TaskSlot(host, "worker") for host in self.hosts}
        settings = RecoverySettings(**{"max_restarts": 99, **recovery})
        self.supervisor = Supervisor(
            seats, self.fewest, settings, StrategySettings(), detached=detached
        )
        self.now = self.moved = self.began = 0.0
        self.step, self.last_step, self.generation, self.members = 0, None, -1, ()
        self.tasks = {}  # the generation of each host's live task
        self.unheard, self.cut, self.rebooted, self.apart = set(), set(), set(), []
        self.frozen, self.stuck = {}, set()
        self.spooled = {host: [] for host in self.hosts}
        self.log, self.outcome = [], None
        self.carry_out(self.supervisor.start(self.now))

    def task(self, host):
        return f"worker:{host[1:]}"

    def all(self, kind):
        return [command for command in self.log if isinstance(command, kind)]

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            if not self.outcome:
                self._tick()

    def say(self, host, type, **fields):
        label = {"task": self.task(host), "generation": self.tasks[host]}
        self.spooled[host].append({"type": type, **label, **fields})

    def end(self, host, code, **fields):
        self.say(host, "exit", code=code, **fields)
        del self.tasks[host]
        self.frozen.pop(host, None)
        self.stuck.discard(host)

    def fail(self, host, message="ValueError: the cause", echo=False, place=None):
        facts = {"echo": echo, "certain": False, "committed": [self.generation, self.step, 0]}
        error = TrainingError(message).to_record()
        self.say(host, "failure", error=error, place=place or f"at step {self.step + 1}", **facts)
        self.say(host, "saving")
        self.end(host, 1)

    def break_peers(self):
        for host in [host for host in self.tasks if host not in self.cut]:
            self.fail(host, "RuntimeError: connection reset", echo=True)

    def reboot(self, host):
        self.tasks.pop(host, None)
        self.spooled[host] = []
        self.rebooted.add(host)

    def reaches(self, host):
        return host not in self.unheard and host not in self.cut

    def carry_out(self, orders):
        for command in orders:
            self.log.append(command)
            match command:
                case commands.StartGeneration(number, hosts):
                    self._start(number, hosts)
                case commands.SignalTasks(_, generation):
                    for host in self._reached(generation):
                        if host not in self.frozen and host not in self.stuck:
                            self.say(host, "saving")
                            self.end(host, 0)
                case commands.KillTasks(generation, tasks, only):
                    for host in self._reached(generation):
                        if only in (None, host) and (not tasks or self.task(host) in tasks):
                            self.end(host, -9)
                case commands.ProbeNetwork(hosts):
                    apart = self.apart if all(map(self.reaches, hosts)) else None
                    self.carry_out(self.supervisor.on_probed(hosts, apart, self.now))
                case commands.ProvisionHost(host):
                    self.supervisor.on_provisioned(host, self.now)
                case commands.FetchResults():
                    self.carry_out(self.supervisor.on_results_fetched(None, self.now))
                case commands.Finish():
                    assert not self.outcome
                    self.outcome = command

    def _reached(self, generation):
        return [h for h, own in self.tasks.items() if own <= generation and self.reaches(h)]

    def _start(self, number, hosts):
        assert number > self.generation and len(hosts) >= self.fewest
        self.generation = number
        if lost := next((host for host in hosts if not self.reaches(host)), None):
            error = HostError("silent", host=lost)
            return self.carry_out(self.supervisor.on_start_failed(error, self.now))
        self.members, self.moved, self.began = hosts, self.now, self.now
        self.tasks |= dict.fromkeys(hosts, number)
        return self.supervisor.on_started()

    def _tick(self):
        self.now += TICK
        members = set(self.members)
        hindered = members & (self.cut | self.stuck | self.frozen.keys())
        is_split = any(members.issuperset(pair) for pair in self.apart)
        if (
            not hindered
            and not is_split
            and all(self.tasks.get(h) == self.generation for h in members)
        ):
            self.step, self.moved = self.step + 1, self.now
            for host in self.members if self.last_step and self.step >= self.last_step else ():
                self.say(host, "status", activity="finished")
                self.end(host, 0)
        for host in self.chance.sample(self.hosts, len(self.hosts)):
            if self.reaches(host):
                self._hear(host)
        self.carry_out(self.supervisor.on_tick(self.now))

    def _hear(self, host):
        if host in self.rebooted:
            self.rebooted.remove(host)
            self.carry_out(self.supervisor.on_agent_lost(HostError("gone", host=host), self.now))
        events, self.spooled[host] = self.spooled[host], []
        for event in events:
            self.carry_out(self.supervisor.on_event(event, self.now))
        pulses = [self._pulse(host)] if host in self.tasks else []
        self.carry_out(self.supervisor.on_heartbeats(host, pulses, self.now))

    def _pulse(self, host):
        still, frozen = self.now - self.moved, self.now - self.frozen.get(host, self.now)
        return {
            "task": self.task(host),
            "generation": self.tasks[host],
            "role": "worker",
            "step": self.step,
            "phase": "step",
            "longest": TICK,
            "longest_wait": 0.01,
            "still": still,
            "waited": 0 if host in self.stuck else still,
            "busy": False,
            "mute": frozen,
            "frozen": frozen,
        }
