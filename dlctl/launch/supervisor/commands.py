"""The commands that the supervisor's state machine returns, and that its driver carries out."""

from __future__ import annotations

from dataclasses import dataclass

from dlctl.errors import DlctlError
from dlctl.launch.supervisor.failure_detector import Fault
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.commands import TaskCommand
from dlctl.protocol.events import GrowingEvent, OutageEvent, RestartingEvent, WaitingEvent


@dataclass(frozen=True)
class StartGeneration:
    """Starts a new generation of tasks on these hosts."""

    number: int
    hosts: tuple[str, ...]
    not_after: CheckpointId | None = None
    """The newest checkpoint that the generation may resume from."""


@dataclass(frozen=True)
class SignalTasks:
    """Sends a command to the tasks of this generation and of earlier ones."""

    command: TaskCommand
    generation: int


@dataclass(frozen=True)
class KillTasks:
    """Kills the tasks of this generation and of earlier ones. `tasks` and `host` narrow that."""

    generation: int
    tasks: tuple[str, ...] | None = None
    host: str | None = None


@dataclass(frozen=True)
class ProbeNetwork:
    """Finds which of these hosts cannot reach each other."""

    hosts: tuple[str, ...]


@dataclass(frozen=True)
class ProvisionHost:
    """Gives a host a new agent, and the code, packages and data that its tasks need."""

    host: str


@dataclass(frozen=True)
class ReportFault:
    """Records a fault, and whether the run continues after it."""

    fault: Fault
    continues: bool


@dataclass(frozen=True)
class WarnOfStall:
    """Warns that a script has stalled. `error` names the task, whose line of code is added."""

    error: DlctlError


@dataclass(frozen=True)
class RecordEvent:
    """Appends an event to events.jsonl."""

    event: RestartingEvent | GrowingEvent | WaitingEvent | OutageEvent


@dataclass(frozen=True)
class FetchResults:
    """Fetches the trained model, or a script's outputs."""


@dataclass(frozen=True)
class Finish:
    """Ends the run. `error` is None if the run succeeded."""

    error: DlctlError | None


SupervisorCommand = (
    StartGeneration
    | SignalTasks
    | KillTasks
    | ProbeNetwork
    | ProvisionHost
    | ReportFault
    | WarnOfStall
    | RecordEvent
    | FetchResults
    | Finish
)
