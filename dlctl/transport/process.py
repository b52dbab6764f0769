"""The transport for a process on this machine: a shell for localhost, or the system's ssh."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Sequence

from dlctl.transport.stream import Stream


class ProcessStream(Stream):
    """A stream to a child process.

    Ctrl-C never reaches the child, because the launcher handles it. With `keeps_terminal`, the
    child can still prompt on the terminal.
    """

    def __init__(self, command: Sequence[str], *, keeps_terminal: bool = False) -> None:
        # These are not pipes, because only a socket can be shut down while a thread waits on it.
        self.socket, child_data = socket.socketpair()
        self._stderr, child_stderr = socket.socketpair()
        if keeps_terminal:
            command = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
        with child_data, child_stderr:
            self._process = subprocess.Popen(
                command,
                stdin=child_data.fileno(),
                stdout=child_data.fileno(),
                stderr=child_stderr.fileno(),
                start_new_session=not keeps_terminal,
            )
        super().__init__(self._stderr.recv)

    def receive(self, limit: int) -> bytes:
        return self.socket.recv(limit)

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for connection in (self.socket, self._stderr):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()
