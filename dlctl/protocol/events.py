"""Run events: what tasks send, what the launcher records, and what events.jsonl holds.

An event is a JSON object whose `type` says which class describes it, here or in
task_events.py. The `type` values and all keys are frozen: users read them, and so does a newer
release that resumes an older run.

A sender fills in the fields of the event's own class. The optional fields of `Recorded` and
`_FromTask` are added on the way, so a reader can always index them.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict, TypeGuard

from .task_events import (
    CheckpointFields,
    ErrorRecord,
    Heartbeat,
    Recorded,
    Role,
    TaskEvent,
    WarningEvent,
)

EndStatus = Literal["succeeded", "failed", "stopped"]
RestartReason = Literal["saving", "stopping", "growing"]

ModelDump = dict[str, Any]
"""The JSON form of a model that a higher layer declares, such as the settings or a report."""


# Values inside events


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


# Events from the launcher


class _OptionalRunFields(Recorded, total=False):
    run_file: str | None
    require: list[str]
    tags: list[str]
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


class _SupervisorHost(Recorded, total=False):
    on: str
    """The host that the process runs on, unless it is on the launcher's machine."""


class SupervisorEvent(_SupervisorHost):
    """A process has become the run's supervisor."""

    type: Literal["supervisor"]
    term: int
    """The supervisor epoch. An agent refuses a supervisor whose epoch is older than its own."""
    pid: int


class DetachedEvent(Recorded):
    """From here on, the run continues without a terminal."""

    type: Literal["detached"]


class PhaseEvent(Recorded):
    """What the launcher is doing, in words for the user."""

    type: Literal["phase"]
    phase: str


class QueuedEvent(Recorded):
    """The run is waiting for GPUs. `text` says which, and who is ahead."""

    type: Literal["queued"]
    text: str


class SlurmEvent(Recorded):
    """The run's Slurm job has changed its state. Only its start is recorded."""

    type: Literal["slurm"]
    job: str
    text: str


class PreviewEvent(Recorded):
    """The launcher has read and tokenized the run's text data."""

    type: Literal["preview"]
    preview: DataPreview


class HostEvent(Recorded):
    """A host has been provisioned for the first time in this launch."""

    type: Literal["host"]
    host: str
    shipped_bytes: int
    python: str
    python_version: str
    torch: str | None
    address: str
    resources: ModelDump


class HostProvisionedEvent(Recorded):
    """A host that had lost its agent has been provisioned again."""

    type: Literal["equipped"]
    host: str


class ClockEvent(Recorded):
    """`offset` is what to add to a host's monotonic clock to get the launcher's time."""

    type: Literal["clock"]
    host: str
    offset: float


class MemoryEvent(Recorded):
    """The memory report, without its per-layer rows."""

    type: Literal["memory"]
    report: ModelDump


class DataEvent(Recorded):
    """A host has received the exported data set."""

    type: Literal["data"]
    host: str
    digest: str
    shipped_bytes: int


class _GenerationStandbys(Recorded, total=False):
    standbys: list[str]
    """The hosts that hold the journal, and that elect a supervisor if the launcher is away."""


class GenerationEvent(_GenerationStandbys):
    """The tasks of a generation are about to start."""

    type: Literal["generation"]
    generation: int
    tasks: list[GenerationMember]
    origin: str | None
    """The name of the checkpoint that they resume from."""


class RunningEvent(Recorded):
    """All tasks of the generation have been started."""

    type: Literal["running"]


class FaultEvent(Recorded):
    """The supervisor has found the root cause of a failure."""

    type: Literal["fault"]
    error: ErrorRecord
    not_after: CheckpointFields | None
    """The newest checkpoint that the next generation may resume from."""
    is_hang: bool
    goes_on: bool


class RestartingEvent(Recorded):
    """The generation is ending: after a fault, to stop the run, or to take hosts back in."""

    type: Literal["regrouping"]
    why: RestartReason
    restart: bool
    """Whether this counts against `recovery.max_restarts`."""


class GrowingEvent(Recorded):
    """These hosts are back, and the next generation will include them."""

    type: Literal["growing"]
    hosts: list[str]


class _WaitingReason(Recorded, total=False):
    reason: str
    """Why the run cannot go on with fewer workers, though `recovery.min_workers` allows it."""


class WaitingEvent(_WaitingReason):
    """The next generation cannot start without these hosts, and waits up to `seconds` for them."""

    type: Literal["waiting"]
    hosts: list[str]
    seconds: float


class OutageEvent(Recorded):
    """No host answers the launcher or, with `over`, the hosts answer again."""

    type: Literal["outage"]
    over: bool


class CheckpointFetchedEvent(Recorded):
    """The run folder now has this complete checkpoint."""

    type: Literal["fetched"]
    checkpoint: str
    step: int
    examples: int


class _OptionalBestFields(Recorded, total=False):
    metrics: dict[str, float]


class BestWeightsEvent(_OptionalBestFields):
    """The run folder has a new best.safetensors. Older runs recorded no `metrics`."""

    type: Literal["best"]
    metric: str
    value: float
    step: int | None


class OutputsFetchedEvent(Recorded):
    """The run folder now has a host's changes to these outputs of a script."""

    type: Literal["outputs"]
    host: str
    names: list[str]


class OutputsUnfetchedEvent(Recorded):
    """This host holds the only copy of some outputs."""

    type: Literal["unfetched"]
    host: str


class FinishedEvent(Recorded):
    """The run has ended while a host supervised it. Its results wait there for the launcher."""

    type: Literal["finished"]
    error: ErrorRecord | None


class LeftRunningEvent(Recorded):
    """The launcher is exiting, but cannot reach enough hosts to be sure that the run has ended."""

    type: Literal["left_running"]


class _EndSummary(Recorded, total=False):
    result: ModelDump
    """The run's result, so that `dlctl runs` need read no earlier event."""


class EndEvent(_EndSummary):
    """The launch has ended."""

    type: Literal["end"]
    status: EndStatus
    error: ErrorRecord | None


class AttachedEvent(Recorded):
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

LauncherEvent = (
    RunEvent
    | SupervisorEvent
    | DetachedEvent
    | PhaseEvent
    | QueuedEvent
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
    | FinishedEvent
    | LeftRunningEvent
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
