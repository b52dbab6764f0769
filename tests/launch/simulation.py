"""Simulates hosts that train in lockstep, to test the supervisor without processes or a clock."""

from dlctl.errors import HostError, TrainingError
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.state_machine import Supervisor
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.strategy import StrategySettings

TICK = 0.25


class SimulatedCluster:
    """Plays the driver and the hosts. Each host has one worker, and a step takes one tick.

    An `unreachable` host is cut off from the launcher only, and an `isolated` one from its peers
    too.
    """

    def __init__(self, hosts, rng, min_workers=None, detached=False, **recovery):
        self.hosts, self.rng = [f"h{number}" for number in range(hosts)], rng
        self.min_workers = min_workers or hosts
        slots = {self.task(host): TaskSlot(host, "worker") for host in self.hosts}
        settings = RecoverySettings(**{"max_restarts": 99, **recovery})
        self.supervisor = Supervisor(
            slots, self.min_workers, settings, StrategySettings(), detached=detached
        )
        self.now = self.last_step_time = 0.0
        self.step, self.last_step, self.generation, self.members = 0, None, -1, ()
        self.tasks = {}  # the generation of each host's live task
        self.unreachable, self.isolated, self.rebooted, self.partitions = set(), set(), set(), []
        self.frozen, self.stuck = {}, set()
        self.spooled = {host: [] for host in self.hosts}
        self.log, self.outcome = [], None
        self.execute(self.supervisor.start(self.now))

    def task(self, host):
        return f"worker:{host[1:]}"

    def all(self, kind):
        return [command for command in self.log if isinstance(command, kind)]

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            if not self.outcome:
                self._tick()

    def emit(self, host, type, **fields):
        label = {"task": self.task(host), "generation": self.tasks[host]}
        self.spooled[host].append({"type": type, **label, **fields})

    def end(self, host, code, **fields):
        self.emit(host, "exit", code=code, **fields)
        del self.tasks[host]
        self.frozen.pop(host, None)
        self.stuck.discard(host)

    def fail(self, host, message="ValueError: the cause", secondary=False, place=None):
        fields = {"echo": secondary, "certain": False, "committed": [self.generation, self.step, 0]}
        error = TrainingError(message).to_record()
        self.emit(host, "failure", error=error, place=place or f"at step {self.step + 1}", **fields)
        self.emit(host, "saving")
        self.end(host, 1)

    def break_peers(self):
        for host in [host for host in self.tasks if host not in self.isolated]:
            self.fail(host, "RuntimeError: connection reset", secondary=True)

    def reboot(self, host):
        self.tasks.pop(host, None)
        self.spooled[host] = []
        self.rebooted.add(host)

    def reaches(self, host):
        return host not in self.unreachable and host not in self.isolated

    def execute(self, batch):
        for command in batch:
            self.log.append(command)
            match command:
                case commands.StartGeneration(number, hosts):
                    self._start(number, hosts)
                case commands.SignalTasks(_, generation):
                    for host in self._reachable_tasks(generation):
                        if host not in self.frozen and host not in self.stuck:
                            self.emit(host, "saving")
                            self.end(host, 0)
                case commands.KillTasks(generation, tasks, only_host):
                    for host in self._reachable_tasks(generation):
                        if only_host in (None, host) and (not tasks or self.task(host) in tasks):
                            self.end(host, -9)
                case commands.ProbeNetwork(hosts):
                    partitions = self.partitions if all(map(self.reaches, hosts)) else None
                    self.execute(self.supervisor.on_probed(hosts, partitions, self.now))
                case commands.ProvisionHost(host):
                    self.supervisor.on_provisioned(host, self.now)
                case commands.FetchResults():
                    self.execute(self.supervisor.on_results_fetched(None, self.now))
                case commands.Finish():
                    assert not self.outcome
                    self.outcome = command

    def _reachable_tasks(self, generation):
        return [
            h
            for h, task_generation in self.tasks.items()
            if task_generation <= generation and self.reaches(h)
        ]

    def _start(self, number, hosts):
        assert number > self.generation and len(hosts) >= self.min_workers
        self.generation = number
        if lost := next((host for host in hosts if not self.reaches(host)), None):
            error = HostError("silent", host=lost)
            return self.execute(self.supervisor.on_start_failed(error, self.now))
        self.members, self.last_step_time = hosts, self.now
        self.tasks |= dict.fromkeys(hosts, number)
        return self.supervisor.on_started()

    def _tick(self):
        self.now += TICK
        members = set(self.members)
        blocked = members & (self.isolated | self.stuck | self.frozen.keys())
        is_split = any(members.issuperset(pair) for pair in self.partitions)
        if (
            not blocked
            and not is_split
            and all(self.tasks.get(h) == self.generation for h in members)
        ):
            self.step, self.last_step_time = self.step + 1, self.now
            for host in self.members if self.last_step and self.step >= self.last_step else ():
                self.emit(host, "status", activity="finished")
                self.end(host, 0)
        for host in self.rng.sample(self.hosts, len(self.hosts)):
            if self.reaches(host):
                self._deliver(host)
        self.execute(self.supervisor.on_tick(self.now))

    def _deliver(self, host):
        if host in self.rebooted:
            self.rebooted.remove(host)
            self.execute(self.supervisor.on_agent_lost(HostError("gone", host=host), self.now))
        events, self.spooled[host] = self.spooled[host], []
        for event in events:
            self.execute(self.supervisor.on_event(event, self.now))
        heartbeats = [self._heartbeat(host)] if host in self.tasks else []
        self.execute(self.supervisor.on_heartbeats(host, heartbeats, self.now))

    def _heartbeat(self, host):
        still, frozen = self.now - self.last_step_time, self.now - self.frozen.get(host, self.now)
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
