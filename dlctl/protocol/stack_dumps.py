"""This module has both ends of the way in which an agent gets a task's Python stacks.

The agent creates a request file, which one of the task's threads answers. That needs the GIL, so
no other thread can change its frames meanwhile. If the request goes unanswered, the GIL is stuck,
and it is safe to have faulthandler dump the stacks from a signal handler.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time

_SIGNAL = signal.SIGURG  # a process without a handler ignores it
_ANSWER_SECONDS, _SIGNAL_SECONDS = 0.7, 0.2


def stack_file(folder: os.PathLike[str], task: str) -> str:
    return os.path.join(folder, f"stack-{task}")


class StackDumps:
    """The task's end. Call `dump_if_requested` from any thread, a few times a second."""

    def __init__(self, path: str) -> None:
        self._request = f"{path}.request"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(_SIGNAL, self._file)

    def dump_if_requested(self) -> None:
        if os.path.exists(self._request):
            faulthandler.dump_traceback(self._file)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._request)


def request_dump(path: str, pid: int) -> str:
    """Return the stacks of a process's threads, or nothing if it has made no `StackDumps`."""
    request, deadline = f"{path}.request", time.monotonic() + _ANSWER_SECONDS
    try:
        os.truncate(path, 0)
        os.close(os.open(request, os.O_WRONLY | os.O_CREAT, 0o600))
        while os.path.exists(request) and time.monotonic() < deadline:
            time.sleep(0.01)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(request)
            os.kill(pid, _SIGNAL)
            time.sleep(_SIGNAL_SECONDS)
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
