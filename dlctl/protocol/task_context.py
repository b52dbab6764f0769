"""A task's connection to its agent, and the timeouts that both ends and the supervisor share."""

from __future__ import annotations

import json
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar, cast

if TYPE_CHECKING:  # the agent imports this module, and starts sooner without compiling these
    from .commands import TaskCommand
    from .task_events import TaskMessage
    from .task_specs import TaskSpec

HALT_ACK_SECONDS = 2
"""How long a task has, after the `halt` command, to report that it is saving."""
SAVE_TIMEOUT_SECONDS = 600
"""How long such a save may take before the task is killed."""
DETACHED_TIMEOUT_SECONDS = 7 * 24 * 3600
"""How long a detached run waits for a supervisor."""
CALL_PREFIX = "(call)"
"""The name of a task that makes a remote call starts with this, and no job's name can."""

Spec = TypeVar("Spec", bound="TaskSpec", covariant=True)


class TaskContext(Generic[Spec]):
    """The argument of a task's entry point: the task's spec, and its socket to the agent."""

    def __init__(
        self,
        connection: socket.socket,
        listener: socket.socket | None,
        folder: Path,
        spec: Spec,
        key: str,
    ) -> None:
        self.key = key
        """The secret that all of the launch's tasks share. It is not in `spec`, which travels."""
        self.listener = listener
        """The listening socket that the agent reserved for this task's server."""
        self.folder = folder
        """The agent's folder, which holds the shipped project and what the launcher fetches."""
        self.spec = spec
        """What the launcher asks this task to do."""
        self._connection = connection
        self._send_lock = threading.Lock()

    def commands(self) -> Iterator[TaskCommand]:
        """Yield the agent's commands as they arrive, until the agent closes the socket."""
        return cast("Iterator[TaskCommand]", map(str.strip, self._connection.makefile()))

    def emit(self, message: TaskMessage) -> None:
        """Send an event or a heartbeat to the agent. Any thread may call this."""
        line = json.dumps({"time": time.time(), **message}).encode() + b"\n"
        with self._send_lock:
            self._connection.sendall(line)
