"""The supervisor's state machine, which takes a run from one generation of tasks to the next.

There is one recovery path, whatever ends a generation: its tasks save a checkpoint, all of them
are killed, and a new generation resumes from the newest complete checkpoint.

    WAITING -> RUNNING -> (PAUSING ->) SAVING -> KILLING -> WAITING -> ...
       |          '-> FETCHING -> ENDED
       '-> ENDED
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto

from dlctl.errors import DlctlError, HostError, error_from_record
from dlctl.launch.supervisor.commands import (
    FetchResults,
    Finish,
    KillTasks,
    ProbeNetwork,
    ProvisionHost,
    RecordEvent,
    ReportFault,
    SignalTasks,
    StartGeneration,
    SupervisorCommand,
    WarnOfStall,
)
from dlctl.launch.supervisor.failure_detector import FailureDetector, Fault
from dlctl.launch.supervisor.membership import GRACE_SECONDS, Membership, TaskSlot
from dlctl.launch.supervisor.restart_policy import RestartBudget
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.events import Event, RestartReason, WaitingEvent, is_task_event
from dlctl.protocol.task_context import (
    DETACHED_TIMEOUT_SECONDS,
    HALT_ACK_SECONDS,
    SAVE_TIMEOUT_SECONDS,
)
from dlctl.protocol.task_events import Heartbeat
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.strategy import StrategySettings
from dlctl.spec.units import format_duration

EXIT_SECONDS = 3.0
"""How long tasks get to exit, once all have finished or been killed."""
_STEP_SECONDS, _ROUND_SECONDS = 2.0, 60.0
"""How long workers get to reach a sync point: the end of a step, or of an averaging round."""
_HEARTBEAT_SECONDS = 0.6
"""Long enough for a fresh heartbeat to arrive from every task."""
_RETRY_SECONDS = 1.0
_HANG_BACKOFF = 4
"""After each hang, the next generation's tasks get this many times longer."""


class Phase(Enum):
    """The states of the supervisor."""

    WAITING = auto()
    """No generation is running. One starts as soon as enough hosts are alive."""
    RUNNING = auto()
    PAUSING = auto()
    """The workers have been asked to save together, at their next sync point."""
    SAVING = auto()
    """Each task has been told to save its last committed step and exit."""
    KILLING = auto()
    FETCHING = auto()
    """The tasks have finished, and their results are being fetched."""
    ENDED = auto()


class Supervisor:
    """Decides when a run's tasks start, save, restart and stop.

    Each `on_` method takes something that has happened, with the time, and returns the commands
    that follow from it. The driver calls `on_tick` many times a second.
    """

    def __init__(
        self,
        slots: Mapping[str, TaskSlot],
        min_workers: int,
        settings: RecoverySettings,
        strategy: StrategySettings,
        *,
        last_generation: int = -1,
        detached: bool = False,
        min_workers_to_fit: int = 1,
        is_quorum: Callable[[Collection[str]], bool] = lambda hosts: True,
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        self.phase, self.generation = Phase.WAITING, last_generation
        self._settings, self._strategy, self._detached = settings, strategy, detached
        needed = max(min_workers, min_workers_to_fit)
        self._membership = Membership(
            slots, needed, settings.host_timeout, grace_seconds, is_quorum
        )
        self._why_cannot_shrink = None
        if min_workers_to_fit > min_workers:
            fewest = f"fewer than {min_workers_to_fit} workers"
            self._why_cannot_shrink = f"the sharded model would not fit in the memory of {fewest}"
        self._restarts = RestartBudget(settings.max_restarts)
        self._timeout_multiplier = 1.0
        self._phase_began = self._next_start = self._next_probe = 0.0
        self._has_started_tasks = self._has_recorded_waiting = self._has_sent_pause = False
        self._waiting_since: float | None = None
        self._offline_since: float | None = None
        self._probed_hosts: tuple[str, ...] = ()
        """The hosts whose links have been checked since the last fault or start."""
        self._reported_lost: set[str] = set()
        """The hosts that have been reported as lost since a generation last started."""
        self._not_after: CheckpointId | None = None
        self._cause: DlctlError | None = None
        """Why the last generation ended. It becomes the run's error if none follows."""
        self._is_ending = False
        self._finished_at: float | None = None
        self._watch_generation(())

    def could_train_on(self, hosts: Collection[str]) -> bool:
        return self._membership.is_enough(hosts)

    def start(self, now: float) -> list[SupervisorCommand]:
        """Begin a launch whose hosts have all just been provisioned."""
        for host in self._membership.hosts:
            self._membership.note_heartbeat(host, now)
        self._membership.end_grace_period()
        return self.on_tick(now)

    def take_over(self, events: Sequence[Event], now: float) -> list[SupervisorCommand]:
        """Continue from an earlier supervisor's events, which begin with the last `generation`."""
        generation = events[0]
        assert generation["type"] == "generation"
        self._watch_generation(tuple(dict.fromkeys(task["host"] for task in generation["tasks"])))
        self._enter(Phase.RUNNING, now)
        self._has_started_tasks = True
        types = {event["type"] for event in events}
        for event in events:  # a `finished` overrules a launcher that gave up while it was cut off
            if event["type"] == "finished" or (event["type"] == "fault" and not event["goes_on"]):
                error = event["error"]
                self._cause = error_from_record(error) if error else None
                self._is_ending = error is not None
        is_running = "running" in types and "regrouping" not in types
        if (is_running or "finished" in types) and not self._is_ending:
            return [command for event in events for command in self.on_event(event, now)]
        # The earlier supervisor died while it was starting or ending the generation.
        self._enter(Phase.SAVING, now)
        for event in events:
            self.on_event(event, now)
            if event["type"] == "fault" and event["not_after"]:
                self._not_after = CheckpointId(*event["not_after"])
        if "finished" in types:  # its tasks are gone
            self._enter(Phase.WAITING, now)
            return []
        return [SignalTasks("halt", self.generation)]

    # What the hosts report

    def on_event(self, event: Event, now: float) -> list[SupervisorCommand]:
        if not is_task_event(event) or event.get("generation") != self.generation:
            return []
        fault = self._detector.on_event(event, now)
        # A script's ps tasks are killed once its workers have finished.
        return [] if self._all_finished() else list(self._on_fault(fault, now))

    def on_heartbeats(
        self, host: str, heartbeats: Iterable[Heartbeat], now: float
    ) -> list[SupervisorCommand]:
        """Take a host's heartbeats, and kill any task there that has outlived its generation."""
        self._membership.note_heartbeat(host, now)
        stale_generation = -1
        for beat in heartbeats:
            if beat["generation"] < self.generation or self.phase is Phase.WAITING:
                stale_generation = max(stale_generation, beat["generation"])
            elif beat["task"] in self._detector.running:
                self._detector.heartbeats[beat["task"]] = beat
                if _is_stepping(beat):
                    self._has_stepped = True
                    self._restarts.note_step(beat["step"], now)
        return [KillTasks(stale_generation, host=host)] if stale_generation >= 0 else []

    def on_agent_lost(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        """Handle a host that answers, but no longer has the run's agent, as after a reboot."""
        host = error.host or ""
        self._membership.unprovisioned.add(host)
        fault = self._detector.on_agent_lost(error)
        # An agent exits by itself when the launcher has been offline for this long.
        timed_out = now - (self._offline_since or math.inf) > self._settings.launcher_seconds
        if fault and timed_out:
            fault = Fault(error, fault.culprits, is_uncounted=True)
        if fault and self.phase is not Phase.RUNNING and not timed_out:
            return [*self._report_lost_host(error), ProvisionHost(host)]
        return [*self._on_fault(fault, now), ProvisionHost(host)]

    # What came of earlier commands

    def on_provisioned(self, host: str, now: float) -> None:
        self._membership.unprovisioned.discard(host)
        self._membership.note_heartbeat(host, now)

    def on_probed(
        self, hosts: tuple[str, ...], partitions: list[tuple[str, str]] | None, now: float
    ) -> list[SupervisorCommand]:
        """Take the result of `ProbeNetwork`. `partitions` is None if some host did not answer."""
        self._next_probe = now + (_RETRY_SECONDS if partitions else self._settings.host_timeout)
        if partitions is None:
            return []
        self._membership.partitions, self._probed_hosts = partitions, hosts
        in_generation = [pair for pair in partitions if set(self._hosts).issuperset(pair)]
        if not in_generation or not self._detector.is_stalled(self._membership.alive_hosts(now)):
            return []
        first, second = in_generation[0]
        problem = f"{first} cannot reach {second}, though the launcher reaches both"
        error = HostError(problem, "check the network and the firewalls between them", host=second)
        return list(self._on_fault(Fault(error), now))

    def on_started(self) -> None:
        self._has_started_tasks, self._waiting_since, self._not_after = True, None, None
        self._reported_lost.clear()

    def on_start_failed(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        """Try again if a host failed during a restart. Any other error ends the run."""
        self._cause, self._next_start = error, now + _RETRY_SECONDS
        self._is_ending |= not (self._has_started_tasks and isinstance(error, HostError))
        self._enter(Phase.WAITING, now)
        return [KillTasks(self.generation), *self.on_tick(now)]

    def on_results_fetched(self, error: DlctlError | None, now: float) -> list[SupervisorCommand]:
        if isinstance(error, HostError):  # restart, as another host has the last checkpoint too
            self._enter(Phase.RUNNING, now)
            return [*self._on_fault(Fault(error), now), *self.on_tick(now)]
        self._enter(Phase.ENDED, now)
        return [Finish(error)]

    # The user and the clock

    def on_stop(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        """Save and end the run, unless its tasks have already finished."""
        if self._is_ending or self.phase in (Phase.FETCHING, Phase.ENDED):
            return []
        if self.phase is Phase.RUNNING and self._all_finished():
            return []
        self._cause, self._is_ending = error, True
        return list(self._begin_pause("stopping", now)) if self.phase is Phase.RUNNING else []

    def on_tick(self, now: float) -> list[SupervisorCommand]:
        commands = list(self._check_launcher_outage(now))
        handlers = {
            Phase.WAITING: self._tick_waiting,
            Phase.RUNNING: self._tick_running,
            Phase.PAUSING: self._tick_pausing,
            Phase.SAVING: self._tick_saving,
            Phase.KILLING: self._tick_killing,
        }
        # One tick may pass through several phases, up to the start of a generation.
        while (phase := self.phase) in handlers:
            commands += handlers[phase](now)
            if self.phase in (phase, Phase.RUNNING):
                break
        return commands

    # What a tick does in each phase

    def _tick_waiting(self, now: float) -> Iterator[SupervisorCommand]:
        """Start a generation once enough hosts are alive, or end the run."""
        membership = self._membership
        for host in membership.silent_hosts(self._hosts, now):
            if host not in membership.unprovisioned:
                hint = "check that it is up, and its network"
                yield from self._report_lost_host(HostError(f"{host} is lost too", hint, host=host))
        if self._is_ending:
            if self._reachable_tasks(now):  # their host was unreachable when they were killed
                yield KillTasks(self.generation)
            self._enter(Phase.ENDED, now)
            yield Finish(self._cause)
            return
        is_offline = membership.is_launcher_offline(now) and not membership.unprovisioned
        if self._waiting_since is None or is_offline:
            self._waiting_since = now
        if (hosts := membership.choose_hosts(now)) and now >= self._next_start:
            self.generation += 1
            self._probed_hosts, self._has_recorded_waiting = (), False
            self._watch_generation(hosts)
            self._enter(Phase.RUNNING, now)
            yield StartGeneration(self.generation, hosts, self._not_after)
            return
        missing = [host for host in membership.hosts if not membership.is_alive(host, now)]
        missing = missing or sorted({host for pair in membership.partitions for host in pair})
        timeout = self._settings.return_timeout
        if missing and not self._has_recorded_waiting:
            self._has_recorded_waiting = True
            event: WaitingEvent = {"type": "waiting", "hosts": missing, "seconds": timeout}
            if reason := self._why_waiting(now):
                event["reason"] = reason
            yield RecordEvent(event)
        if membership.partitions:
            yield from self._probe_if_due(membership.alive_hosts(now), now)
        if now - self._waiting_since >= timeout:
            self._cause, self._is_ending = self._return_timeout_error(missing, now), True

    def _tick_running(self, now: float) -> Iterator[SupervisorCommand]:
        """Watch for the end of training, for a fault, and for a lost host that has returned."""
        detector, membership = self._detector, self._membership
        if self._all_finished():
            self._finished_at = self._finished_at or now
            if not detector.running or now - self._finished_at >= EXIT_SECONDS:
                self._enter(Phase.FETCHING, now)
                if detector.running:
                    yield KillTasks(self.generation)
                yield FetchResults()
            return
        if membership.is_launcher_offline(now):
            return
        alive = membership.alive_hosts(now)
        if fault := detector.check(set(alive), membership.silent_hosts(self._hosts, now), now):
            yield from self._on_fault(fault, now)
            return
        if warning := detector.new_stall_warning():
            yield WarnOfStall(warning)
        can_grow = self._has_stepped and not detector.finished and len(alive) > len(self._hosts)
        grown = (membership.choose_hosts(now) if can_grow else None) or ()
        if set(self._probed_hosts) >= set(grown) > set(self._hosts):
            self._cause = None
            returned = [host for host in grown if host not in self._hosts]
            yield RecordEvent({"type": "growing", "hosts": returned})
            yield from self._begin_pause("growing", now)
        elif can_grow or detector.is_stalled(set(alive)):
            yield from self._probe_if_due(alive, now)

    def _tick_pausing(self, now: float) -> Iterator[SupervisorCommand]:
        """Wait while the workers approach a sync point, where they lose no work. Then halt them."""
        if not self._has_sent_pause:
            # A detached run would train on for ever if the command did not reach its hosts.
            is_unreachable = self._detached and self._membership.may_reconnect(self._hosts, now)
            if is_unreachable and now - self._phase_began < self._settings.return_timeout:
                return
            self._has_sent_pause, self._phase_began = True, now
            yield SignalTasks("pause", self.generation)
        if self._is_nearing_sync_point(now):
            return
        if now - self._phase_began >= _HEARTBEAT_SECONDS or not self._detector.running:
            yield from self._begin_saving(now)

    def _tick_saving(self, now: float) -> Iterator[SupervisorCommand]:
        """Kill the generation once no task is saving any more."""
        detector, waited = self._detector, now - self._phase_began
        awaited = self._reachable_tasks(now)
        if waited >= HALT_ACK_SECONDS:
            frozen = {task for task, beat in detector.heartbeats.items() if beat["frozen"]}
            awaited = (awaited & detector.saving) - frozen
        # The other parameter servers would wait for a lost one, and never save.
        lacks_ps = any(
            slot.role == "ps" and not self._membership.is_alive(slot.host, now)
            for slot in detector.slots.values()
        )
        if not awaited or waited >= SAVE_TIMEOUT_SECONDS or lacks_ps:
            yield from self._begin_killing(now)

    def _tick_killing(self, now: float) -> Iterator[SupervisorCommand]:
        """Wait briefly for the killed tasks to exit."""
        if not self._reachable_tasks(now) or now - self._phase_began >= EXIT_SECONDS:
            self._enter(Phase.WAITING, now)
        yield from ()

    def _check_launcher_outage(self, now: float) -> Iterator[SupervisorCommand]:
        """Record when an outage begins and ends, and give up once the agents have."""
        if not self._membership.is_launcher_offline(now):
            if self._offline_since is not None:
                self._offline_since = None
                yield RecordEvent({"type": "outage", "over": True})
        elif self._offline_since is None:
            self._offline_since = now
            yield RecordEvent({"type": "outage", "over": False})
        elif self.phase in (Phase.WAITING, Phase.RUNNING):
            offline = now - self._offline_since
            lease = DETACHED_TIMEOUT_SECONDS if self._detached else self._settings.launcher_seconds
            if offline > lease + 3 * EXIT_SECONDS:  # by now the agents have halted their tasks
                problem = f"no host has answered for {format_duration(offline)}"
                hint = "check this machine's network, and that the hosts are up"
                self._cause = HostError(problem, hint, host=self._membership.hosts[0])
                self._is_ending = True
                self._enter(Phase.WAITING, now)

    # Transitions

    def _enter(self, phase: Phase, now: float) -> None:
        self.phase, self._phase_began = phase, now

    def _watch_generation(self, hosts: tuple[str, ...]) -> None:
        """Reset the state that belongs to one generation."""
        chosen, self._hosts = set(hosts), hosts
        slots = {task: slot for task, slot in self._membership.slots.items() if slot.host in chosen}
        in_lockstep = not self._strategy.is_async
        self._detector = FailureDetector(
            slots, self._settings, in_lockstep, self._timeout_multiplier
        )
        self._has_stepped = False
        self._finished_at = None

    def _on_fault(self, fault: Fault | None, now: float) -> Iterator[SupervisorCommand]:
        """End the generation at its first fault. Later faults are only effects of that one."""
        if fault and fault.not_after:
            self._not_after = min(fault.not_after, self._not_after or fault.not_after)
        if fault is None or self.phase is not Phase.RUNNING:
            return
        self._cause, self._is_ending = fault.error, not self._restarts.try_restart(fault)
        self._timeout_multiplier *= _HANG_BACKOFF if fault.is_hang else 1
        self._probed_hosts = ()
        if isinstance(fault.error, HostError) and fault.error.host:
            self._reported_lost.add(fault.error.host)
        yield ReportFault(fault, continues=not self._is_ending)
        is_counted = not self._is_ending and not fault.is_uncounted
        yield RecordEvent({"type": "regrouping", "why": "saving", "restart": is_counted})
        if any(self._detector.slots[task].role == "ps" for task in fault.culprits):
            # Without that server's shard, no checkpoint that the others save would be complete.
            yield from self._begin_killing(now)
            return
        if culprits := tuple(task for task in fault.culprits if task in self._detector.running):
            yield KillTasks(self.generation, culprits)
        yield from self._begin_saving(now)

    def _begin_pause(self, reason: RestartReason, now: float) -> Iterator[SupervisorCommand]:
        self._enter(Phase.PAUSING, now)
        self._has_sent_pause = False
        yield RecordEvent({"type": "regrouping", "why": reason, "restart": False})

    def _begin_saving(self, now: float) -> Iterator[SupervisorCommand]:
        self._enter(Phase.SAVING, now)
        yield SignalTasks("halt", self.generation)

    def _begin_killing(self, now: float) -> Iterator[SupervisorCommand]:
        self._enter(Phase.KILLING, now)
        yield KillTasks(self.generation)

    # Helpers

    def _report_lost_host(self, error: DlctlError) -> Iterator[SupervisorCommand]:
        """Report a host that was lost during the handling of another fault, at no extra cost."""
        if self._has_started_tasks and error.host and error.host not in self._reported_lost:
            self._reported_lost.add(error.host)
            yield ReportFault(Fault(error), continues=True)

    def _probe_if_due(self, hosts: tuple[str, ...], now: float) -> Iterator[SupervisorCommand]:
        if len(hosts) > 1 and now >= self._next_probe:
            self._next_probe = math.inf  # until `on_probed`
            yield ProbeNetwork(hosts)

    def _all_finished(self) -> bool:
        finished, slots = self._detector.finished, self._detector.slots
        return all(task in finished for task, slot in slots.items() if slot.must_finish)

    def _reachable_tasks(self, now: float) -> set[str]:
        running, slots = self._detector.running, self._detector.slots
        return {task for task in running if self._membership.is_alive(slots[task].host, now)}

    def _is_nearing_sync_point(self, now: float) -> bool:
        heartbeats = self._detector.heartbeats_on(set(self._membership.alive_hosts(now)))
        stepping = [beat for beat in heartbeats.values() if _is_stepping(beat)]
        waited = now - self._phase_began
        if not self._strategy.traits.syncs_in_rounds:
            return bool(stepping) and waited < _STEP_SECONDS
        pace = max((3 * max(b["longest"] or 0, b["longest_wait"]) for b in stepping), default=0)
        is_moving = any(b["still"] + b["mute"] < _STEP_SECONDS + pace for b in stepping)
        return is_moving and waited < _ROUND_SECONDS

    def _why_waiting(self, now: float) -> str | None:
        """Say why the run cannot shrink, though `recovery.min_workers` allows it."""
        membership = self._membership
        if not membership.has_quorum(now) and membership.is_enough(membership.alive_hosts(now)):
            return "the missing hosts are a majority, which may go on alone (recovery.failover)"
        return self._why_cannot_shrink

    def _return_timeout_error(self, missing: list[str], now: float) -> DlctlError:
        error = self._cause or HostError(f"{missing[0]} does not answer", host=missing[0])
        waited = format_duration(self._settings.return_timeout)
        error.hints += [
            f"waited {waited} for {', '.join(missing[:5]) or 'it'} (recovery.return_timeout)",
            self._why_waiting(now)
            or "with recovery.min_workers, a run goes on without a lost host",
        ]
        return error


def _is_stepping(beat: Heartbeat) -> bool:
    return beat.get("role") == "worker" and beat.get("phase") == "step"
