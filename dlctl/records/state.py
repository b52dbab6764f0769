"""How a run stands, folded from its events. Every view of a run starts here."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlctl.errors import error_from_record
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.records.bottlenecks import find_bottleneck
from dlctl.records.result import RunResult, Status, error_summary

Event = dict[str, Any]

_RATE_WINDOW = 20


@dataclass
class TaskState:
    host: str
    device: str
    role: str
    rank: int | None
    activity: str = "starting"
    step: int = 0
    examples: int = 0
    peak_bytes: int | None = None
    predicted_bytes: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    has_failed: bool = False

    @classmethod
    def of(cls, member: Event) -> TaskState:
        host, device, role, rank = (member[key] for key in ("host", "device", "role", "rank"))
        return cls(host, device, role, rank, predicted_bytes=member.get("predicted_bytes"))


@dataclass
class RunState:
    folder: Path
    name: str = ""
    project: str = ""
    run_file: str = ""
    """The name of the run file in `project` that the run was started from, if it is known."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that the advice depends on."""
    require: list[str] = field(default_factory=list)
    status: Status = "running"
    phase: str = "starting"
    started_at: float = 0
    launched_at: float = 0
    last_event_at: float = 0
    launches: list[str] = field(default_factory=list)
    """One for `dlctl train`, and one more for each `--resume`."""
    local_launches: list[str] = field(default_factory=list)
    """Without those of the run that this one is a copy of."""
    ended_launches: list[str] = field(default_factory=list)
    last_end: Event | None = None
    last_saved: Event | None = None
    is_offline: bool = False
    supervisor_epoch: int = 0
    """Counts the supervisors."""
    supervisor_pid: int | None = None
    detached: bool = False
    has_trained: bool = False
    """In this launch."""
    hosts: dict[str, Event] = field(default_factory=dict)
    offsets: dict[str, dict[str, int]] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    exported_digest: str | None = None
    generation: int = -1
    resume_checkpoint: CheckpointId | None = None
    generation_starts: list[tuple[int, CheckpointId | None]] = field(default_factory=list)
    restarts: int = 0
    tasks: dict[str, TaskState] = field(default_factory=dict)
    last_hosts: list[str] = field(default_factory=list)
    """Those of the last generation, even an earlier launch's, in rank order."""
    has_unfetched_outputs: bool = False
    """Some host holds the only copy of some outputs."""
    total_steps: int | None = None
    total_epochs: int | None = None
    step: int = 0
    epoch: int = 0
    examples: int = 0
    training_seconds: float = 0
    trained_examples: int = 0
    """In those seconds, counting what was done again."""
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    fetched: Event | None = None
    best: Event | None = None
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    failure: dict[str, Any] | None = None
    """The error that ended it, as a record."""
    _recent: deque[tuple[float, int, int]] = field(
        default_factory=lambda: deque([(0.0, 0, 0)], maxlen=_RATE_WINDOW)
    )

    def apply(self, event: Event) -> None:
        """Events of a type that it does not know are passed over."""
        self.last_event_at = event["time"]
        if "spool" in event:
            birth, offset = event["spool"]
            self.offsets[event["host"]] = {birth: offset}
        if event["type"] == "warning":
            self.warnings.append(event["text"])
        elif "task" not in event:
            self._apply_launchers(event)
        elif event["generation"] == self.generation and event["task"] in self.tasks:
            self._apply_tasks(event, self.tasks[event["task"]])

    def _apply_launchers(self, event: Event) -> None:
        match event["type"]:
            case "run":
                self.name, self.project, self.settings = (
                    event[k] for k in ("name", "project", "settings")
                )
                self.run_file = event.get("run_file") or self.run_file
                self.started_at, self.launched_at = self.started_at or event["time"], event["time"]
                self.launches.append(event["launch"])
                self.local_launches = [
                    *(() if event.get("is_copy") else self.local_launches),
                    event["launch"],
                ]
                self.require = event.get("require", [])
                self.status, self.failure, self.detached, self.has_trained = (
                    "running",
                    None,
                    False,
                    False,
                )
                self.hosts, self.memory, self.warnings, self.tasks = {}, {}, [], {}
            case "supervisor":
                self.supervisor_epoch, self.supervisor_pid = event["term"], event["pid"]
                self.is_offline = False
            case "detached":
                self.detached = True
            case "phase":
                self.phase = event["phase"]
            case "host":
                self.hosts[event["host"]] = event
            case "memory":
                self.memory = {each["task"]: each for each in event["report"]["tasks"]}
            case "data":
                self.exported_digest = event["digest"]
            case "generation":
                self.status, self.phase, self.generation = (
                    "running",
                    "starting",
                    event["generation"],
                )
                self.resume_checkpoint = event["origin"] and CheckpointId.parse(event["origin"])
                self.tasks = {each["task"]: TaskState.of(each) for each in event["tasks"]}
                self.last_hosts = list(dict.fromkeys(task.host for task in self.tasks.values()))
                self.has_unfetched_outputs = False
            case "running":
                self.phase = "training"
            case "fault":
                self.faults.append(event["error"]["message"])
            case "regrouping":
                self.phase = event["why"]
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
            case "end":
                self.status = self.phase = event["status"]
                self.failure, self.last_end, self.is_offline = event["error"], event, False
                self.ended_launches = list(self.local_launches)
                if self.status == "stopped" and self.fetched:  # which is where it will go on from
                    self.step, self.examples = self.fetched["step"], self.fetched["examples"]

    def _apply_tasks(self, event: Event, task: TaskState) -> None:
        match event["type"]:
            case "plan":
                self.total_steps, self.total_epochs = event["steps"], event["epochs"]
                self.step, self.epoch, self.examples = (
                    event["start"][k] for k in ("step", "epoch", "examples")
                )
                self.metrics = dict(event["metrics"])
                self.generation_starts.append((self.generation, self.resume_checkpoint))
                self.has_trained = True
                if self.last_saved and self.last_saved["step"] > self.step:
                    self.last_saved = None  # the run has gone on without it
                self._recent.clear()
                self._recent.append((self.training_seconds, self.step, self.examples))
            case "script":
                task.activity, self.has_trained = event["activity"], True
            case "status":
                task.activity, task.step = event["activity"], event["step"]
                task.examples, task.peak_bytes = event["examples"], event["peak_bytes"]
                task.seconds = event["seconds"]
            case "saved" if event["part"] == TRAIN_STATE and (
                name := CheckpointId.parse(event["checkpoint"])
            ):
                self.last_saved = {"host": event["host"], "step": name.step}
            case "progress":
                self._advance(event)
            case "metrics" if self.reports_run_metrics(event["task"]):
                self.metrics |= event["values"]
            case "failure" if not event["echo"]:
                task.has_failed = True
            case "exit" if task.activity != "finished":
                task.activity = "failed" if task.has_failed else "ended"

    @property
    def script(self) -> str | None:
        """Its name, in a script's run."""
        return self.settings.get("script")

    @property
    def has_ended(self) -> bool:
        return self.phase in ("succeeded", "failed", "stopped")

    @property
    def error(self) -> dict[str, str | None] | None:
        return error_summary(error_from_record(self.failure)) if self.failure else None

    def raise_failure(self) -> None:
        if self.failure:
            error = error_from_record(self.failure)
            error.result = self.result()
            raise error

    def best_of(self, metric: str) -> float | None:
        return self.best["value"] if self.best and self.best["metric"] == metric else None

    @property
    def best_result(self) -> dict[str, Any] | None:
        """This describes best.safetensors. Older runs recorded only the metric that chose it."""
        if not (best := self.best):
            return None
        metrics = {**best.get("metrics", {}), best["metric"]: best["value"]}
        return {key: best[key] for key in ("metric", "value", "step")} | {"metrics": metrics}

    @property
    def requirable_metrics(self) -> dict[str, float]:
        """These are the figures that `--require` can name."""
        of_best = self.best_result["metrics"] if self.best_result else {}
        return self.metrics | {f"best.{name}": value for name, value in of_best.items()}

    def reports_run_metrics(self, name: str) -> bool:
        """Whether this task's metrics are the run's."""
        task = self.tasks.get(name)
        return task is not None and (task.rank == 0 or task.role == "evaluator")

    @property
    def advice(self) -> list[str]:
        return find_bottleneck(self.tasks, self.settings)

    def _advance(self, event: Event) -> None:
        self.trained_examples += event["examples"] - self.examples
        self.step, self.epoch, self.examples = event["step"], event["epoch"], event["examples"]
        self.training_seconds += event["seconds"]
        self._recent.append((self.training_seconds, self.step, self.examples))
        if event["loss"] is not None:
            self.losses.append(event["loss"])

    def _lately(self) -> tuple[float, int, int]:
        """Seconds, steps and examples over the last reports. The first step is a slow one."""
        first = self._recent[1 if len(self._recent) > 2 else 0]
        return self.training_seconds - first[0], self.step - first[1], self.examples - first[2]

    @property
    def examples_per_second(self) -> float | None:
        seconds, _, examples = self._lately()
        return examples / seconds if seconds > 0 else None

    @property
    def seconds_left(self) -> float | None:
        seconds, steps, _ = self._lately()
        known = steps and self.total_steps and self.step > 1
        return ((self.total_steps or 0) - self.step) * seconds / steps if known else None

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
        )
