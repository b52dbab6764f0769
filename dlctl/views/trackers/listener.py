"""This module starts the processes that send a run to its trackers, and awaits them."""

from __future__ import annotations

import contextlib
import importlib.util
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import dlctl
from dlctl.errors import SettingError
from dlctl.protocol.events import Event
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.records.state import RunState
from dlctl.views.trackers.progress import TrackerProgress

# The working directory is removed from sys.path, as it may hold a folder named wandb.
_START = (
    "import os, sys; sys.path[:] = [*filter(None, sys.path), sys.argv[3]]; "
    "os.fork() and os._exit(0); "
    "from dlctl.views.trackers.sender import main; main(*sys.argv[1:3])"
)
_LAST_SECONDS = 30


def check_trackers_installed(trackers: Sequence[str]) -> None:
    for index, name in enumerate(trackers):
        found = importlib.util.find_spec(name)
        if not (found and found.origin):
            hint = f"install it here with: pip install 'dlctl[{name}]'"
            raise SettingError(("track", index), f"{name} is not installed", hint)


class TrackerStarter:
    """This event listener starts a sender for each tracker, once the run's tasks are running."""

    def __init__(self, trackers: Sequence[str], folder: RunFolder) -> None:
        self._waiting, self._folder = list(trackers), folder

    def __call__(self, event: Event, state: RunState) -> None:
        while self._waiting and state.tasks:
            name, library = self._waiting.pop(), Path(dlctl.__file__).parents[1]
            command = [sys.executable, "-c", _START, str(self._folder.path), name, str(library)]
            with (
                contextlib.suppress(OSError),
                TrackerProgress.log_path(self._folder, name).open("ab") as log,
            ):
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )


def wait_for_trackers(trackers: Sequence[str], folder: RunFolder) -> Iterator[str]:
    """Give the senders a little time to finish. Yield a warning for each that has not."""
    size, deadline = folder.events.stat().st_size, time.monotonic() + _LAST_SECONDS
    for name in trackers:
        while (sent := TrackerProgress.load(folder, name)).offset < size:
            if sent.error or time.monotonic() > deadline:
                log = display_path(TrackerProgress.log_path(folder, name))
                why = sent.error or "it is slow"
                yield f"{name} lacks some of this run ({why}); sending goes on, see {log}"
                break
            time.sleep(0.1)
