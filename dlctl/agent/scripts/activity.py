"""This module is the script wrapper's end of the socket to the watcher inside the script."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from ...protocol.task_events import HeartbeatMessage, ProgressEvent, WatcherError, WatcherReport

_STALE_SECONDS = 2
"""A report that is older than this is out of date, as it is when the script holds the GIL."""
_MAX_GROUPS = 64
_MAX_REPORT_BYTES = 1 << 20


class ActivityMonitor:
    """Turns the watcher's reports into the script's heartbeat and the run's progress."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._socket, self.script_end = socket.socketpair()
        self._warn, self._is_watcher_lost = warn, False
        self._reported_at = self._last_progress = time.monotonic()
        self._report: WatcherReport = {
            "steps": 0,
            "last_step_at": None,
            "collectives": {},
            "waits_in": None,
            "unmoved_since": self._reported_at,
        }
        self._last_progress_event: tuple[int, float | None] = (0, None)

    @property
    def steps(self) -> int:
        return self._report["steps"]

    def variables(self, python_path: str, stack_file: str) -> dict[str, str]:
        """Return the variables that make Python load watcher/startup/sitecustomize.py."""
        startup = Path(__file__).parents[2] / "watcher" / "startup"
        return {
            "PYTHONPATH": f"{startup}{os.pathsep}{python_path}",
            "DLCTL_WATCHER": f"{os.getpid()}:{self.script_end.fileno()}:{stack_file}",
        }

    def read_reports(self) -> None:
        """Follow the watcher until `finish` is called."""
        with self._socket.makefile("rb") as lines:
            while line := lines.readline(_MAX_REPORT_BYTES):
                with contextlib.suppress(ValueError):
                    self._on_message(json.loads(line))
        self._is_watcher_lost = True  # the script has called exec, or has ended

    def finish(self) -> None:
        """Make `read_reports` return once it has read what the script has sent."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def add_to(self, heartbeat: HeartbeatMessage) -> None:
        """Add the script's activity, unless the watcher has failed or is gone."""
        if self._is_watcher_lost:
            return
        now, report = time.monotonic(), self._report
        is_fresh, stepped_at = now - self._reported_at < _STALE_SECONDS, report["last_step_at"]
        heartbeat["step"], heartbeat["still"] = report["steps"], now - self._last_progress
        heartbeat["script"] = {
            "collectives": dict(list(report["collectives"].items())[:_MAX_GROUPS]),
            "waits_in": report["waits_in"] if is_fresh else None,
            "unmoved": now - report["unmoved_since"],
            "since_step": None if stepped_at is None else now - stepped_at,
        }

    def new_progress(self, first_step: int) -> ProgressEvent | None:
        """Return an event for the steps since the last call, if there were any."""
        (steps_before, time_before), report = self._last_progress_event, self._report
        if report["steps"] == steps_before or report["last_step_at"] is None:
            return None
        self._last_progress_event = report["steps"], report["last_step_at"]
        return {
            "type": "progress",
            "step": first_step + report["steps"],
            "epoch": 0,
            "examples": 0,
            "loss": None,
            "learning_rate": None,
            "seconds": 0.0 if time_before is None else report["last_step_at"] - time_before,
        }

    def _on_message(self, message: WatcherReport | WatcherError) -> None:
        if "error" in message:
            self._is_watcher_lost = True
            self._warn(
                f"the script's steps and hangs cannot be seen, as the watcher failed with "
                f"{message['error'][:200]}; --set script.watch=false turns it off"
            )
            return
        before, self._report, self._reported_at = self._report, message, time.monotonic()
        if (message["steps"], message["collectives"]) != (before["steps"], before["collectives"]):
            self._last_progress = self._reported_at
