"""A task's line to its agent."""

from __future__ import annotations

import json
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HALT_ACK_SECONDS = 2
"""How long a task that is told to halt has to say that it is saving."""
SAVE_TIMEOUT_SECONDS = 600
DETACHED_TIMEOUT_SECONDS = 7 * 24 * 3600
"""How long a detached run waits for a supervisor."""
STACK_SIGNAL = signal.SIGURG  # ignored by a process that does not expect it


def stack_file(folder: Path, task: str) -> Path:
    return folder / f"stack-{task}"


class TaskContext:
    def __init__(
        self,
        connection: socket.socket,
        listener: socket.socket | None,
        folder: Path,
        order: dict[str, Any],
    ) -> None:
        self.listener = listener
        """The socket that the agent reserved for this task's server."""
        self.folder = folder
        """The agent's folder, which holds the shipped project and what the launcher fetches."""
        self.spec = order
        """What the launcher asks of this task."""
        self._connection = connection
        self._sending = threading.Lock()

    def commands(self) -> Iterator[str]:
        """What the agent says: `pause`, `halt` or `save`."""
        return map(str.strip, self._connection.makefile())

    def emit(self, type: str, **fields: Any) -> None:
        line = json.dumps({"time": time.time(), "type": type, **fields}).encode() + b"\n"
        with self._sending:
            self._connection.sendall(line)
