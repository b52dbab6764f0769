"""Runs a candidate's workers on the hosts for a few steps. training/trial.py is what they run."""

from __future__ import annotations

import queue
import time
from collections.abc import Mapping

from dlctl.errors import DlctlError, HostError, TrainingError, error_from_record
from dlctl.hosts.fleet import Fleet
from dlctl.launch.jobs.training_tasks import Generation, prepare_host
from dlctl.memory.accounting import pooling_if_roomy
from dlctl.memory.precheck import with_estimate
from dlctl.planning.candidates import Candidate
from dlctl.protocol import rpc
from dlctl.protocol.events import is_task_event
from dlctl.protocol.task_specs import TrialResult
from dlctl.signals import POLL_SECONDS, Interrupts
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.recovery import CheckpointSettings
from dlctl.spec.run.strategy import AVERAGING, StrategySettings
from dlctl.spec.units import format_duration

_TIMEOUT_SECONDS = 1800  # The first trial may download a data set, or compile the model.
_ROOT_CAUSE_SECONDS = 2


class TrialRunner:
    """Runs one trial at a time, so that no trial slows another."""

    def __init__(self, fleet: Fleet, addresses: Mapping[str, str], interrupts: Interrupts) -> None:
        self._fleet, self._addresses, self._interrupts = fleet, addresses, interrupts
        self._generation = 0

    def time_steps(self, candidate: Candidate) -> TrialResult:
        """Time real steps, with all that they send."""
        return self._run(candidate, _for_trial(candidate), "time_steps")

    def time_compute_and_link(self, candidate: Candidate) -> TrialResult:
        """Time steps that send nothing between hosts, and then an all-reduce of a bounded size."""
        # Under this kind of strategy, a sharded model's replicas take their steps alone.
        alone = {"strategy": StrategySettings(kind=AVERAGING)}
        config = _for_trial(candidate).model_copy(update=alone)
        return self._run(candidate, config, "time_compute_and_link")

    def _run(self, candidate: Candidate, config: RunConfig, entry: str) -> TrialResult:
        fleet, placement, report = self._fleet, candidate.placement, candidate.report
        tasks_on = placement.by_host()
        hosts = [fleet.hosts[name] for name in tasks_on]
        number = self._generation = self._generation + 1
        reserved = fleet.for_each(
            lambda host: prepare_host(
                host, self._addresses[host.name], tasks_on[host.name], number
            ),
            hosts,
        )
        ports = {task: port for on_host in reserved.values() for task, port in on_host.items()}
        memory = {task.task: task.to_json() for task in (report.tasks if report else ())}
        if config.pretrained:
            memory = {task: pooling_if_roomy(each) for task, each in memory.items()}
        tasks = Generation(number, config.to_yaml(), placement, run_hosts(config), ports, memory)
        try:
            fleet.for_each(lambda h: tasks.start_tasks(h, f"dlctl.training.trial:{entry}"), hosts)
            return self._wait_for_answers(set(ports))
        finally:
            if not self._interrupts.error:
                fleet.try_each(lambda host: host.client.call(rpc.KillTasks(up_to=number)), hosts)

    def _wait_for_answers(self, tasks: set[str]) -> TrialResult:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        problem = f"its steps did not end in {format_duration(_TIMEOUT_SECONDS)}"
        error: DlctlError = TrainingError(problem, "`dlctl train` names a worker that hangs")
        echoed: set[str] = set()
        while time.monotonic() < deadline:
            if self._interrupts.error:
                raise self._interrupts.error
            try:
                event = self._fleet.inbox.get(POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, HostError):
                if event.host in self._addresses:
                    raise event
                continue
            if not is_task_event(event) or event["generation"] != self._generation:
                continue
            if event["type"] == "answer":
                tasks.discard(event["task"])
                if not tasks:
                    result: TrialResult = event["result"]
                    return result
            elif event["type"] == "failure":
                error = error_from_record(event["error"])
                if not event["echo"]:
                    raise error
                echoed.add(event["task"])  # It has only lost a peer, whose own error may follow.
                deadline = min(deadline, time.monotonic() + _ROOT_CAUSE_SECONDS)
            elif event["type"] == "exit" and event["task"] in tasks - echoed:
                hint = "it may have run out of memory" if event["code"] == -9 else ""
                raise TrainingError(f"{event['task']} ended with code {event['code']}", hint)
        raise error


def _for_trial(candidate: Candidate) -> RunConfig:
    """Leave out all that would evaluate, save, or have effects outside the trial, as hooks may."""
    config = candidate.config
    if candidate.estimate:
        config = with_estimate(config, candidate.estimate)
    training = config.training.model_copy(update={"eval_every": None, "eval_steps": None})
    scheduler = None if getattr(config.scheduler, "interval", None) == "eval" else config.scheduler
    return config.model_copy(
        update={
            "hooks": [],
            "metrics": {},
            "early_stopping": None,
            "stats": False,
            "data": config.data.model_copy(update={"eval": None}),
            "training": training,
            "scheduler": scheduler,
            "checkpoint": CheckpointSettings(save_frozen=config.checkpoint.save_frozen),
        }
    )
