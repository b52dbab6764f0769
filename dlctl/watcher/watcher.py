"""This module has the thread that samples a script a few times a second."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import sys
import threading
import time
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dlctl import torch_compat
from dlctl.protocol.stack_dumps import StackDumps
from dlctl.protocol.task_events import WatcherError, WatcherReport
from dlctl.watcher.gloo_exit import wait_for_gloo_threads
from dlctl.watcher.steps import StepCounter

_INTERVAL_SECONDS = 0.25
_RECORDER_SECONDS = 1.0
"""The flight recorder is read only once the main thread has stood still for this long."""
_TORCH = os.path.dirname(torch.__file__) + os.sep
_WAITING_FILES = tuple(
    os.path.join(_TORCH, name)
    for name in (
        "distributed/distributed_c10d.py",
        "distributed/rendezvous.py",
        "distributed/utils.py",
        "nn/parallel/distributed.py",
    )
)


class Watcher:
    """Reports a script's steps, its counts of collectives, and what it is waiting in.

    It patches nothing. The script's own thread only runs one small hook after each optimizer step.
    """

    def __init__(self, channel: int, stacks: StackDumps) -> None:
        self._channel, self._stacks = socket.socket(fileno=channel), stacks
        self._channel.setblocking(True)
        self._counter, self._pid = StepCounter(), os.getpid()
        self._sampling = threading.Lock()
        self._position: object = None
        self._position_since = self._recorder_read_at = time.monotonic()
        self._has_pending_collective = False

    def start(self) -> None:
        register_optimizer_step_post_hook(self._counter)
        atexit.register(wait_for_gloo_threads)
        atexit.register(self._stop)
        threading.Thread(target=self._run, name="dlctl-watcher", daemon=True).start()

    def _stop(self) -> None:
        """Park the thread for good. Inside torch's C++ code, it would abort Python's exit."""
        if os.getpid() == self._pid and self._sampling.acquire(timeout=1):
            self._send(self._report(None, {}))

    def _run(self) -> None:
        try:
            while True:
                with self._sampling:
                    self._stacks.dump_if_requested()
                    self._send(self._sample())
                time.sleep(_INTERVAL_SECONDS)
        except Exception as error:
            self._send({"error": repr(error)})

    def _send(self, message: WatcherReport | WatcherError) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _report(self, waits_in: str | None, counts: dict[str, int]) -> WatcherReport:
        return {
            "steps": self._counter.steps,
            "last_step_at": None if self._counter.is_hidden else self._counter.last_step_at,
            "collectives": counts,
            "waits_in": waits_in,
            "unmoved_since": self._position_since,
        }

    def _sample(self) -> WatcherReport:
        now, counts = time.monotonic(), torch_compat.collective_counts()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None:
            return self._report(None, counts)
        position = frame.f_code, frame.f_lasti, self._counter.steps, counts
        if position != self._position:
            self._position, self._has_pending_collective = position, False
            self._position_since = self._recorder_read_at = now
        # DDP's backward pass, `work.wait()` and a read from a GPU all wait outside those files.
        is_in_torch_distributed = frame.f_code.co_filename in _WAITING_FILES
        if not is_in_torch_distributed and now - self._recorder_read_at >= _RECORDER_SECONDS:
            self._recorder_read_at = now
            self._has_pending_collective = torch_compat.has_pending_collective()
        is_waiting = is_in_torch_distributed or self._has_pending_collective
        return self._report(_name_of_call(frame) if is_waiting else None, counts)


def _name_of_call(innermost: FrameType) -> str:
    """Name the function of torch in which the main thread waits, such as `all_reduce`."""
    names = []
    frame: FrameType | None = innermost
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    if "backward" in names:
        return "the backward pass"
    if "_call_impl" in names:
        return "the forward pass"
    if names[-1:] == ["__init__"]:
        return "the wrapping of the model"
    public = [name for name in names if name[0].isalpha() and name != "wrapper"]
    return public[-1] if public else "a collective"
