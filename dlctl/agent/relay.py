"""The process at the host's end of a channel. It starts or finds the agent, and forwards bytes.

The agent is a separate process, so that it outlives the channel.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.frames import encode_frame
from ..protocol.paths import LOCK, PERSISTENT_DIRS, SOCKET, agents_folder

if TYPE_CHECKING:
    from ..protocol.session import RelayStatus


def main(name: str, create: bool, task_socket: str | None) -> None:
    """Connect stdin and stdout to the agent. `session.RelayArguments` explains the arguments."""
    folder = agents_folder() / name
    try:
        if create:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        os.chdir(folder)
        if create:
            _start_agent(folder)
        agent = socket.socket(socket.AF_UNIX)  # made after the fork, so the agent has no copy
        agent.connect(task_socket or SOCKET)
    except OSError as error:
        from .journal_files import JournalFiles

        is_gone = not create and isinstance(error, FileNotFoundError | ConnectionRefusedError)
        reason = f"{folder}: {error.strerror}"
        _report(
            {"gone": reason, "vote": JournalFiles(folder).vote} if is_gone else {"refused": reason}
        )
        sys.exit(1)
    _report({"attached": True})
    threading.Thread(target=_forward_stdin, args=(agent,), daemon=True).start()
    with contextlib.suppress(OSError):
        while data := agent.recv(1 << 16):
            while data:
                data = data[os.write(1, data) :]
    os._exit(0)


def _report(status: RelayStatus) -> None:
    os.write(1, encode_frame(status))


def _forward_stdin(agent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            agent.sendall(data)
    os._exit(0)


def _start_agent(folder: Path) -> None:
    """Fork the agent, unless it is running. The agent inherits the lock, which shows that it is."""
    # These imports are slow, as they compile source, and a relay that only reconnects skips them.
    from .cleanup import clear_folder
    from .storage.script_workdir import preserve_workdir

    with open(LOCK, "a") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            pass  # some network file systems have no locks
        # An earlier agent with this name may have gone down with its host, and left files.
        preserve_workdir(folder)
        clear_folder(Path(), keep=(*PERSISTENT_DIRS, LOCK))
        listener.bind(SOCKET)
        listener.listen()
        if os.fork():
            return
        try:
            os.setsid()
            # sshd keeps a channel open for as long as any process holds its pipes.
            devnull = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(devnull, descriptor)
            from .daemon import Agent

            Agent(listener).serve()
        finally:
            os._exit(0)
