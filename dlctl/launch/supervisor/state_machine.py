"""The one way from a generation to the next: its tasks save, all are killed, new ones start."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto

from dlctl.errors import DlctlError, HostError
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
)
from dlctl.launch.supervisor.failure_detector import FailureDetector, Fault
from dlctl.launch.supervisor.membership import Membership, TaskSlot
from dlctl.launch.supervisor.restart_policy import RestartBudget
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.task_context import (
    DETACHED_TIMEOUT_SECONDS,
    HALT_ACK_SECONDS,
    SAVE_TIMEOUT_SECONDS,
)
from dlctl.records.state import Event
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.run.strategy import AVERAGING, StrategySettings
from dlctl.spec.units import format_duration

EXIT_SECONDS = 3.0
"""How long tasks get to exit, once all have finished or been killed."""
_STEP_SECONDS, _ROUND_SECONDS = 2.0, 60.0
"""How long workers get to come to a pause by themselves."""
_PULSE_SECONDS = 0.6
_RETRY_SECONDS = 1.0
_HANG_PATIENCE = 4


class Phase(Enum):
    WAITING = auto()
    RUNNING = auto()
    PAUSING = auto()
    SAVING = auto()
    KILLING = auto()
    COLLECTING = auto()
    OVER = auto()


class Supervisor:
    """Each method takes what has happened, and gives the commands that follow from it."""

    def __init__(
        self,
        seats: Mapping[str, TaskSlot],
        fewest_workers: int,
        settings: RecoverySettings,
        strategy: StrategySettings,
        *,
        last_generation: int = -1,
        detached: bool = False,
    ) -> None:
        self.phase, self.generation = Phase.WAITING, last_generation
        self._settings, self._strategy, self._detached = settings, strategy, detached
        self._roster = Membership(seats, fewest_workers, settings.host_timeout)
        self._allowance = RestartBudget(settings.max_restarts)
        self._patience = 1.0
        self._hosts: tuple[str, ...] = ()
        self._watch(())
        self._since = self._next_try = self._next_probe = 0.0
        self._has_run = self._told_waiting = self._has_told = False
        self._waiting_since: float | None = None
        self._cut_off_since: float | None = None
        self._vouched: tuple[str, ...] = ()
        self._not_after: CheckpointId | None = None
        self._cause: DlctlError | None = None
        self._ends = False
        self._lost: set[str] = set()
        """The hosts that have been reported as lost since a generation last started."""

    def start(self, now: float) -> list[SupervisorCommand]:
        for host in self._roster.hosts:
            self._roster.hear(host, now)
        self._roster.end_excuses()
        return self.on_tick(now)

    def take_over(self, events: Sequence[Event], now: float) -> list[SupervisorCommand]:
        """From what an earlier supervisor recorded of the last generation, its start first."""
        self._watch(tuple(dict.fromkeys(each["host"] for each in events[0]["tasks"])))
        self._enter(Phase.RUNNING, now)
        self._has_run, types = True, {event["type"] for event in events}
        if "running" in types and "regrouping" not in types:
            return [command for event in events for command in self.on_event(event, now)]
        self._enter(Phase.SAVING, now)
        for event in events:
            self.on_event(event, now)
            if event["type"] == "fault" and event["not_after"]:
                self._not_after = CheckpointId(*event["not_after"])
        return [SignalTasks("halt", self.generation)]

    def on_event(self, event: Event, now: float) -> list[SupervisorCommand]:
        if "task" not in event or event.get("generation") != self.generation:
            return []
        return list(self._on_fault(self._detector.on_event(event, now), now))

    def on_heartbeats(
        self, host: str, pulses: Iterable[Event], now: float
    ) -> list[SupervisorCommand]:
        self._roster.hear(host, now)
        outlived = -1
        for pulse in pulses:
            is_over = pulse["generation"] < self.generation or self.phase is Phase.WAITING
            if is_over:
                outlived = max(outlived, pulse["generation"])
            elif pulse["task"] in self._detector.alive:
                self._detector.pulses[pulse["task"]] = pulse
                self._note_steps(pulse, now)
        return [KillTasks(outlived, host=host)] if outlived >= 0 else []

    def on_agent_lost(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        host = error.host or ""
        self._roster.gone.add(host)
        fault = self._detector.on_host_gone(error)
        cut_off = now - (self._cut_off_since or math.inf) > self._settings.launcher_timeout
        if fault and cut_off:
            fault = Fault(error, fault.culprits, is_free=True)
        if fault and self.phase is not Phase.RUNNING and not cut_off:
            return [*self._report_loss(error), ProvisionHost(host)]
        return [*self._on_fault(fault, now), ProvisionHost(host)]

    def on_provisioned(self, host: str, now: float) -> None:
        self._roster.gone.discard(host)
        self._roster.hear(host, now)

    def on_probed(
        self, hosts: tuple[str, ...], apart: list[tuple[str, str]] | None, now: float
    ) -> list[SupervisorCommand]:
        """`apart` is None if some host did not answer."""
        self._next_probe = now + (_RETRY_SECONDS if apart else self._settings.host_timeout)
        if apart is None:
            return []
        self._roster.apart, self._vouched = apart, hosts
        inside = [pair for pair in apart if set(self._hosts).issuperset(pair)]
        if not inside or not self._detector.is_stalled(self._roster.heard(now)):
            return []
        first, second = inside[0]
        problem = f"{first} cannot reach {second}, though the launcher reaches both"
        error = HostError(problem, "check the network and the firewalls between them", host=second)
        return list(self._on_fault(Fault(error), now))

    def on_started(self) -> None:
        self._has_run, self._waiting_since, self._not_after = True, None, None
        self._lost.clear()

    def on_start_failed(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        self._cause, self._next_try = error, now + _RETRY_SECONDS
        self._ends |= not (self._has_run and isinstance(error, HostError))
        self._enter(Phase.WAITING, now)
        return [KillTasks(self.generation), *self.on_tick(now)]

    def on_results_fetched(self, error: DlctlError | None, now: float) -> list[SupervisorCommand]:
        if isinstance(error, HostError):  # the last checkpoint is on another host too
            self._enter(Phase.RUNNING, now)
            return [*self._on_fault(Fault(error), now), *self.on_tick(now)]
        self._enter(Phase.OVER, now)
        return [Finish(error)]

    def on_stop(self, error: DlctlError, now: float) -> list[SupervisorCommand]:
        """A run that has trained to its end is let finish."""
        if self._ends or self.phase in (Phase.COLLECTING, Phase.OVER):
            return []
        if self.phase is Phase.RUNNING and self._all_finished():
            return []
        self._cause, self._ends = error, True
        return list(self._pause("stopping", now)) if self.phase is Phase.RUNNING else []

    def on_tick(self, now: float) -> list[SupervisorCommand]:
        commands = list(self._mind_outage(now))
        steps = {
            Phase.WAITING: self._start_when_enough,
            Phase.RUNNING: self._mind_running,
            Phase.PAUSING: self._halt_unless_pausing,
            Phase.SAVING: self._kill_once_saved,
            Phase.KILLING: self._go_on_once_dead,
        }
        while (phase := self.phase) in steps:
            commands += steps[phase](now)
            if self.phase in (phase, Phase.RUNNING):
                break
        return commands

    def _watch(self, hosts: tuple[str, ...]) -> None:
        chosen, self._hosts = set(hosts), hosts
        seats = {task: seat for task, seat in self._roster.seats.items() if seat.host in chosen}
        in_step = not self._strategy.is_async
        self._detector = FailureDetector(seats, self._settings, in_step, self._patience)
        self._has_stepped = False
        self._finished_at: float | None = None

    def _enter(self, phase: Phase, now: float) -> None:
        self.phase, self._since = phase, now

    def _all_finished(self) -> bool:
        finished, seats = self._detector.finished, self._detector.seats
        return all(task in finished for task, seat in seats.items() if seat.is_awaited)

    def _note_steps(self, pulse: Event, now: float) -> None:
        if pulse.get("role") == "worker" and pulse.get("phase") == "step":
            self._has_stepped = True
            self._allowance.note_step(pulse["step"], now)

    def _on_fault(self, fault: Fault | None, now: float) -> Iterator[SupervisorCommand]:
        """The first fault is the cause. What follows is its effect, or that of halting."""
        if fault and fault.not_after:
            self._not_after = min(fault.not_after, self._not_after or fault.not_after)
        if fault is None or self.phase is not Phase.RUNNING:
            return
        self._cause, self._ends = fault.error, not self._allowance.allows(fault)
        self._patience *= _HANG_PATIENCE if fault.is_hang else 1
        self._vouched = ()
        if isinstance(fault.error, HostError) and fault.error.host:
            self._lost.add(fault.error.host)
        yield ReportFault(fault, goes_on=not self._ends)
        spends = not self._ends and not fault.is_free
        yield RecordEvent("regrouping", {"why": "saving", "restart": spends})
        seats = self._detector.seats
        if any(seats[task].role == "ps" for task in fault.culprits):
            yield from self._kill(now)  # without its shard, nothing that is saved could be whole
            return
        if culprits := tuple(task for task in fault.culprits if task in self._detector.alive):
            yield KillTasks(self.generation, culprits)
        self._enter(Phase.SAVING, now)
        yield SignalTasks("halt", self.generation)

    def _report_loss(self, error: DlctlError) -> Iterator[SupervisorCommand]:
        """Name a host that was lost while another fault was being handled. It costs no restart."""
        if self._has_run and error.host and error.host not in self._lost:
            self._lost.add(error.host)
            yield ReportFault(Fault(error), goes_on=True)

    def _pause(self, why: str, now: float) -> Iterator[SupervisorCommand]:
        self._enter(Phase.PAUSING, now)
        self._has_told = False
        yield RecordEvent("regrouping", {"why": why, "restart": False})

    def _kill(self, now: float) -> Iterator[SupervisorCommand]:
        self._enter(Phase.KILLING, now)
        yield KillTasks(self.generation)

    def _mind_outage(self, now: float) -> Iterator[SupervisorCommand]:
        if not self._roster.is_cut_off(now):
            if self._cut_off_since is not None:
                self._cut_off_since = None
                yield RecordEvent("outage", {"over": True})
        elif self._cut_off_since is None:
            self._cut_off_since = now
            yield RecordEvent("outage", {"over": False})
        elif self.phase in (Phase.WAITING, Phase.RUNNING):
            silence = now - self._cut_off_since
            patience = (
                DETACHED_TIMEOUT_SECONDS if self._detached else self._settings.launcher_timeout
            )
            if silence > patience + 3 * EXIT_SECONDS:  # they have stopped
                problem = f"no host has answered for {format_duration(silence)}"
                hint = "check this machine's network, and that the hosts are up"
                self._cause, self._ends = HostError(problem, hint, host=self._roster.hosts[0]), True
                self._enter(Phase.WAITING, now)

    def _mind_running(self, now: float) -> Iterator[SupervisorCommand]:
        detector, heard = self._detector, self._roster.heard(now)
        if self._all_finished():
            self._finished_at = self._finished_at or now
            if not detector.alive or now - self._finished_at >= EXIT_SECONDS:
                self._enter(Phase.COLLECTING, now)
                yield from [KillTasks(self.generation)] if detector.alive else []
                yield FetchResults()
            return
        if self._roster.is_cut_off(now):
            return
        if fault := detector.check(set(heard), self._roster.silent(self._hosts, now), now):
            yield from self._on_fault(fault, now)
            return
        can_grow = self._has_stepped and not detector.finished and len(heard) > len(self._hosts)
        more = (self._roster.enough(now) if can_grow else None) or ()
        if set(self._vouched) >= set(more) > set(self._hosts):
            self._cause = None
            yield RecordEvent(
                "growing", {"hosts": [host for host in more if host not in self._hosts]}
            )
            yield from self._pause("growing", now)
        elif can_grow or detector.is_stalled(set(heard)):
            yield from self._probe(heard, now)

    def _probe(self, hosts: tuple[str, ...], now: float) -> Iterator[SupervisorCommand]:
        if len(hosts) > 1 and now >= self._next_probe:
            self._next_probe = math.inf
            yield ProbeNetwork(hosts)

    def _halt_unless_pausing(self, now: float) -> Iterator[SupervisorCommand]:
        """A pause is exact. It is waited for while the workers are seen to be on their way."""
        if not self._has_told:
            # A detached run would train on for good, unless its hosts hear of this.
            is_unheard = self._detached and self._roster.may_yet_be_heard(self._hosts, now)
            if is_unheard and now - self._since < self._settings.return_timeout:
                return
            self._has_told, self._since = True, now
            yield SignalTasks("pause", self.generation)
        pulses = self._detector.live_pulses(set(self._roster.heard(now))).values()
        stepping = [p for p in pulses if p.get("role") == "worker" and p.get("phase") == "step"]
        if self._strategy.kind == AVERAGING:
            pace = max((3 * max(p["longest"] or 0, p["longest_wait"]) for p in stepping), default=0)
            moving = any(p["still"] + p["mute"] < _STEP_SECONDS + pace for p in stepping)
            on_their_way = moving and now - self._since < _ROUND_SECONDS
        else:
            on_their_way = bool(stepping) and now - self._since < _STEP_SECONDS
        if not on_their_way and (now - self._since >= _PULSE_SECONDS or not self._detector.alive):
            self._enter(Phase.SAVING, now)
            yield SignalTasks("halt", self.generation)

    def _kill_once_saved(self, now: float) -> Iterator[SupervisorCommand]:
        detector, waited = self._detector, now - self._since
        busy = self._alive_and_heard(now)
        if waited >= HALT_ACK_SECONDS:
            busy = {
                t for t in busy & detector.saving if not detector.pulses.get(t, {}).get("frozen")
            }
        if not busy or waited >= SAVE_TIMEOUT_SECONDS:
            yield from self._kill(now)
        elif any(
            seat.role == "ps" and not self._roster.is_heard(seat.host, now)
            for seat in detector.seats.values()
        ):
            yield from self._kill(now)  # the other ps tasks would wait for it

    def _go_on_once_dead(self, now: float) -> Iterator[SupervisorCommand]:
        if not self._alive_and_heard(now) or now - self._since >= EXIT_SECONDS:
            self._enter(Phase.WAITING, now)
        yield from ()

    def _alive_and_heard(self, now: float) -> set[str]:
        seats = self._detector.seats
        return {t for t in self._detector.alive if self._roster.is_heard(seats[t].host, now)}

    def _start_when_enough(self, now: float) -> Iterator[SupervisorCommand]:
        roster = self._roster
        for host in (h for h in roster.silent(self._hosts, now) if h not in roster.gone):
            hint = "check that it is up, and its network"
            yield from self._report_loss(HostError(f"{host} is lost too", hint, host=host))
        if self._ends:
            self._enter(Phase.OVER, now)
            yield Finish(self._cause)
            return
        if self._waiting_since is None or (roster.is_cut_off(now) and not roster.gone):
            self._waiting_since = now
        if (hosts := roster.enough(now)) and now >= self._next_try:
            self.generation, self._vouched, self._told_waiting = self.generation + 1, (), False
            self._watch(hosts)
            self._enter(Phase.RUNNING, now)
            yield StartGeneration(self.generation, hosts, self._not_after)
            return
        missing = [host for host in roster.hosts if not roster.is_heard(host, now)]
        missing += [] if missing else sorted({host for pair in roster.apart for host in pair})
        if missing and not self._told_waiting:
            self._told_waiting = True
            yield RecordEvent(
                "waiting", {"hosts": missing, "seconds": self._settings.return_timeout}
            )
        if roster.apart:
            yield from self._probe(roster.heard(now), now)
        if now - self._waiting_since >= self._settings.return_timeout:
            self._cause, self._ends = self._given_up(missing), True

    def _given_up(self, missing: list[str]) -> DlctlError:
        error = self._cause or HostError(f"{missing[0]} does not answer", host=missing[0])
        waited = format_duration(self._settings.return_timeout)
        error.hints += [
            f"waited {waited} for {', '.join(missing[:5]) or 'it'} (recovery.return_timeout)",
            "with recovery.min_workers, a run goes on without a lost host",
        ]
        return error
