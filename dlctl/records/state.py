"""This module computes a run's state from its events. Every view of a run starts from it."""

from __future__ import annotations

import copy
import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from dlctl.errors import error_from_record
from dlctl.protocol import events, task_events
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.records.bottlenecks import find_bottleneck
from dlctl.records.result import RunResult, Status, error_summary
from dlctl.records.task_state import TaskState

_RATE_WINDOW = 20
"""The speed is measured over this many progress events."""
_SCRIPT_LOSS_NAMES = ("loss", "train/loss", "train_loss", "train_loss_step", "Loss/train")


class SavedCheckpoint(TypedDict):
    """This says which host saved a checkpoint's train state, and at which step."""

    host: str
    step: int


class _Totals(NamedTuple):
    seconds: float
    steps: int
    examples: int


@dataclass
class RunState:
    """This is the state of a run after the events that were given to `apply`.

    A run consists of launches (`dlctl train`, then each `--resume`), and a launch of generations.
    """

    folder: Path
    name: str = ""
    project: str = ""
    run_file: str = ""
    """The name of the run file in `project` that the run was started from, if it is known."""
    settings: events.ModelDump = field(default_factory=dict)
    """The settings that the advice and the summary depend on."""
    require: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    status: Status = "running"
    phase: str = "starting"
    started_at: float = 0
    """When the first launch began."""
    launched_at: float = 0
    """When the latest launch began."""
    last_event_at: float = 0
    launches: list[str] = field(default_factory=list)
    """The IDs of all launches, oldest first."""
    local_launches: list[str] = field(default_factory=list)
    """The launches in this folder, without those of a run that this one was copied from."""
    ended_launches: list[str] = field(default_factory=list)
    last_end: events.EndEvent | None = None
    last_saved: SavedCheckpoint | None = None
    is_offline: bool = False
    """True while no host answers the launcher."""
    supervisor_epoch: int = 0
    """The number of processes that have supervised the run."""
    launcher_epoch: int = 0
    """The epoch of the last supervisor that ran on the launcher's machine."""
    supervisor_pid: int | None = None
    supervisor_host: str | None = None
    """The host that supervises the run, if it is not the launcher."""
    on_hosts_at: float = 0
    """When the hosts last took the run over from the launcher."""
    standbys: list[list[str]] = field(default_factory=list)
    """The standby hosts of the last generation that ran, and of any that began to start since."""
    journal_offsets: dict[int, int] = field(default_factory=dict)
    """For each epoch of a supervisor on a host, how much of its journal has been recorded."""
    finished: events.FinishedEvent | None = None
    """Set if the run has ended on the hosts, and no generation has started since."""
    is_left_running: bool = False
    """True if the launcher has exited without the hosts' knowledge, so they may have gone on."""
    clock_offsets: dict[str, float] = field(default_factory=dict)
    tensorboard_offsets: dict[str, int] = field(default_factory=dict)
    """How far each of a script's TensorBoard files has been read."""
    detached: bool = False
    has_trained: bool = False
    """True once the latest launch has begun to train."""
    hosts: dict[str, events.HostEvent] = field(default_factory=dict)
    offsets: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each host, the ID of its agent's spool and the offset after its last recorded event."""
    memory: dict[str, events.ModelDump] = field(default_factory=dict)
    """Each task's entry in the memory report."""
    min_workers_to_fit: int = 1
    """The fewest workers over which the memory report says that a sharded model fits."""
    exported_digest: str | None = None
    generation: int = -1
    starts: int = 0
    """How many generations have started. One that fails to start still takes a number."""
    resume_checkpoint: CheckpointId | None = None
    """The checkpoint that the current generation resumes from."""
    generation_starts: list[tuple[int, CheckpointId | None]] = field(default_factory=list)
    """Each generation that began to train, with the checkpoint that it resumed from."""
    restarts: int = 0
    tasks: dict[str, TaskState] = field(default_factory=dict)
    last_hosts: list[str] = field(default_factory=list)
    """The hosts of the last generation in rank order, even if it was in an earlier launch."""
    has_unfetched_outputs: bool = False
    """True if a host holds the only copy of some outputs."""
    total_steps: int | None = None
    total_epochs: int | None = None
    step: int = 0
    epoch: int = 0
    examples: int = 0
    training_seconds: float = 0
    trained_examples: int = 0
    """The examples processed in `training_seconds`, including those repeated after a restart."""
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    fetched: events.CheckpointFetchedEvent | None = None
    best: events.BestWeightsEvent | None = None
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    earlier_faults: int = 0
    """How many of `faults` came before the current generation."""
    restart_reason: events.RestartReason | None = None
    """Why the current generation is ending, if it is."""
    example: Any = None
    """The shapes of the first batch, once a task has reported them."""
    failure: task_events.ErrorRecord | None = None
    """The error that ended the run."""
    _metric_ranks: dict[str, float] = field(default_factory=dict)
    """For each of a script's metrics, the lowest rank that has reported it in this generation."""
    _recent: deque[_Totals] = field(
        default_factory=lambda: deque([_Totals(0.0, 0, 0)], maxlen=_RATE_WINDOW)
    )

    def apply(self, event: events.Event) -> None:
        """Update the state with one event. An event of an unknown type is ignored."""
        self.last_event_at = event["time"]
        if "journal" in event:
            self.journal_offsets[event["journal"][0]] = event["journal"][1]
        if event["type"] == "warning":
            self.warnings.append(event["text"])
        if not events.is_task_event(event):
            self._apply_launcher_event(event)
            return
        if "spool" in event:
            spool_id, offset = event["spool"]
            self.offsets[event["host"]] = {spool_id: offset}
        if event["type"] == "warning":
            return
        if event["type"] == "metrics" and "file" in event:
            self.tensorboard_offsets[event["file"][0]] = event["file"][1]
        if event["generation"] == self.generation and event["task"] in self.tasks:
            self._apply_task_event(event, self.tasks[event["task"]])

    def _apply_launcher_event(self, event: events.Event) -> None:
        match event["type"]:
            case "run":
                self._start_launch(event)
            case "supervisor":
                self._change_supervisor(event)
            case "clock":
                self.clock_offsets[event["host"]] = event["offset"]
            case "detached":
                self.detached = True
            case "phase":
                self.phase = event["phase"]
            case "queued":
                self.status, self.phase = "waiting", event["text"]
            case "host":
                self.hosts[event["host"]] = event
            case "memory":
                self.memory = {each["task"]: each for each in event["report"]["tasks"]}
                if sharding := event["report"].get("sharding"):
                    self.min_workers_to_fit = sharding["min_workers"]
            case "data":
                self.exported_digest = event["digest"]
            case "generation":
                self._start_generation(event)
            case "running":
                self.phase, self.standbys = "training", self.standbys[-1:]
            case "fault":
                self.faults.append(event["error"]["message"])
            case "regrouping":
                self.phase = self.restart_reason = event["why"]
                self.restarts += event["restart"]
            case "waiting":
                self.status, self.phase = "waiting", f"waiting for {', '.join(event['hosts'][:5])}"
            case "outage":
                self.is_offline = not event["over"]
            case "unfetched":
                self.has_unfetched_outputs = True
            case "fetched":
                self.fetched = event
            case "best":
                self.best = event
            case "left_running":
                self.is_left_running = True
            case "finished":
                self.finished, self.phase = event, "its results wait on the hosts"
            case "end":
                self._end_launch(event)

    def _apply_task_event(self, event: task_events.TaskEvent, task: TaskState) -> None:
        match event["type"]:
            case "plan":
                self._start_training(event)
            case "example":
                self.example = event["example"]
            case "script":
                task.activity, self.has_trained = event["activity"], True
            case "status":
                task.activity, task.step = event["activity"], event["step"]
                task.examples, task.peak_bytes = event["examples"], event["peak_bytes"]
                task.seconds = event["seconds"]
            case "saved" if event["part"] == TRAIN_STATE:
                if checkpoint := CheckpointId.parse(event["checkpoint"]):
                    self.last_saved = {"host": event["host"], "step": checkpoint.step}
            case "progress":
                self._advance(event)
            case "metrics" if self.script:
                self._apply_script_metrics(event, task)
            case "metrics":
                self.metrics |= self.run_metrics_in(event)
            case "failure" if not event["echo"]:
                task.has_failed = True
            case "exit" if task.activity != "finished":
                task.activity = "failed" if task.has_failed else "ended"

    def _apply_script_metrics(self, event: task_events.MetricsEvent, task: TaskState) -> None:
        rank = math.inf if task.rank is None else task.rank
        for name in event["values"]:
            if rank <= self._metric_ranks.get(name, math.inf):
                self._metric_ranks[name] = rank
        self.metrics |= (values := self.run_metrics_in(event))
        name = next((name for name in _SCRIPT_LOSS_NAMES if name in self.metrics), "")
        if (loss := values.get(name)) is not None and math.isfinite(loss):
            self.losses.append(loss)

    def _change_supervisor(self, event: events.SupervisorEvent) -> None:
        if "on" not in event:
            self.launcher_epoch, self.is_left_running = event["term"], False
            if not self.tasks:  # it has left the queue
                self.status = "running"
        elif not self.supervisor_host:
            self.on_hosts_at = event["time"]
        self.supervisor_epoch, self.supervisor_pid = event["term"], event["pid"]
        self.supervisor_host, self.is_offline = event.get("on"), False

    def _start_launch(self, event: events.RunEvent) -> None:
        self.name, self.project, self.settings = event["name"], event["project"], event["settings"]
        self.run_file = event.get("run_file") or self.run_file
        self.started_at, self.launched_at = self.started_at or event["time"], event["time"]
        self.launches.append(event["launch"])
        earlier = [] if event.get("is_copy") else self.local_launches
        self.local_launches = [*earlier, event["launch"]]
        self.require, self.tags = event.get("require", []), event.get("tags", [])
        self.status, self.failure = "running", None
        self.detached = self.has_trained = False
        self.hosts, self.memory, self.warnings, self.tasks = {}, {}, [], {}
        self.min_workers_to_fit = 1
        self.standbys, self.journal_offsets, self.finished, self.example = [], {}, None, None

    def _start_generation(self, event: events.GenerationEvent) -> None:
        self.status, self.phase, self.generation = "running", "starting", event["generation"]
        self.resume_checkpoint = CheckpointId.parse(event["origin"]) if event["origin"] else None
        self.tasks = {each["task"]: TaskState.from_member(each) for each in event["tasks"]}
        self.last_hosts = list(dict.fromkeys(task.host for task in self.tasks.values()))
        self.has_unfetched_outputs = False
        self._metric_ranks = {}
        self.starts += 1
        self.earlier_faults, self.restart_reason, self.finished = len(self.faults), None, None
        if "standbys" in event:
            self.standbys.append(event["standbys"])

    def _start_training(self, event: task_events.PlanEvent) -> None:
        self.total_steps, self.total_epochs = event["steps"], event["epochs"]
        start = event["start"]
        self.step, self.epoch, self.examples = start["step"], start["epoch"], start["examples"]
        self.metrics = dict(event["metrics"])
        self.generation_starts.append((self.generation, self.resume_checkpoint))
        self.has_trained = True
        if self.last_saved and self.last_saved["step"] > self.step:
            self.last_saved = None  # The run has resumed from an earlier checkpoint.
        self._recent.clear()
        self._recent.append(_Totals(self.training_seconds, self.step, self.examples))

    def _advance(self, event: task_events.ProgressEvent) -> None:
        self.trained_examples += event["examples"] - self.examples
        self.step, self.epoch, self.examples = event["step"], event["epoch"], event["examples"]
        self.training_seconds += event["seconds"]
        if self.script and not event["seconds"]:  # These are its first steps since it started.
            self._recent.clear()
        self._recent.append(_Totals(self.training_seconds, self.step, self.examples))
        if event["loss"] is not None:
            self.losses.append(event["loss"])

    def _end_launch(self, event: events.EndEvent) -> None:
        self.status = self.phase = event["status"]
        self.failure, self.last_end, self.is_offline = event["error"], event, False
        self.ended_launches = list(self.local_launches)
        if self.status == "stopped" and self.fetched:  # Report where `--resume` will continue.
            self.step, self.examples = self.fetched["step"], self.fetched["examples"]

    @property
    def script(self) -> str | None:
        """The script's name, or None if the run was started from a run file."""
        return self.settings.get("script")

    @property
    def has_ended(self) -> bool:
        return self.phase in ("succeeded", "failed", "stopped")

    @property
    def error(self) -> dict[str, str | None] | None:
        return error_summary(error_from_record(self.failure)) if self.failure else None

    def raise_failure(self) -> None:
        """Raise the error that ended the run, if there was one, with the result attached."""
        if self.failure:
            error = error_from_record(self.failure)
            error.result = self.result()
            raise error

    def best_of(self, metric: str) -> float | None:
        """Return the value of best.safetensors, if this is the metric that chose it."""
        return self.best["value"] if self.best and self.best["metric"] == metric else None

    @property
    def best_result(self) -> dict[str, Any] | None:
        """This describes best.safetensors. Older runs recorded only the metric that chose it."""
        if not (best := self.best):
            return None
        return {
            "metric": best["metric"],
            "value": best["value"],
            "step": best["step"],
            "metrics": {**best.get("metrics", {}), best["metric"]: best["value"]},
        }

    @property
    def requirable_metrics(self) -> dict[str, float]:
        """These are the metrics that `--require` can name."""
        return self.result().all_metrics

    def run_metrics_in(self, event: task_events.MetricsEvent) -> dict[str, float]:
        """Return the values that count as the run's: rank 0's and the evaluator's.

        Of a script's values, each counts from the lowest rank that reports it.
        """
        if (task := self.tasks.get(event["task"])) is None:
            return {}
        if self.script:
            rank, lowest = math.inf if task.rank is None else task.rank, self._metric_ranks
            return {name: v for name, v in event["values"].items() if lowest.get(name) == rank}
        return event["values"] if task.rank == 0 or task.role == "evaluator" else {}

    @property
    def advice(self) -> list[str]:
        return find_bottleneck(self.tasks, self.settings)

    def _recent_progress(self) -> _Totals:
        """Return the progress over the last reports, without the slow first step if possible."""
        first = self._recent[1 if len(self._recent) > 2 else 0]
        return _Totals(
            self.training_seconds - first.seconds,
            self.step - first.steps,
            self.examples - first.examples,
        )

    @property
    def examples_per_second(self) -> float | None:
        seconds, _, examples = self._recent_progress()
        return examples / seconds if seconds > 0 else None

    @property
    def steps_per_second(self) -> float | None:
        seconds, steps, _ = self._recent_progress()
        return steps / seconds if seconds > 0 else None

    @property
    def seconds_left(self) -> float | None:
        seconds, steps, _ = self._recent_progress()
        if not (steps and self.total_steps and self.step > 1):
            return None
        return (self.total_steps - self.step) * seconds / steps

    def result(self) -> RunResult:
        return RunResult(
            status=self.status,
            run_dir=self.folder,
            steps=self.step,
            examples=self.examples,
            restarts=self.restarts,
            metrics=dict(self.metrics),
            error=self.error,
            warnings=list(self.warnings),
            advice=self.advice,
            best=self.best_result,
            tags=list(self.tags),
        )

    def result_after(self, end: events.EndEvent) -> RunResult:
        """Return the result that the run will have once this event is recorded."""
        ended = copy.copy(self)
        ended._end_launch(end)
        return ended.result()
