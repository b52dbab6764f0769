"""The frames that a supervisor and an agent exchange over a channel. The keys are frozen.

The relay first reports whether it found the agent. The supervisor then sends `Hello`, and after
it calls and control frames. The agent sends replies, and streams its spool: the tasks' events, as
lines of JSON (task_events.py has their types). A frame's kind is known by a key that only it has.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, final

if TYPE_CHECKING:
    from .failover import Vote
    from .gpu_usage import Claimant
    from .task_events import Heartbeat

SpoolOffsets = dict[str, int]
"""How many bytes of each spool the supervisor has handled, by the spool's ID."""


# From the launcher to the relay, and back


class RelayArguments(TypedDict):
    """Tells the relay what to connect the channel to."""

    name: str
    """The agent's name."""
    create: bool
    """Whether to start the agent if it is not running."""
    task_socket: str | None
    """The name of a task's Unix socket, to connect to in place of the agent."""


class RelayStatus(TypedDict, total=False):
    """The relay's only frame, with one of `attached`, `gone` and `refused`."""

    attached: Literal[True]
    gone: str
    """There is no such agent."""
    vote: Vote | None
    """The last supervisor of the agent that is gone."""
    refused: str
    """The agent's folder, and why it cannot be used."""


# From a supervisor to the agent


class _OptionalLeaseFields(TypedDict, total=False):
    key: str
    """The run's key, by which hosts admit each other. Only the launcher sends it, over SSH."""
    claimant: Claimant
    """Who the agent claims GPUs for."""
    has_standbys: bool
    """Whether the hosts elect a supervisor when they have none. See failover.py."""
    host: str
    """The host that the supervisor runs on, unless it is the launcher."""
    reconnect: float
    """The seconds that an attached run waits for a new channel after its channel has closed."""
    keep: int
    """How many checkpoints the agent keeps while it has no supervisor. Scripts have none."""
    discards_output: bool
    """Whether the agent may drop the handled part of its spool, as a long-running server needs."""


class Lease(_OptionalLeaseFields):
    """Says who supervises an agent, and what the agent does when that supervisor is away."""

    supervisor: str
    """A random ID of the supervisor's process."""
    term: int
    """The supervisor epoch. An agent refuses a supervisor whose epoch is older than its own."""
    detached: bool
    """Whether the run continues without a supervisor."""
    patience: float
    """The seconds of silence from the supervisor after which an attached run is halted."""


@final
class Hello(Lease):
    """A supervisor's first frame. The agent streams its spool from the given offset."""

    offsets: SpoolOffsets


class _OptionalPeekFields(TypedDict, total=False):
    stacks: bool
    """Asks for the tasks' stacks in place of the spool. dlctl 0.1.0 ignores this."""


@final
class Peek(_OptionalPeekFields):
    """A first frame that asks for the spool so far, without becoming the agent's supervisor."""

    peek: Literal[True]
    offsets: SpoolOffsets


@final
class Dismiss(TypedDict):
    """A first frame by which another agent on the host makes this one exit."""

    dismiss: Literal[True]


class _OptionalRequestFields(TypedDict, total=False):
    vote_for: Lease
    """Asks the agent to leave its supervisor for this one."""
    read: tuple[int, int, int]
    """Asks for bytes of a segment, by its epoch, an offset and a size."""


@final
class JournalRequest(_OptionalRequestFields):
    """A channel's first frame, after which only more of its kind may come."""

    journal: Literal[True]


class HostSupervisorSpec(TypedDict):
    """What an agent tells the supervisor that it starts. It comes on stdin, as it holds the key."""

    host: str
    run_file: str
    key: str
    lease: Lease
    """The last supervisor's lease, whose limits the new one keeps."""


OpeningFrame = Hello | Peek | Dismiss | JournalRequest


@final
class Request(TypedDict):
    """One call, as `rpc.Call.to_wire` encodes it."""

    call: str
    id: int
    arguments: dict[str, object]


@final
class Acknowledgement(TypedDict):
    """The supervisor has handled the spool up to this offset."""

    handled: int


@final
class KeepAlive(TypedDict):
    """The supervisor's heartbeat."""

    beat: Literal[True]


@final
class Detach(TypedDict):
    """From now on, the run continues without a supervisor."""

    detach: Literal[True]


@final
class Resign(TypedDict):
    """The launcher has been replaced, so the closing of its channel must not stop the run."""

    resign: Literal[True]


@final
class Shutdown(TypedDict):
    """Tells the agent to kill its tasks and exit. With `keep`, checkpoints and outputs stay."""

    goodbye: Literal[True]
    keep: bool


SupervisorFrame = Request | Acknowledgement | KeepAlive | Detach | Resign | Shutdown


# From the agent to its supervisor


class LogLine(TypedDict):
    """One line that the agent has logged, with secrets redacted."""

    level: int
    text: str
    age: float
    """The seconds that the line waited to be sent."""


class _CarriesLogs(TypedDict, total=False):
    logs: list[LogLine]


class _OptionalResponseFields(_CarriesLogs, total=False):
    result: Any
    """The reply, of the type that the call declares."""
    is_blob: Literal[True]
    """The reply is the frame's raw bytes."""
    error: str
    errno: str | None
    """The name of the error number, such as ENOSPC, if the error was an OSError."""


@final
class Response(_OptionalResponseFields):
    """The answer to the request whose ID is `reply`. It has `result`, `is_blob` or `error`."""

    reply: int


class _OptionalSpoolFields(_CarriesLogs, total=False):
    end: int
    """The size of the spool."""
    pulses: list[Heartbeat]
    """The latest heartbeat of each task. They are sent a few times a second."""
    stacks: dict[str, str]
    """Each task's stacks as faulthandler prints them, if a `Peek` asked for them."""


@final
class SpoolFrame(_OptionalSpoolFields):
    """A piece of the spool, in the frame's raw bytes. An empty one is the agent's heartbeat."""

    birth: str
    """The spool's ID, which tells it from the spool of an earlier agent with the same name."""
    offset: int


@final
class Replaced(TypedDict):
    """The agent refuses this supervisor, because it has a newer one."""

    replaced: Literal[True]
    host: str | None
    """The host of that supervisor, or None for a launcher. Older agents leave this out."""


AgentFrame = Response | SpoolFrame | Replaced
