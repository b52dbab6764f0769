"""A stream to a process on this machine: a shell for localhost, or the system's ssh."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Sequence

from dlctl.transport.stream import Stream


class ProcessStream(Stream):
    """Ctrl-C is for the launcher to act on, so it never reaches the process."""

    def __init__(self, command: Sequence[str], *, keeps_terminal: bool = False) -> None:
        # Sockets and not pipes, as only a socket can be shut down under a waiting thread.
        self.socket, their_data = socket.socketpair()
        self._stderr, their_stderr = socket.socketpair()
        if keeps_terminal:
            command = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
        with their_data, their_stderr:
            self._process = subprocess.Popen(
                command,
                stdin=their_data.fileno(),
                stdout=their_data.fileno(),
                stderr=their_stderr.fileno(),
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
