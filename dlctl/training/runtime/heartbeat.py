"""The heartbeat tells the agent, a few times a second, whether this task works or waits."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed

import dlctl.distributed
from dlctl.distributed import collectives
from dlctl.protocol.stack_dumps import StackDumps, stack_file
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_events import Role
from dlctl.protocol.task_specs import TrainingTaskSpec
from dlctl.training.runtime.reporter import Reporter

_INTERVAL_SECONDS = 0.25
# A main thread that is running code from these folders is waiting for other tasks.
_COMMUNICATION_FOLDERS = tuple(
    os.path.dirname(package.__file__ or "") + os.sep
    for package in (torch.distributed, dlctl.distributed)
)
# A task counts as busy if it has used the CPU for this share of the time since its last progress.
_BUSY_CPU_SHARE = 0.05
_MIN_LATE_SECONDS = 1.0


class Heartbeat:
    """A thread that sends this task's heartbeats, from which the supervisor detects a hang.

    `device_is_busy` says whether the task's GPU may be blocked in a collective.
    """

    def __init__(
        self,
        context: TaskContext[TrainingTaskSpec],
        reporter: Reporter,
        task: str,
        role: Role,
        device_is_busy: Callable[[], bool],
    ) -> None:
        self._device_is_busy = device_is_busy
        self._context, self._reporter, self._role = context, reporter, role
        self._is_waiting = False
        self._stacks = StackDumps(stack_file(context.folder, task))
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Hold this while waiting for another task by any means other than torch.distributed."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def _send_heartbeats(self) -> None:
        timeline = self._reporter.timeline
        last_progress = waiting_since = time.monotonic()
        cpu_at_last_progress, was_waiting = time.process_time(), False
        with contextlib.suppress(OSError):
            while True:
                self._stacks.dump_if_requested()
                now, is_waiting = time.monotonic(), self._is_waiting_for_peers()
                if timeline.last_progress != last_progress:
                    last_progress = timeline.last_progress
                    cpu_at_last_progress = time.process_time()
                if not (is_waiting and was_waiting) or waiting_since < last_progress:
                    earliest = max(last_progress, now - _INTERVAL_SECONDS)
                    waiting_since = earliest if is_waiting else now
                since_progress, was_waiting = max(0.0, now - last_progress), is_waiting
                cpu_seconds = time.process_time() - cpu_at_last_progress
                self._context.emit(
                    {
                        "type": "pulse",
                        "role": self._role,
                        "step": self._reporter.step,
                        "phase": timeline.phase,
                        "still": since_progress,
                        "waited": max(0.0, now - waiting_since),
                        "busy": cpu_seconds > _BUSY_CPU_SHARE * since_progress,
                        "longest": timeline.longest_by_phase.get(timeline.phase),
                        "longest_wait": timeline.longest_wait,
                    }
                )
                time.sleep(_INTERVAL_SECONDS)

    def _is_waiting_for_peers(self) -> bool:
        timeline = self._reporter.timeline
        if self._is_waiting or timeline.kind in ("communication", "waiting"):
            return True
        # NCCL's calls return at once, and the host blocks later, wherever it reads from the GPU.
        since_progress = time.monotonic() - timeline.last_progress
        is_late = since_progress > max(_MIN_LATE_SECONDS, 3 * timeline.longest_work)
        if is_late and self._device_is_busy():
            return True
        # The timeline does not show waits during set-up or in the user's collectives. The main
        # thread's stack does.
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code.co_filename == threading.__file__:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        # collectives.py only prepares tensors. Its waits are inside torch.distributed.
        return file.startswith(_COMMUNICATION_FOLDERS) and file != collectives.__file__
