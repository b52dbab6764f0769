"""Feeds the supervisor what the hosts say, and carries out its commands."""

from __future__ import annotations

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError
from dlctl.hosts.addresses import unreachable_pairs
from dlctl.hosts.agent_client import ReplacedError
from dlctl.hosts.fleet import Fleet
from dlctl.launch.jobs.base import Job
from dlctl.launch.jobs.run_file import RunFileJob
from dlctl.launch.jobs.script import ScriptJob
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_provisioner import RunProvisioner
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.commands import SupervisorCommand
from dlctl.launch.supervisor.stack_dump import format_stack_dump
from dlctl.protocol.frames import JsonObject
from dlctl.records.event_writer import EventWriter
from dlctl.records.state import Event
from dlctl.signals import Interrupts
from dlctl.spec.run.config import RunConfig

_TICK_SECONDS = 0.03
_RETURN_SECONDS = 10


class Driver:
    """`on_event` sees each of the tasks' events before it is recorded."""

    def __init__(
        self,
        site: PreparedCluster,
        supplies: RunProvisioner,
        fleet: Fleet,
        recorder: EventWriter,
        interrupts: Interrupts,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self._site, self._supplies, self._fleet = site, supplies, fleet
        self._recorder, self._interrupts, self._on_event = recorder, interrupts, on_event
        interrupts.stop_request = recorder.folder.stop_request
        self._supervisor = site.make_supervisor(recorder.state)
        self._tell = fleet.inbox.put
        self._program: Job = (
            RunFileJob(site.config, site, fleet, recorder)
            if isinstance(site.config, RunConfig)
            else ScriptJob(site.config, site, fleet, recorder)
        )
        self._equipping: set[str] = set()
        self._commands: deque[SupervisorCommand] = deque()
        self._now = self._ticked = 0.0
        self._looked = time.monotonic()
        for host in fleet.hosts.values():
            host.set_silence_timeout(site.config.recovery.host_timeout)

    def start(self) -> None:
        self._commands += self._supervisor.start(self._now)

    def take_over(self) -> None:
        self._commands += self._supervisor.take_over(
            self._recorder.last_generation_events, self._now
        )
        self._program.settle(True)
        if stop := self._interrupts.error:  # or tasks that have ended would count as a fault
            self._commands += self._supervisor.on_stop(stop, self._now)

    def run(self, until: Callable[[], bool] = lambda: False) -> bool:
        """Returns true once the run has succeeded, and false if `until` came first.

        Otherwise it raises why the run ended. Its last checkpoint is fetched either way.
        """
        with contextlib.closing(self._program):
            while not (self._commands and isinstance(self._commands[0], commands.Finish)):
                if self._commands:
                    self._carry_out(self._commands.popleft())
                elif until():
                    return False
                else:
                    self._listen()
        finish = self._commands[0]
        assert isinstance(finish, commands.Finish)
        if self._recorder.state.tasks:
            self._bring_home()
        if error := finish.error or self._program.unfetched:
            raise error
        return True

    def _carry_out(self, command: SupervisorCommand) -> None:
        hosts = self._fleet.hosts
        match command:
            case commands.StartGeneration():
                self._start(command)
            case commands.SignalTasks(word, generation):
                for host in self._fleet.reachable():
                    host.client.call_async("tell_tasks", word=word, up_to=generation)
            case commands.KillTasks(generation, tasks, name):
                for host in [hosts[name]] if name else self._fleet.reachable():
                    host.client.call_async("kill_tasks", up_to=generation, names=tasks)
            case commands.ProbeNetwork(names):
                run_in_thread(self._probe, names)
            case commands.ProvisionHost(name):
                self._equipping.add(name)
                placement, equip = self._site.placement(), self._supplies.reprovision_until_ready
                torch = self._recorder.state.hosts.get(name, {}).get("torch")
                run_in_thread(equip, hosts[name], placement, torch, self._fleet, self._tell)
            case commands.ReportFault():
                self._blame(command)
            case commands.RecordEvent(type, fields):
                if type == "regrouping":
                    self._program.settle(False)
                self._recorder.record(type, **fields)
            case commands.FetchResults():
                self._collect()

    def _start(self, command: commands.StartGeneration) -> None:
        try:
            self._program.start(command)
        except DlctlError as error:
            if isinstance(error, StoppedError) and error is not self._interrupts.error:
                raise  # a second signal
            self._commands += self._supervisor.on_start_failed(error, self._now)
        else:
            self._recorder.record("running")
            self._supervisor.on_started()

    def _probe(self, names: tuple[str, ...]) -> None:
        apart = None
        with contextlib.suppress(HostError):
            apart = unreachable_pairs(
                {self._fleet.hosts[n]: self._site.addresses[n] for n in names}
            )
        self._tell({"type": "probed", "hosts": names, "apart": apart})

    def _blame(self, command: commands.ReportFault) -> None:
        fault, error = command.fault, command.fault.error
        if fault.is_hang and error.host and error.task:
            with contextlib.suppress(HostError):
                dump = self._fleet.hosts[error.host].client.call("stack_of", task=error.task)
                error.traceback = format_stack_dump(dump)
                self._recorder.log(error.task, error.traceback or "")
        facts = {"not_after": fault.not_after, "is_hang": fault.is_hang, "goes_on": command.goes_on}
        self._recorder.record("fault", error=error.to_record(), **facts)

    def _collect(self) -> None:
        error = None
        try:
            self._program.collect()
        except DlctlError as failure:
            if isinstance(failure, StoppedError):
                raise
            error = failure
        self._commands += self._supervisor.on_results_fetched(error, self._now)

    def _bring_home(self) -> None:
        """Also after a failure or a first signal: the hosts' copies go with the run."""
        recorder = self._recorder
        deadline = time.monotonic() + _RETURN_SECONDS
        # A host whose agent had ended still has its checkpoints, and is getting a new one.
        while time.monotonic() < deadline and not all(
            self._fleet.hosts[name].is_reachable for name in self._equipping
        ):
            time.sleep(_TICK_SECONDS)
        emptied = self._program.bring_home()
        for news in self._fleet.drain_messages():
            if isinstance(news, dict) and news["type"] not in ("pulses", "probed"):
                recorder.write(news)
        for host in (host for host in self._fleet.hosts.values() if not host.is_reachable):
            text = (
                f"{host.name} cannot be reached; once it can, `dlctl clean` ends what is left there"
            )
            recorder.record("warning", text=text)
        self._fleet.safe_to_delete = emptied

    def _listen(self) -> None:
        with contextlib.suppress(queue.Empty):
            news = self._fleet.inbox.get(timeout=_TICK_SECONDS)
            self._commands += self._take(news)
        # Time in which this process did not run, as a laptop's sleep, counts against no host.
        before, self._looked = self._looked, time.monotonic()
        self._now += min(self._looked - before, 3 * _TICK_SECONDS)
        if self._commands or self._now - self._ticked < _TICK_SECONDS:
            return
        self._ticked = self._now
        if stop := self._interrupts.error:
            self._commands += self._supervisor.on_stop(stop, self._now)
        self._commands += self._supervisor.on_tick(self._now)
        self._program.tick(self._now)

    def _take(self, news: JsonObject | HostError) -> list[SupervisorCommand]:
        supervisor, now = self._supervisor, self._now
        if isinstance(news, ReplacedError):
            self._fleet.leave_agents_running()
            raise news
        if isinstance(news, HostError):
            return supervisor.on_agent_lost(news, now)
        match news["type"]:
            case "pulses":
                return supervisor.on_heartbeats(news["host"], news["pulses"], now)
            case "probed":
                return supervisor.on_probed(news["hosts"], news["apart"], now)
            case "equipped":
                self._equipping.discard(news["host"])
                supervisor.on_provisioned(news["host"], now)
        self._on_event(news)
        if news["type"] == "failure" and not (news["echo"] or news.get("is_script")):
            error = news["error"]
            self._recorder.log(news["task"], error["traceback"] or f"{error['message']}\n")
        self._recorder.write(news)
        self._program.note(news)
        return supervisor.on_event(news, now)
