"""Run events: what tasks send, what the launcher records, and what events.jsonl holds.

An event is a JSON object whose `type` says which class below describes it. The `type` values and
all keys are frozen: users read them, and so does a newer release that resumes an older run.

A sender fills in the fields of the event's own class. The optional fields of `_Recorded` and
`_FromTask` are added on the way, so a reader can always index them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeGuard, final

Role = Literal["worker", "ps", "evaluator"]
EndStatus = Literal["succeeded", "failed", "stopped"]
RestartReason = Literal["saving", "stopping", "growing"]

ModelDump = dict[str, Any]
"""The JSON form of a model that a higher layer declares, such as the settings or a report."""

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


class _RunFileMemberFields(TypedDict, total=False):
    weight: float
    predicted_bytes: int | None


class GenerationMember(_RunFileMemberFields):
    """One task of a generation. The tasks of a script have no `weight` or `predicted_bytes`."""

    task: str
    host: str
    role: Role
    rank: int | None
    device: str
    threads: int | None
    address: str


class SplitSummary(TypedDict):
    """The counts of one split of a pretrained run's text data."""

    examples: int
    packs: int | None
    cut: int
    """How many examples were longer than `data.max_length`."""
    longest: int
    """The tokens of the longest example, before it was cut."""
    tokens: int
    trained_tokens: int


class DataPreview(TypedDict):
    """The first example of a pretrained run's text data, and the counts of each split."""

    where: str
    pieces: list[tuple[str, bool]]
    """The example's text in pieces, each with whether its tokens are trained."""
    label: str | None
    labels: list[str] | None
    lora_rank: int | None
    max_length: int
    splits: dict[str, SplitSummary]


class TrainingPosition(TypedDict):
    """How far training has come."""

    step: int
    epoch: int
    examples: int


# Fields that are added on the way


class _Recorded(TypedDict, total=False):
    time: float
    """The sender's wall clock, until the recorder replaces it with the launcher's."""


class _FromTask(_Recorded, total=False):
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


class MetricsEvent(_FromTask):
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


class HeartbeatMessage(_HeartbeatFields, _ScriptHeartbeatFields, _Recorded):
    """A task's heartbeat, sent a few times a second. The agent keeps only the latest."""

    type: Literal["pulse"]


class ScriptEndedMessage(_Recorded):
    """The script has exited, so the agent reads its remaining output without flow control."""

    type: Literal["script_ended"]


class ScriptExitCodeMessage(_Recorded):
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


# Events from the launcher


class _OptionalRunFields(_Recorded, total=False):
    run_file: str | None
    require: list[str]
    is_copy: bool
    """True if the run was resumed into another folder."""


class RunEvent(_OptionalRunFields):
    """A launch has begun: `dlctl train`, with or without `--resume`."""

    type: Literal["run"]
    name: str
    version: str
    launch: str
    project: str
    settings: ModelDump
    """The settings that the advice and the summary depend on."""


class SupervisorEvent(_Recorded):
    """A process has become the run's supervisor."""

    type: Literal["supervisor"]
    term: int
    """The supervisor epoch. An agent refuses a supervisor whose epoch is older than its own."""
    pid: int


class DetachedEvent(_Recorded):
    """From here on, the run continues without a terminal."""

    type: Literal["detached"]


class PhaseEvent(_Recorded):
    """What the launcher is doing, in words for the user."""

    type: Literal["phase"]
    phase: str


class SlurmEvent(_Recorded):
    """The run's Slurm job has changed its state. Only its start is recorded."""

    type: Literal["slurm"]
    job: str
    text: str


class PreviewEvent(_Recorded):
    """The launcher has read and tokenized the run's text data."""

    type: Literal["preview"]
    preview: DataPreview


class HostEvent(_Recorded):
    """A host has been provisioned for the first time in this launch."""

    type: Literal["host"]
    host: str
    shipped_bytes: int
    python: str
    python_version: str
    torch: str | None
    address: str
    resources: ModelDump


class HostProvisionedEvent(_Recorded):
    """A host that had lost its agent has been provisioned again."""

    type: Literal["equipped"]
    host: str


class ClockEvent(_Recorded):
    """`offset` is what to add to a host's monotonic clock to get the launcher's time."""

    type: Literal["clock"]
    host: str
    offset: float


class MemoryEvent(_Recorded):
    """The memory report, without its per-layer rows."""

    type: Literal["memory"]
    report: ModelDump


class DataEvent(_Recorded):
    """A host has received the exported data set."""

    type: Literal["data"]
    host: str
    digest: str
    shipped_bytes: int


class GenerationEvent(_Recorded):
    """The tasks of a generation are about to start."""

    type: Literal["generation"]
    generation: int
    tasks: list[GenerationMember]
    origin: str | None
    """The name of the checkpoint that they resume from."""


class RunningEvent(_Recorded):
    """All tasks of the generation have been started."""

    type: Literal["running"]


class FaultEvent(_Recorded):
    """The supervisor has found the root cause of a failure."""

    type: Literal["fault"]
    error: ErrorRecord
    not_after: CheckpointFields | None
    """The newest checkpoint that the next generation may resume from."""
    is_hang: bool
    goes_on: bool


class RestartingEvent(_Recorded):
    """The generation is ending: after a fault, to stop the run, or to take hosts back in."""

    type: Literal["regrouping"]
    why: RestartReason
    restart: bool
    """Whether this counts against `recovery.max_restarts`."""


class GrowingEvent(_Recorded):
    """These hosts are back, and the next generation will include them."""

    type: Literal["growing"]
    hosts: list[str]


class _WaitingReason(_Recorded, total=False):
    reason: str
    """Why the run cannot go on with fewer workers, though `recovery.min_workers` allows it."""


class WaitingEvent(_WaitingReason):
    """The next generation cannot start without these hosts, and waits up to `seconds` for them."""

    type: Literal["waiting"]
    hosts: list[str]
    seconds: float


class OutageEvent(_Recorded):
    """No host answers the launcher or, with `over`, the hosts answer again."""

    type: Literal["outage"]
    over: bool


class CheckpointFetchedEvent(_Recorded):
    """The run folder now has this complete checkpoint."""

    type: Literal["fetched"]
    checkpoint: str
    step: int
    examples: int


class _OptionalBestFields(_Recorded, total=False):
    metrics: dict[str, float]


class BestWeightsEvent(_OptionalBestFields):
    """The run folder has a new best.safetensors. Older runs recorded no `metrics`."""

    type: Literal["best"]
    metric: str
    value: float
    step: int | None


class OutputsFetchedEvent(_Recorded):
    """The run folder now has a host's changes to these outputs of a script."""

    type: Literal["outputs"]
    host: str
    names: list[str]


class OutputsUnfetchedEvent(_Recorded):
    """This host holds the only copy of some outputs."""

    type: Literal["unfetched"]
    host: str


class EndEvent(_Recorded):
    """The launch has ended."""

    type: Literal["end"]
    status: EndStatus
    error: ErrorRecord | None


class AttachedEvent(_Recorded):
    """Tells a watcher that it has caught up with a running run. It is never recorded."""

    type: Literal["attached"]


# Messages that only pass through the launcher's inbox


class HeartbeatBatch(TypedDict):
    """The latest heartbeats of all tasks on a host. An empty batch still shows the host is up."""

    type: Literal["pulses"]
    host: str
    pulses: list[Heartbeat]


class NetworkProbeResult(TypedDict):
    """The outcome of checking which of `hosts` can reach each other."""

    type: Literal["probed"]
    hosts: tuple[str, ...]
    partitions: list[tuple[str, str]] | None
    """The pairs that cannot reach each other, or None if some host did not answer."""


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

LauncherEvent = (
    RunEvent
    | SupervisorEvent
    | DetachedEvent
    | PhaseEvent
    | SlurmEvent
    | PreviewEvent
    | HostEvent
    | HostProvisionedEvent
    | ClockEvent
    | MemoryEvent
    | DataEvent
    | GenerationEvent
    | RunningEvent
    | FaultEvent
    | RestartingEvent
    | GrowingEvent
    | WaitingEvent
    | OutageEvent
    | CheckpointFetchedEvent
    | BestWeightsEvent
    | OutputsFetchedEvent
    | OutputsUnfetchedEvent
    | EndEvent
    | AttachedEvent
    | WarningEvent
)
"""The events that the launcher makes itself."""

Event = TaskEvent | LauncherEvent
"""Any event that the recorder takes, and that a watcher of a run may see."""

InboxMessage = Event | HeartbeatBatch | NetworkProbeResult
"""Anything that connections and background threads queue for the launcher's main thread."""


def is_task_event(message: InboxMessage) -> TypeGuard[TaskEvent]:
    """Return whether a message came from a task, and so has `task` and `generation`."""
    return "task" in message
