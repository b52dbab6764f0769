"""The frames that an agent and its fork server exchange. A frame's kind is known by its keys.

A `key` identifies one task of one generation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, final

from .task_specs import TaskSpec


@final
class ForkRequest(TypedDict):
    """Asks for a new task. `rpc.StartTask` explains the fields.

    The task's output pipe, its socket to the agent and any reserved port come as file descriptors.
    """

    key: str
    entry: str
    spec: TaskSpec
    variables: Mapping[str, str]
    gpus: Sequence[int] | None
    secret: str
    """The value of `TaskContext.key`."""


@final
class KillRequest(TypedDict):
    """Asks to kill the tasks with these keys, and their process groups."""

    kill: list[str]


ForkServerRequest = ForkRequest | KillRequest


@final
class Ready(TypedDict):
    """The fork server has imported its modules."""

    ready: Literal[True]


@final
class Forked(TypedDict):
    """The task with this key has been forked."""

    forked: str
    pid: int


@final
class Signalled(TypedDict):
    """A signal has stopped or continued the task with this key."""

    signalled: str
    stopped: bool


class _OptionalEndedFields(TypedDict, total=False):
    reason: str


@final
class Ended(_OptionalEndedFields):
    """The task with this key has exited, or could not be forked for this `reason`."""

    ended: str
    code: int


ForkServerReport = Ready | Forked | Signalled | Ended


class WarmRequest(TypedDict):
    """Tells a warm parent's new child what to run. Its three streams come as file descriptors."""

    entry: str
    """A function with no arguments, as `module:function`."""
    arguments: list[str]
    """What follows the program's name in `sys.argv`."""
    folder: str
    variables: Mapping[str, str]
    """The variables that the parent lacks: the run's secrets, and those of its login."""


class WarmReport(TypedDict, total=False):
    """A warm parent sends its new child's `pid`, and later that child's exit `code`."""

    pid: int
    code: int
