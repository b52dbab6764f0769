"""Task specs: what the launcher tells a task to do when it starts the task.

A spec travels as JSON, through the agent, to the task's entry point. Its keys are frozen, except
those of `ReplicaTaskSpec`: a server and its replicas always run the same version of dlctl.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypedDict, final

from .events import DataPreview, GenerationMember
from .task_events import Role


class ClusterDump(TypedDict):
    """The address of every task, by job name and task index."""

    jobs: dict[str, dict[int, str]]


class ServerDefDump(TypedDict):
    """The fields of the `ServerDef` that a task starts its server from."""

    cluster: ClusterDump
    job_name: str
    task_index: int


class TaskMemoryEntry(TypedDict, total=False):
    """The keys that the launcher and a task read from the task's entry in the memory report."""

    required_bytes: int
    pools_memory: bool
    """Whether the estimate assumes that malloc keeps freed memory. Older reports lack this."""


class ResumeSpec(TypedDict):
    """The checkpoint that a generation resumes from, and how each task gets its parts."""

    name: str
    resumed: bool
    """True after `--resume`, and false after a restart that a fault caused."""
    parts: dict[str, str]
    """For each part to load, the name of the checkpoint folder that holds it."""
    shards: list[str]
    """The parts that hold the model and the optimizer state."""
    own: dict[str, str]
    """For each worker, the part that holds its per-rank state."""
    transfers: list[list[str]]
    """The copies to make before loading, each as [sender, receiver, checkpoint, part]."""


class TrainingTaskSpec(TypedDict):
    """The spec of a worker, a parameter server or an evaluator that a run file describes."""

    task: str
    generation: int
    config: str
    """The resolved run file, as YAML."""
    members: list[GenerationMember]
    server_def: ServerDefDump
    key_prefix: str
    """A random prefix for the keys in this generation's rendezvous store."""
    device: str
    threads: int
    memory: TaskMemoryEntry | None
    origin: ResumeSpec | None
    """The checkpoint to resume from, or None to train from the start."""
    best: float | None
    """The score of the best weights that the run folder already has."""


class TrialResult(TypedDict):
    """What a trial of `dlctl plan` has measured. All of its workers answer with the same times."""

    step_seconds: float
    peak_bytes: int
    epoch_examples: int | None
    """The length of data.train, if it is known."""
    trainable: list[int]
    """The number of elements in each trainable tensor, of which sharded workers hold a part."""
    all_reduce_seconds: float
    """The time to sum the gradients over all replicas. It is 0 if the steps include that."""
    latency_seconds: float
    """The time to sum a single number. It is 0 if the steps include the exchanges."""


class ScriptTaskSpec(TypedDict):
    """The spec of the wrapper that runs one rank of a user's script."""

    command: list[str]
    """The arguments for the Python interpreter or, with `is_program`, the whole command."""
    is_program: bool
    task: str
    watch: bool
    """Whether to load the watcher into the script."""
    first_step: int
    """The number of steps that the script took in its earlier starts."""
    reports_progress: bool
    name: str
    """The script's name, for messages."""
    role: Role
    address: str
    """The address at which other hosts reach this host."""
    gpus: list[int] | None
    """The indexes of the GPUs that the script may see, or None to leave that unchanged."""
    defaults: dict[str, str]
    """Environment variables that apply only if the user has not set them."""
    neighbour: tuple[str, int] | None
    """The address and port of the next host, which this task probes to detect a partition."""
    token: str
    """Tells this generation's probes from those of another."""


class RemoteCallSpec(TypedDict):
    """The spec of a task that calls one of dlctl's functions and sends back the result."""

    entry: str
    """The function, as `module:function`."""
    request: Mapping[str, object]
    """The function's only argument."""
    project: str | None
    """The folder to run in, or None for the shipped project."""


class ExportRequest(TypedDict):
    """The request of the remote call that writes a data set out as shards."""

    config: str
    workers: int
    folder: str


class InspectionRequest(TypedDict):
    """The request of the remote call that checks a pretrained run's model and data."""

    config: str


class InspectionResult(TypedDict):
    """The settings that the model and the data decide, and a preview of any text data."""

    labels: list[str] | None
    max_length: int | None
    preview: DataPreview | None


class WeightsRequest(TypedDict):
    """The request of the remote call that gets a pretrained model's weights on a host."""

    name: str | None
    """The model's name on the Hub, or None to look for the weights in `folder`."""
    revision: str
    folder: str


ModelKind = Literal["transformers", "peft", "state_dict"]


class ModelExportRequest(TypedDict):
    """The request of the remote call that saves a run's model for `dlctl export`."""

    config: str
    files: dict[str, str]
    """The path of each of the run's weights files, by its name."""
    source: str
    folder: str
    merge: bool


class ModelExportResult(TypedDict):
    """What that call has saved."""

    kind: ModelKind
    warnings: list[str]


@final
class RunFileModelSource(TypedDict):
    """Tells a replica to build its model from a run file, given as YAML."""

    config: str


@final
class CallerModelSource(TypedDict):
    """Tells a replica to build its model with the pickled functions of a Python caller."""

    folder: str
    """The caller's working directory."""
    path: list[str]
    """The caller's `sys.path`."""


ModelSource = RunFileModelSource | CallerModelSource


class ReplicaTaskSpec(TypedDict):
    """The spec of a task that serves one replica of a model."""

    model_source: ModelSource
    files: dict[str, str]
    """The path of each weights file, relative to the agent's folder."""
    weights_source: str
    """Where the weights came from, for messages."""
    socket: str
    """The name of the Unix socket to listen on."""
    device: str
    threads: int
    batch_limit: int
    engine: str
    """For a language model, the value of `--engine`."""
    tokens_per_request: int
    """For a language model, the tokens of KV cache for each request of a full batch."""


TaskSpec = TrainingTaskSpec | ScriptTaskSpec | RemoteCallSpec | ReplicaTaskSpec
