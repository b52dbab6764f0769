"""This module keeps gloo from aborting a script that has finished.

gloo's worker threads take the GIL to free a collective's tensors, after the script has its result.
If Python has begun to shut down by then, the process dies of SIGABRT, with "terminate called
without an active exception". `destroy_process_group` does not end those threads after DDP.
"""

from __future__ import annotations

import contextlib
import glob
import time
from pathlib import Path

from dlctl.torch_compat import GLOO_WORKER_THREAD

_POLL_SECONDS, _MAX_WAIT_SECONDS = 0.005, 10


def wait_for_gloo_threads() -> None:
    """Wait until gloo's worker threads are idle. Only Linux can tell."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    # One look can miss a thread that is waiting for the GIL, so it takes two in a row.
    idle_looks = 0
    while idle_looks < 2 and time.monotonic() < deadline and (states := _thread_states()):
        idle_looks = idle_looks + 1 if states == {b"S"} else 0
        time.sleep(_POLL_SECONDS)


def _thread_states() -> set[bytes]:
    """Return the states of the worker threads, as `ps` shows them. S means asleep."""
    states, name = set(), f"({GLOO_WORKER_THREAD}) ".encode()
    for path in glob.iglob("/proc/self/task/*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if rest := Path(path).read_bytes().partition(name)[2]:
                states.add(rest[:1])
    return states
