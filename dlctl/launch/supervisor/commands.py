"""What the supervisor asks its driver to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dlctl.errors import DlctlError
from dlctl.launch.supervisor.failure_detector import Fault
from dlctl.protocol.checkpoint_layout import CheckpointId


@dataclass(frozen=True)
class StartGeneration:
    number: int
    hosts: tuple[str, ...]
    not_after: CheckpointId | None = None
    """The newest state that it may go on from."""


@dataclass(frozen=True)
class SignalTasks:
    word: str
    """`pause`: save together at the next chance. `halt`: each save what it has committed."""
    generation: int


@dataclass(frozen=True)
class KillTasks:
    """The tasks of this generation and those before: all, or these, or those of this host."""

    generation: int
    tasks: tuple[str, ...] | None = None
    host: str | None = None


@dataclass(frozen=True)
class ProbeNetwork:
    """Find which of these hosts cannot reach each other."""

    hosts: tuple[str, ...]


@dataclass(frozen=True)
class ProvisionHost:
    """Give this host a new agent, and all that tasks need."""

    host: str


@dataclass(frozen=True)
class ReportFault:
    fault: Fault
    goes_on: bool


@dataclass(frozen=True)
class RecordEvent:
    type: str
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FetchResults:
    """Fetch the trained model."""


@dataclass(frozen=True)
class Finish:
    error: DlctlError | None


SupervisorCommand = (
    StartGeneration
    | SignalTasks
    | KillTasks
    | ProbeNetwork
    | ProvisionHost
    | ReportFault
    | RecordEvent
    | FetchResults
    | Finish
)
