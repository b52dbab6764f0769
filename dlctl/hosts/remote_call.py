"""Calls one of dlctl's functions on a host, in a task of its own, and waits for the result."""

from __future__ import annotations

import logging
import queue
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dlctl.errors import HostError, TrainingError, error_from_record
from dlctl.hosts.host import Host
from dlctl.protocol import rpc
from dlctl.protocol.task_context import CALL_PREFIX
from dlctl.protocol.task_events import FailureEvent, RemoteCallResultEvent, TaskEvent
from dlctl.protocol.task_specs import RemoteCallSpec

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 24 * 3600  # the function may have to download or export a large data set


def call_on_host(
    host: Host,
    entry: str,
    request: Mapping[str, object],
    project: Path | None = None,
    on_output: Callable[[str], None] = lambda line: None,
) -> Any:
    """Call `entry` (`module:function`) with `request`, and return its result or raise its error.

    The function runs in the shipped project, or in `project`, which is a folder on the host.
    `on_output` gets each line that it prints.
    """
    task = f"{CALL_PREFIX}{secrets.token_hex(4)}"
    events: queue.SimpleQueue[TaskEvent] = queue.SimpleQueue()
    host.remote_calls[task] = events.put
    host.wait_for_forkserver()
    logger.debug("%s: calling %s", host.name, entry)
    spec = RemoteCallSpec(entry=entry, request=request, project=str(project) if project else None)
    host.start_task(task, 0, "dlctl.training.entry:remote_call", spec)

    outcome: RemoteCallResultEvent | FailureEvent | None = None
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            event = events.get(timeout=1)
        except queue.Empty:
            if error := host.client.error:
                raise error from None
            continue
        if event["type"] == "answer" or event["type"] == "failure":
            outcome = event
            host.client.call(rpc.KillTasks())  # its memory must be free before training starts
        elif event["type"] == "output":
            for line in event["text"].splitlines():
                on_output(line)
        elif event["type"] == "exit":
            if outcome is None:
                code = event["code"]
                raise TrainingError(f"the call of {entry} on {host.name} ended with code {code}")
            if outcome["type"] == "failure":
                raise error_from_record(outcome["error"])
            return outcome["result"]
    host.client.call(rpc.KillTasks())
    raise HostError(f"{host.name}: no result from {entry} in {TIMEOUT_SECONDS} s", host=host.name)
