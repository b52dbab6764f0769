"""The process at the far end of a channel. It starts or finds the agent, and carries its bytes.

The agent is a process apart, so that it outlives the channel.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import threading
from pathlib import Path

from ..protocol.frames import encode_frame
from ..protocol.paths import LOCK, PERSISTENT_DIRS, SOCKET, agents_folder
from .cleanup import clear
from .storage.script_workdir import preserve_workdir


def main(name: str, create: bool, task_socket: str | None) -> None:
    """With `task_socket`, the bytes go to one of the agent's tasks instead."""
    folder = agents_folder() / name
    try:
        if create:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        os.chdir(folder)
        if create:
            _start_agent(folder)
        agent = socket.socket(socket.AF_UNIX)  # after the fork, or the agent would hold it open
        agent.connect(task_socket or SOCKET)
    except OSError as error:
        is_gone = not create and isinstance(error, FileNotFoundError | ConnectionRefusedError)
        os.write(1, encode_frame({"gone" if is_gone else "refused": f"{folder}: {error.strerror}"}))
        sys.exit(1)
    os.write(1, encode_frame({"attached": True}))
    threading.Thread(target=_carry_to, args=(agent,), daemon=True).start()
    with contextlib.suppress(OSError):
        while data := agent.recv(1 << 16):
            while data:
                data = data[os.write(1, data) :]
    os._exit(0)


def _carry_to(agent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            agent.sendall(data)
    os._exit(0)


def _start_agent(folder: Path) -> None:
    """Unless one is there. The agent keeps the lock, by which others know that it lives."""
    with open(LOCK, "a") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            pass  # some network file systems have no locks
        preserve_workdir(folder)
        clear(Path(), (*PERSISTENT_DIRS, LOCK))  # what one left that went down with its host
        listener.bind(SOCKET)
        listener.listen()
        if os.fork():
            return
        try:
            os.setsid()
            # sshd keeps a channel open for as long as any process holds its pipes.
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nothing, descriptor)
            from .daemon import Agent

            Agent(listener).serve()
        finally:
            os._exit(0)
