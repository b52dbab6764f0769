"""The calls that a launcher can make to an agent, each with the type of its reply.

`AgentClient.call(ListFiles(folder="outputs"))` sends a call, and agent/rpc_handlers.py carries it
out. A path in a call is relative to the agent's folder. session.py has the frames that carry calls,
and those in which an agent streams events, heartbeats and log lines. script_rpc.py, failover.py
and gpu_usage.py have more calls.

The method names and JSON keys are frozen, because a newer launcher takes over the agents of older
releases. The Python names are not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, TypedDict, TypeVar

from .checkpoint_layout import CheckpointListing, PartManifest

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    from .commands import TaskCommand
    from .host_facts import HostFacts  # noqa: F401  # ruff does not see its use in a base class
    from .task_specs import TaskSpec
else:

    def dataclass_transform(**options):  # in `typing` from Python 3.11
        return lambda cls: cls


Reply = TypeVar("Reply")
Fields = ParamSpec("Fields")

HANDLERS: dict[object, Callable[..., Any]] = {}
"""In an agent, the method that carries out each class of call. `handles` fills this in."""
_CALLS_BY_METHOD: dict[str, type[Call[Any]]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Call(Generic[Reply]):
    """The base class of all calls. To a type checker, a subclass is a frozen dataclass.

    Real dataclasses would add about 30 ms to the start of every agent. A subclass names its
    `method`, and in `keys` the JSON key of each field that has another name there.
    """

    method: ClassVar[str]
    _keys: ClassVar[Mapping[str, str]]

    def __init_subclass__(cls, method: str, keys: Mapping[str, str] | None = None) -> None:
        super().__init_subclass__()
        cls.method, cls._keys = method, keys or {}
        _CALLS_BY_METHOD[method] = cls

    if not TYPE_CHECKING:  # otherwise a call without fields would accept any keyword

        def __init__(self, **fields: object) -> None:
            vars(self).update(fields)

    def to_wire(self) -> tuple[dict[str, object], bytes]:
        """Return the JSON arguments, and the `blob` field, which travels as raw bytes."""
        fields = dict(vars(self))
        blob = fields.pop("blob", b"")
        return {self._keys.get(name, name): value for name, value in fields.items()}, blob

    @staticmethod
    def from_wire(method: str, arguments: Mapping[str, object], blob: bytes) -> Call[Any]:
        """Rebuild the call that `to_wire` took apart."""
        if method not in _CALLS_BY_METHOD:
            raise ValueError(f"the agent has no call named {method}")
        kind = _CALLS_BY_METHOD[method]
        names = {key: name for name, key in kind._keys.items()}
        fields = {names.get(key, key): value for key, value in arguments.items()}
        return kind(**fields, **({"blob": blob} if blob else {}))


def handles(
    kind: Callable[Fields, Call[Reply]],
) -> Callable[[Callable[Concatenate[Any, Fields], Reply]], Callable[..., Reply]]:
    """Register a call's handler. mypy checks that it takes the fields and returns the reply."""

    def register(handler: Callable[..., Reply]) -> Callable[..., Reply]:
        HANDLERS[kind] = handler
        return handler

    return register


# The host and its Python


class ProbeHost(Call["HostFacts"], method="probe", keys={"secret_names": "hidden"}):
    """Describes the host, as tasks with these extra environment variables would find it."""

    libraries: list[str]
    """The modules to look for."""
    variables: Mapping[str, str]
    secret_names: list[str]
    """The variables whose values the agent must redact from now on."""
    logs_in: bool
    """Whether this call and all later ones use the environment of the user's login shell."""


class ReadClock(Call[float], method="clock"):
    """Returns the host's monotonic clock, or its wall clock."""

    wall: bool = False


class _OptionalInstallFields(TypedDict, total=False):
    local: str
    """The digest of the project files that `lines` name, so that an edit causes a new install."""


class InstallSpec(_OptionalInstallFields):
    """What to install into one virtual environment. Equal specs share a cached environment."""

    lines: list[str]
    """The lines of a requirements file."""
    constraints: list[str]
    """The lines of a constraints file."""
    kept: dict[str, str]
    """The versions of the host's own packages that the installer must not replace."""
    installs_torch: bool


class InstallPackages(Call[None], method="install", keys={"spec": "order"}):
    """Builds a virtual environment on top of the current Python, and makes tasks run in it."""

    spec: InstallSpec
    pip: str | None
    """The digest of a cached tree that holds pip, for a Python that has none."""
    variables: Mapping[str, str]
    for_supervisor: bool = False
    """Whether only a supervisor on this host runs in it, and the tasks do not."""


class ReadInstallProgress(Call[str], method="install_progress"):
    """Returns the last line that the installer has printed."""


class ClaimGpus(Call[list[str]], method="claim_gpus"):
    """Locks these GPUs until the agent exits. Returns those that others hold or wait for."""

    devices: list[str]
    skips_queue: bool = False
    """True for a run that had these GPUs before, and is getting its host back."""


class ReleaseGpus(Call[None], method="release_gpus"):
    """Unlocks those of these GPUs that the agent holds."""

    devices: list[str]


class CommandResult(TypedDict):
    """How a command ended. A `code` of 127 means that it was not found."""

    code: int
    stdout: str
    stderr: str


class RunCommand(Call[CommandResult], method="run_command"):
    """Runs a command in the agent's folder, with the login's variables and these."""

    command: list[str]
    stdin: str
    variables: Mapping[str, str]


# Files


PackContents = list[tuple[str, int]]
"""The digest and size of each file in a pack, which is the files' bytes end to end."""


class WriteChunk(Call[None], method="write_chunk"):
    """Writes bytes into a file, and creates the file and its folders if needed."""

    path: str
    offset: int
    blob: bytes
    """The bytes, compressed with zlib."""


class ReadChunk(Call[bytes], method="read_chunk"):
    """Returns up to `size` bytes of a file."""

    path: str
    offset: int
    size: int


class ListFiles(Call[dict[str, tuple[int, str]]], method="list_files"):
    """Returns the size and digest of each file below a folder."""

    folder: str


class RemoveFolder(Call[None], method="discard"):
    """Removes a folder and its contents, if it exists."""

    folder: str


class UnpackFiles(Call[None], method="unpack"):
    """Moves the files of an uploaded pack into the host's blob store."""

    pack: str
    contents: PackContents


class CheckOutTree(Call[list[str]], method="check_out"):
    """Copies a tree of files out of the blob store, or returns the digests that the store lacks."""

    tree: str
    """The digest of the tree's listing."""
    destination: str
    read_only: bool
    """Whether the files may be hard links into the store."""


class CacheTree(Call[list[str]], method="shelve"):
    """Like `CheckOutTree`, but into the build cache, where later runs reuse the compiled files."""

    tree: str


# The network


BeaconAddress = tuple[str, int, str]
"""The address, port and token of a beacon: a listener by which hosts test their links."""


class OpenBeacon(Call[tuple[str, int]], method="open_beacon"):
    """Opens the host's one beacon on a free port. Returns its address and port."""

    address: str
    token: str


class CloseBeacon(Call[None], method="close_beacon"):
    """Closes the host's beacon, if it has one."""


class ReachBeacons(Call[list[str | None]], method="reach"):
    """Connects to each beacon. Returns why each one cannot be reached, or None where it can."""

    beacons: Sequence[BeaconAddress]
    seconds: float


class MeasureLink(Call[float], method="measure_link"):
    """Sends data to a beacon for this long. Returns the speed in bytes a second."""

    beacon: BeaconAddress
    seconds: float


class ReservePort(Call[int], method="reserve_port"):
    """Listens on a port until the task next starts and inherits the socket. Returns the port."""

    task: str
    address: str
    port: int
    """0 picks a free port."""


class ReleasePorts(Call[None], method="release_ports"):
    """Closes these tasks' reserved ports, so that a script can bind them itself."""

    tasks: list[str]


# Tasks


class WarmSettings(TypedDict):
    """Which warm parent a run may use, and for how long the run keeps one."""

    modules: list[str]
    secret_names: list[str]
    keep_seconds: float
    """With 0, the run starts no warm parent, and does not prolong one."""


class StartForkServer(Call[None], method="warm_up"):
    """Starts the fork server unless it is running, and replies once it has imported `modules`."""

    library: str
    """The digest of the cached tree that holds dlctl's code."""
    modules: list[str]
    variables: Mapping[str, str]
    warm: WarmSettings | None = None
    """With these, the fork server comes from a warm parent if there is one."""


class ListWarmParents(Call[list[float]], method="list_warm"):
    """Returns the seconds for which each of the host's warm parents will stay."""


class EndWarmParents(Call[int], method="end_warm"):
    """Ends the host's warm parents, and returns their number."""


class StartTask(Call[None], method="start_task", keys={"spec": "order"}):
    """Kills the tasks of earlier generations, and forks a new task."""

    task: str
    generation: int
    entry: str
    """The function to run, as `module:function`. Its argument is a `TaskContext`."""
    spec: TaskSpec
    variables: Mapping[str, str]
    gpus: Sequence[int] | None = None
    """The indexes of the GPUs that the task sees, in order, or None for all."""


class SignalTasks(Call[None], method="tell_tasks", keys={"command": "word"}):
    """Sends a command to all tasks of generation `up_to` and earlier."""

    command: TaskCommand
    up_to: int


class KillTasks(Call[None], method="kill_tasks"):
    """Kills tasks, by default all, and waits a few seconds for them to end."""

    up_to: int | None = None
    """The last generation to kill, so that a call that arrives late spares newer tasks."""
    names: Sequence[str] | None = None


class DumpStack(Call[str], method="stack_of"):
    """Returns the stacks of a task's threads, as faulthandler prints them."""

    task: str


# Checkpoints


class ListCheckpoints(Call[CheckpointListing], method="list_checkpoints"):
    """Returns the manifests of all checkpoint parts on the host."""


class VerifyCheckpointPart(Call[str | None], method="check_part"):
    """Returns what is wrong with a part, or None. Removes a damaged part to make way for a copy."""

    checkpoint: str
    part: str


class WritePartManifest(Call[None], method="label_part", keys={"manifest": "label"}):
    """Completes an uploaded checkpoint part by writing its manifest."""

    checkpoint: str
    part: str
    manifest: PartManifest


class RemoveCheckpoints(Call[None], method="remove_checkpoints"):
    """Removes these checkpoints from the host."""

    names: list[str]


# Other agents on the same host, each given by its name


class InheritFiles(Call[bool], method="inherit"):
    """Takes over the checkpoints and outputs that the run's earlier agents left.

    Returns false if one of those agents is still running after `seconds`.
    """

    agents: list[str]
    seconds: float


class StopAgents(Call[None], method="dismiss"):
    """Stops agents that were disconnected when their runs ended, and so are still waiting."""

    agents: list[str]


class RemoveAgentFolders(Call[None], method="forget"):
    """Removes the folders of these agents, except for any that is still running."""

    agents: list[str]


class CleanResult(TypedDict):
    """What `CleanHost` did."""

    removed: int
    """The number of agent folders removed."""
    running: int
    """The number of agent folders kept."""
    bytes: int


class CleanHost(Call[CleanResult], method="clean"):
    """Removes the folders of ended agents and, if no agent is left, the caches."""

    spared: list[str]
    """The agents of runs that have not ended. Their folders stay even if the agents have exited."""
    unfetched: Sequence[str] = ()
    """The agents of runs whose launchers have died. Theirs stay if a host has carried on since."""
