"""The events and heartbeats that tasks send. events.py explains them, and has all others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, final

Role = Literal["worker", "ps", "evaluator"]

CheckpointFields = Sequence[int]
"""The three numbers that identify a checkpoint: its generation, its step and its sync point."""

PEER_LOSS_PATTERN = re.compile(
    r"gloo/transport|Connection (reset|closed) by peer|NCCL error|Gloo connect"
)
"""Matches the message of a secondary failure: an error that another task's failure caused."""


# Values inside events


class _SettingErrorFields(TypedDict, total=False):
    key: list[str | int]
    problem: str


class ErrorRecord(_SettingErrorFields):
    """A `DlctlError` as JSON. Only a `SettingError` has `key` and `problem`."""

    kind: str
    exit_code: int
    message: str
    hints: list[str]
    task: str | None
    host: str | None
    traceback: str | None
    others: list[ErrorRecord]


class TrainingPosition(TypedDict):
    """How far training has come."""

    step: int
    epoch: int
    examples: int


# Fields that are added on the way


class Recorded(TypedDict, total=False):
    """The fields that any event gets as it is recorded."""

    time: float
    """The sender's wall clock, until the recorder replaces it with the launcher's."""
    journal: tuple[int, int]
    """If a host recorded the event, its supervisor's epoch and the offset just after the event."""


class _FromTask(Recorded, total=False):
    task: str
    generation: int
    host: str
    spool: tuple[str, int]
    """The ID of the agent's spool, and the offset in it just after this event."""
    host_time: float
    """The `time` that the task sent, which the recorder moves here."""


# Events from tasks


class StartedEvent(_FromTask):
    """The task's process, or the script that it wraps, has started."""

    type: Literal["started"]
    pid: int


class StatusEvent(_FromTask):
    """What one task is doing, and its totals so far. The last `activity` is `finished`."""

    type: Literal["status"]
    activity: str
    step: int
    clock: float
    """The host's monotonic clock."""
    examples: int
    peak_bytes: int
    seconds: dict[str, float]
    """The time spent in each kind of span, such as compute or communication."""


class PlanEvent(_FromTask):
    """Training is about to begin, at `start`. A streamed data set leaves a total unknown."""

    type: Literal["plan"]
    steps: int | None
    epochs: int | None
    parameters: int
    start: TrainingPosition
    metrics: dict[str, float]


class ExampleEvent(_FromTask):
    """The shapes and dtypes of the first batch, as the run file's `example` setting."""

    type: Literal["example"]
    example: Any


class ProgressEvent(_FromTask):
    """The position of the whole run. `loss` and `seconds` cover the steps since the last one."""

    type: Literal["progress"]
    step: int
    epoch: int
    examples: int
    loss: float | None
    learning_rate: float | None
    seconds: float


class _OptionalMetricsFields(_FromTask, total=False):
    file: tuple[str, int]
    """The script's TensorBoard file that they are from, and how far it has now been read."""


class MetricsEvent(_OptionalMetricsFields):
    """Metrics from an epoch, an evaluation, a hook or a script, as `source` says."""

    type: Literal["metrics"]
    source: str
    step: int
    epoch: int
    values: dict[str, float]


class SpansEvent(_FromTask):
    """Profiling spans, each as its kind, its start on the host's monotonic clock and its length."""

    type: Literal["spans"]
    spans: list[tuple[str, float, float]]


class SavingEvent(_FromTask):
    """The task is saving a checkpoint before it exits, and should not be killed yet."""

    type: Literal["saving"]


class SavedEvent(_FromTask):
    """One part of a checkpoint is on the host's disk."""

    type: Literal["saved"]
    checkpoint: str
    part: str
    bytes: int


class ScriptEvent(_FromTask):
    """A user's script is running, or has exited with code 0."""

    type: Literal["script"]
    activity: Literal["running", "finished"]


class _OptionalFailureFields(_FromTask, total=False):
    place: str
    """Where the task was, such as `at step 12`."""
    committed: CheckpointFields | None
    """The last state that the task had committed."""
    is_script: bool
    is_timeout: bool
    """True if a script gave up waiting for its peers."""


class FailureEvent(_OptionalFailureFields):
    """The task raised an exception. A remote call's failure has no `place` or `committed`."""

    type: Literal["failure"]
    error: ErrorRecord
    echo: bool
    """True for a secondary failure, which another task's failure has probably caused."""
    certain: bool
    """True for an error that dlctl diagnosed itself, and that a restart would not cure."""
    lacks_file: bool
    """True if the cause may be a file that was not shipped."""


class WarningEvent(_FromTask):
    """A warning for the user. The launcher records these too, without a task."""

    type: Literal["warning"]
    text: str


class RemoteCallResultEvent(_FromTask):
    """The return value of a remote call."""

    type: Literal["answer"]
    result: Any


class ListeningEvent(_FromTask):
    """A serving replica is listening on its socket."""

    type: Literal["listening"]


# Events that an agent makes for a task


class OutputEvent(_FromTask):
    """Text that a task printed. It goes to the task's log, and not to events.jsonl."""

    type: Literal["output"]
    text: str


class _OptionalExitFields(_FromTask, total=False):
    is_script: bool


class ExitEvent(_OptionalExitFields):
    """The task's process has ended. A negative `code` is the signal that killed it."""

    type: Literal["exit"]
    code: int
    reason: str | None
    """The agent's explanation, if the task did not end by itself."""
    out_of_memory: bool


# Messages from a task that its agent consumes


@final
class WatcherReport(TypedDict):
    """What the watcher in a script tells its wrapper. Times are the host's monotonic clock."""

    steps: int
    last_step_at: float | None
    """It is None before the first step, and once steps can no longer be seen."""
    collectives: dict[str, int]
    """How many collectives the script has started in each process group."""
    waits_in: str | None
    """The call in which the script is waiting for its peers, such as `all_reduce`."""
    unmoved_since: float
    """Since when the main thread has been at the same instruction."""


@final
class WatcherError(TypedDict):
    """The watcher could not load, or has failed. The script goes on."""

    error: str


class ScriptActivity(TypedDict):
    """What a watched script is doing, as part of its heartbeat."""

    collectives: dict[str, int]
    waits_in: str | None
    unmoved: float
    """For how many seconds the main thread has been at the same instruction."""
    since_step: float | None


class _HeartbeatFields(TypedDict, total=False):
    role: Role
    script: ScriptActivity
    waited: float
    """For how many seconds the task has been waiting for its peers."""
    step: int
    still: float
    """The seconds since the task last made progress. For a script, that is a step or collective."""
    # A script's heartbeat has none of the fields below.
    phase: str
    """One of setup, step, round, evaluation, epoch and end."""
    busy: bool
    """Whether the task has used the CPU during those seconds."""
    longest: float | None
    """The longest that work has taken in this phase, or None on the first pass through it."""
    longest_wait: float


class _ScriptHeartbeatFields(TypedDict, total=False):
    frozen: float


class HeartbeatMessage(_HeartbeatFields, _ScriptHeartbeatFields, Recorded):
    """A task's heartbeat, sent a few times a second. The agent keeps only the latest."""

    type: Literal["pulse"]


class ScriptEndedMessage(Recorded):
    """The script has exited, so the agent reads its remaining output without flow control."""

    type: Literal["script_ended"]


class ScriptExitCodeMessage(Recorded):
    """The script's exit code, which the agent reports in place of the wrapper's."""

    type: Literal["outcome"]
    code: int


class Heartbeat(_HeartbeatFields):
    """A task's latest heartbeat, as its agent passes it on.

    Until the task has sent its first heartbeat, this has only the four fields below.
    """

    task: str
    generation: int
    mute: float
    """The seconds since the agent received the heartbeat."""
    frozen: float
    """For how many seconds a signal has kept the process stopped, or 0."""


# Unions

SentEvent = (
    StartedEvent
    | StatusEvent
    | PlanEvent
    | ExampleEvent
    | ProgressEvent
    | MetricsEvent
    | SpansEvent
    | SavingEvent
    | SavedEvent
    | ScriptEvent
    | FailureEvent
    | WarningEvent
    | RemoteCallResultEvent
    | ListeningEvent
)
"""The events that a task sends for the launcher."""

TaskMessage = SentEvent | HeartbeatMessage | ScriptEndedMessage | ScriptExitCodeMessage
"""Everything that a task may send to its agent."""

TaskEvent = SentEvent | OutputEvent | ExitEvent
"""The events that an agent spools, each labelled with its task and generation."""
