"""The supervisor's I/O loop: it feeds messages to the state machine and runs its commands."""

from __future__ import annotations

import contextlib
import logging
import queue
import shlex
import time
from collections import deque
from collections.abc import Callable

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError
from dlctl.hosts.addresses import unreachable_pairs
from dlctl.hosts.agent_client import ReplacedError
from dlctl.hosts.fleet import Fleet
from dlctl.launch.failover.journal import Journal
from dlctl.launch.failover.quorum import has_quorum
from dlctl.launch.failover.standby_setup import StandbySetup
from dlctl.launch.jobs.base import Job
from dlctl.launch.jobs.run_file import RunFileJob
from dlctl.launch.jobs.script import ScriptJob
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.rejoin import reprovision_until_ready
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.commands import SupervisorCommand
from dlctl.launch.supervisor.membership import GRACE_SECONDS, TaskSlot
from dlctl.launch.supervisor.stack_dump import format_stack_dump, user_line
from dlctl.launch.supervisor.state_machine import Supervisor
from dlctl.protocol import rpc
from dlctl.protocol.events import Event, InboxMessage
from dlctl.records.event_writer import EventWriter
from dlctl.records.paths import display_path
from dlctl.signals import Interrupts
from dlctl.spec.placement.api import resolve_min_workers
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.script import ScriptConfig
from dlctl.spec.run.strategy import StrategySettings

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.03
_NEW_AGENT_SECONDS = 10
"""How long the end of a run waits for hosts that are getting a new agent."""


class Driver:
    """Supervises a run on provisioned hosts, until the run ends or is detached.

    Call `start` or `take_over`, and then `run`. `on_event` sees each event from the fleet's inbox
    before it is recorded, and may amend it. `journal` is None if the run has no failover.
    """

    _grace_seconds: float = GRACE_SECONDS

    def __init__(
        self,
        cluster: PreparedCluster,
        inputs: RunInputs | None,
        fleet: Fleet,
        writer: EventWriter,
        interrupts: Interrupts,
        on_event: Callable[[Event], None] = lambda event: None,
        journal: Journal | None = None,
    ) -> None:
        self.standby_setup = StandbySetup(cluster, fleet, journal) if journal and inputs else None
        self._journal = journal
        self._cluster, self._inputs, self._fleet = cluster, inputs, fleet
        self._writer, self._interrupts, self._on_event = writer, interrupts, on_event
        interrupts.stop_request = writer.folder.stop_request
        self._supervisor = self._make_supervisor()
        self._job: Job = (
            RunFileJob(cluster.config, cluster, fleet, writer, journal)
            if isinstance(cluster.config, RunConfig)
            else ScriptJob(cluster.config, cluster, fleet, writer, journal)
        )
        self._provisioning: set[str] = set()
        self._agents_gone: list[HostError] | None = [] if writer.state.finished else None
        """Hosts whose agents ended with the run. Fetching results needs no provisioning."""
        self._commands: deque[SupervisorCommand] = deque()
        self._now = self._last_tick = 0.0
        """The supervisor's clock, which stands still while this process is not running."""
        self._last_poll = time.monotonic()
        for host in fleet.hosts.values():
            host.set_silence_timeout(cluster.config.recovery.host_timeout)

    def start(self) -> None:
        """Begin a launch with a new generation."""
        self._commands += self._supervisor.start(self._now)

    def take_over(self) -> None:
        """Adopt the generation that an earlier supervisor started."""
        for host in self._fleet.reachable():
            self._supervisor.on_provisioned(host.name, self._now)
        events = self._writer.history.last_generation
        self._commands += self._supervisor.take_over(events, self._now)
        self._job.set_training(True)
        # Take a pending stop first, or tasks that have already ended would count as a fault.
        if stop := self._stop_request():
            self._commands += self._supervisor.on_stop(stop, self._now)

    def commit_journal(self) -> None:
        """Wait until the standby hosts know all that has been recorded, if they can be reached."""
        if self._journal:
            with contextlib.suppress(HostError):
                self._journal.commit()

    def run(self, until: Callable[[], bool] = lambda: False) -> bool:
        """Return true once the run has succeeded, or false as soon as `until` holds.

        If the run fails or is stopped, this fetches its last checkpoint and raises the cause.
        """
        with contextlib.closing(self._job):
            while not (self._commands and isinstance(self._commands[0], commands.Finish)):
                if self._commands:
                    self._execute(self._commands.popleft())
                elif until():
                    return False
                else:
                    self._poll()
        finish = self._commands[0]
        assert isinstance(finish, commands.Finish)
        logger.info("the run is ending: %s", finish.error.message if finish.error else "success")
        self._end(finish.error)
        if error := finish.error or self._job.unfetched_error:
            raise error
        return True

    # From the hosts to the state machine

    def _poll(self) -> None:
        """Handle at most one message, advance the clock, and tick if that is due."""
        with contextlib.suppress(queue.Empty):
            message = self._fleet.inbox.get(timeout=_TICK_SECONDS)
            self._commands += self._handle(message)
        # Cap the advance, so that a laptop's sleep does not make every host time out.
        before, self._last_poll = self._last_poll, time.monotonic()
        self._now += min(self._last_poll - before, 3 * _TICK_SECONDS)
        if self._commands or self._now - self._last_tick < _TICK_SECONDS:
            return
        self._last_tick = self._now
        self._fleet.raise_if_replaced()
        if stop := self._stop_request():
            self._commands += self._supervisor.on_stop(stop, self._now)
        self._commands += self._supervisor.on_tick(self._now)
        self._job.on_tick(self._now)
        if self._journal:
            self._journal.on_tick()

    def _handle(self, message: InboxMessage | HostError) -> list[SupervisorCommand]:
        supervisor, now = self._supervisor, self._now
        if isinstance(message, ReplacedError):
            self._fleet.leave_agents_running()
            raise message
        if isinstance(message, HostError):
            if self._agents_gone is not None:
                self._agents_gone.append(message)
                return []
            logger.info("%s has lost its agent: %s", message.host, message.message)
            return supervisor.on_agent_lost(message, now)
        if message["type"] == "pulses":
            return supervisor.on_heartbeats(message["host"], message["pulses"], now)
        if message["type"] == "probed":
            return supervisor.on_probed(message["hosts"], message["partitions"], now)
        if message["type"] == "equipped":
            self._provisioning.discard(message["host"])
            supervisor.on_provisioned(message["host"], now)
        self._record(message)
        return supervisor.on_event(message, now)

    def _record(self, event: Event) -> None:
        self._on_event(event)
        self._writer.write(event)
        self._job.on_event(event)

    # From the state machine to the hosts

    def _execute(self, command: SupervisorCommand) -> None:
        match command:
            case commands.StartGeneration():
                self._start_generation(command)
            case commands.SignalTasks(task_command, generation):
                task_command = self._job.command_for(task_command, self._interrupts.error)
                logger.info("sending `%s` to the tasks of generation %d", task_command, generation)
                for host in self._fleet.reachable():
                    host.client.call_async(rpc.SignalTasks(command=task_command, up_to=generation))
            case commands.KillTasks(generation, tasks, name):
                which, where = ", ".join(tasks or ["the tasks"]), name or "all hosts"
                logger.info("killing %s of generation %d on %s", which, generation, where)
                for host in [self._fleet.hosts[name]] if name else self._fleet.reachable():
                    host.client.call_async(rpc.KillTasks(up_to=generation, names=tasks))
            case commands.ProbeNetwork(names):
                run_in_thread(self._probe_network, names)
            case commands.ProvisionHost(name):
                self._provision(name)
            case commands.ReportFault():
                self._report_fault(command)
            case commands.WarnOfStall(error):
                self._add_stack(error)
                run = shlex.quote(display_path(self._writer.folder.path))
                text = f"{error.message}; {error.hints[0]}. `dlctl stacks {run}` shows every rank"
                self._writer.write({"type": "warning", "text": text})
            case commands.RecordEvent(event):
                if event["type"] == "regrouping":
                    self._job.set_training(False)
                self._writer.write(event)
            case commands.FetchResults():
                self._fetch_results()

    def _start_generation(self, command: commands.StartGeneration) -> None:
        logger.info("starting generation %d on %s", command.number, ", ".join(command.hosts))
        try:
            self._job.start_generation(command.number, command.hosts, command.not_after)
        except DlctlError as error:
            if isinstance(error, StoppedError) and error is not self._interrupts.error:
                raise  # a second signal, which stops at once
            self._fleet.raise_if_replaced()
            logger.info("generation %d did not start: %s", command.number, error.message)
            self._commands += self._supervisor.on_start_failed(error, self._now)
        else:
            self._writer.write({"type": "running"})
            self._supervisor.on_started()

    def _probe_network(self, names: tuple[str, ...]) -> None:
        addresses = {self._fleet.hosts[name]: self._cluster.addresses[name] for name in names}
        partitions = None
        with contextlib.suppress(HostError):
            partitions = unreachable_pairs(addresses)
        logger.debug("probed the links between %d hosts; broken: %s", len(names), partitions)
        self._fleet.inbox.put({"type": "probed", "hosts": names, "partitions": partitions})

    def _provision(self, name: str) -> None:
        self._provisioning.add(name)
        assert self._inputs
        recorded = self._writer.state.hosts.get(name)
        run_in_thread(
            reprovision_until_ready,
            self._fleet.hosts[name],
            self._inputs,
            self._cluster.placement(),
            recorded["torch"] if recorded else None,
            self._fleet,
            self._fleet.inbox.put,
            self.standby_setup.set_up if self.standby_setup else None,
        )

    def _report_fault(self, command: commands.ReportFault) -> None:
        fault, error = command.fault, command.fault.error
        logger.info("fault: %s", error.message)
        if fault.is_hang and error.task:
            self._add_stack(error)
        self._writer.write(
            {
                "type": "fault",
                "error": error.to_record(),
                "not_after": fault.not_after,
                "is_hang": fault.is_hang,
                "goes_on": command.continues,
            }
        )

    def _add_stack(self, error: DlctlError) -> None:
        """Add the stack of the error's task. A script's message also gets the user's line."""
        assert error.host and error.task
        with contextlib.suppress(HostError):
            dump = self._fleet.hosts[error.host].client.call(rpc.DumpStack(task=error.task))
            error.traceback = format_stack_dump(dump)
            if self._writer.state.script and (line := user_line(dump)):
                task = f"{error.task} on {error.host}"
                error.message = error.message.replace(task, f"{task}, at {line},", 1)

    def _fetch_results(self) -> None:
        error = None
        try:
            self._job.fetch_results()
        except StoppedError:
            raise
        except DlctlError as failure:
            self._fleet.raise_if_replaced()
            error = failure
        self._commands += self._supervisor.on_results_fetched(error, self._now)
        if isinstance(error, HostError):  # the run restarts, so it needs its hosts after all
            gone, self._agents_gone = self._agents_gone or [], None
            self._commands += [command for each in gone for command in self._handle(each)]

    def _end(self, error: DlctlError | None) -> None:
        if isinstance(error, HostError) and self._hosts_may_go_on():
            self._fleet.raise_if_replaced()
            self._fleet.leave_agents_running()
            raise left_running(error, self._writer)
        if self._writer.state.tasks:
            self._fetch_artifacts()

    def _hosts_may_go_on(self) -> bool:
        """Return whether the hosts that do not answer could elect a supervisor, and train."""
        state, fleet = self._writer.state, self._fleet
        has_limit = self._cluster.config.recovery.launcher_timeout != "auto" and not state.detached
        silent = [host.name for host in fleet.hosts.values() if not host.is_reachable]
        if has_limit or state.finished or not state.standbys:
            return False
        could_elect = has_quorum(state.standbys[-1:], silent, is_launcher=False)
        return could_elect and self._supervisor.could_train_on(silent)

    def _fetch_artifacts(self) -> None:
        """Fetch the last checkpoint, outputs and events, before the hosts delete their copies."""
        fleet, deadline = self._fleet, time.monotonic() + _NEW_AGENT_SECONDS
        # A host whose agent has exited still has its checkpoints.
        while time.monotonic() < deadline and not all(
            fleet.hosts[name].is_reachable for name in self._provisioning
        ):
            time.sleep(_TICK_SECONDS)
        safe_to_delete = self._job.fetch_artifacts()
        if self._journal and not self._journal.confirm():
            self._writer.write({"type": "left_running"})
        self._record_last_events()
        for name in (host.name for host in fleet.hosts.values() if not host.is_reachable):
            text = f"{name} cannot be reached; once it can, `dlctl clean` ends what is left there"
            self._writer.write({"type": "warning", "text": text})
        fleet.safe_to_delete = safe_to_delete

    def _record_last_events(self) -> None:
        for message in self._fleet.drain_messages():
            if isinstance(message, HostError):
                continue
            if message["type"] == "pulses" or message["type"] == "probed":
                continue
            self._writer.write(message)

    # What a supervisor on a host does differently

    def _stop_request(self) -> StoppedError | None:
        return self._interrupts.error

    def _recovery_settings(self) -> RecoverySettings:
        return self._cluster.config.recovery

    def _make_supervisor(self) -> Supervisor:
        cluster, config, state = self._cluster, self._cluster.config, self._writer.state
        is_script = isinstance(config, ScriptConfig)
        # A script's ps tasks serve until they are killed, as TensorFlow's do.
        slots = {
            str(task.name): TaskSlot(task.host, task.role, not (is_script and task.role == "ps"))
            for task in cluster.placement().tasks
        }
        return Supervisor(
            slots,
            resolve_min_workers(config, cluster.resources),
            self._recovery_settings(),
            config.strategy if isinstance(config, RunConfig) else StrategySettings(),
            last_generation=state.generation,
            detached=state.detached,
            min_workers_to_fit=state.min_workers_to_fit,
            is_quorum=self._journal.has_quorum if self._journal else lambda hosts: True,
            grace_seconds=self._grace_seconds,
        )


def left_running(error: DlctlError, writer: EventWriter) -> ReplacedError:
    """Record that the launcher gives up on a run that its hosts may carry on. Return the error."""
    writer.write({"type": "left_running"})
    writer.write({"type": "warning", "text": f"the launcher gave up: {error.message}"})
    run = shlex.quote(display_path(writer.folder.path))
    hints = [
        f"the hosts may be going on with the run; once they answer: dlctl attach {run}",
        f"if they are down for good: dlctl train --resume {run} --hosts OTHERS",
    ]
    return ReplacedError(error.message, *error.hints, *hints, host=error.host)
