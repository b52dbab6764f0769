"""Tells the agent, a few times a second, whether this task moves or waits for others."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed

import dlctl.distributed
from dlctl.protocol.task_context import STACK_SIGNAL, TaskContext, stack_file
from dlctl.training.runtime.reporter import Reporter

_SECONDS = 0.25
_EXCHANGES = tuple(
    os.path.dirname(m.__file__ or "") + os.sep for m in (torch.distributed, dlctl.distributed)
)
_BUSY_SHARE = 0.05
_LEAST_LATE = 1.0


class Heartbeat:
    """This is a task's heartbeat. `device_is_busy` says that a GPU may be in a collective."""

    def __init__(
        self,
        link: TaskContext,
        reporter: Reporter,
        task: str,
        role: str,
        device_is_busy: Callable[[], bool],
    ) -> None:
        self._device_is_busy = device_is_busy
        self._link, self._reporter, self._role = link, reporter, role
        self._is_waiting = False
        self._stack = stack_file(link.folder, task).open("w")
        faulthandler.register(STACK_SIGNAL, self._stack)  # it works while a thread holds the GIL
        threading.Thread(target=self._beat, daemon=True).start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait on another task that is not in torch.distributed."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def _beat(self) -> None:
        timeline = self._reporter.timeline
        moved = waiting_since = time.monotonic()
        used, was_waiting = time.process_time(), False
        with contextlib.suppress(OSError):
            while True:
                now, is_waiting = time.monotonic(), self._waits_for_others()
                if timeline.moved != moved:
                    moved, used = timeline.moved, time.process_time()
                if not (is_waiting and was_waiting) or waiting_since < moved:
                    waiting_since = max(moved, now - _SECONDS) if is_waiting else now
                still, was_waiting = max(0.0, now - moved), is_waiting
                self._link.emit(
                    "pulse",
                    role=self._role,
                    step=self._reporter.step,
                    phase=timeline.phase,
                    still=still,
                    waited=max(0.0, now - waiting_since),
                    busy=time.process_time() - used > _BUSY_SHARE * still,
                    longest=timeline.longest.get(timeline.phase),
                    longest_wait=timeline.longest_wait,
                )
                time.sleep(_SECONDS)

    def _waits_for_others(self) -> bool:
        timeline = self._reporter.timeline
        if self._is_waiting or timeline.kind in ("communication", "waiting"):
            return True
        # NCCL's calls return at once, and the host blocks later, wherever it reads from the GPU.
        is_late = time.monotonic() - timeline.moved > max(_LEAST_LATE, 3 * timeline.longest_work)
        if is_late and self._device_is_busy():
            return True
        # In setting up, or in a collective of the user's own.
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code.co_filename == threading.__file__:
            frame = frame.f_back
        return frame is not None and frame.f_code.co_filename.startswith(_EXCHANGES)
