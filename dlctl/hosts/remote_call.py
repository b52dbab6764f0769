"""Has a host run one of dlctl's functions in a task of its own, and waits for the result."""

from __future__ import annotations

import queue
import secrets
import time
from pathlib import Path

from dlctl.errors import HostError, TrainingError, error_from_record
from dlctl.hosts.host import Host
from dlctl.protocol.frames import JsonObject

ERRAND_SECONDS = 24 * 3600  # it may have to download or export a large data set


def call_on_host(
    host: Host, entry: str, request: JsonObject, project: Path | None = None
) -> JsonObject:
    """It runs in the shipped project, or in this folder of the host's."""
    name = f"errand-{secrets.token_hex(4)}"
    said: queue.SimpleQueue[JsonObject] = queue.SimpleQueue()
    host.remote_calls[name] = said.put
    host.wait_for_forkserver()
    order = {"entry": entry, "request": request, "project": project and str(project)}
    host.start_task(name, 0, "dlctl.training.entry:remote_call", order)
    deadline, last = time.monotonic() + ERRAND_SECONDS, None
    while time.monotonic() < deadline:
        try:
            record = said.get(timeout=1)
        except queue.Empty:
            if trouble := host.client.error:
                raise trouble from None
            continue
        if record["type"] in ("answer", "failure"):
            last = record
            host.client.call("kill_tasks")  # its memory must be free before training starts
        elif record["type"] == "exit":
            if last is None:
                raise TrainingError(f"the errand on {host.name} ended with code {record['code']}")
            if last["type"] == "failure":
                raise error_from_record(last["error"])
            return last["result"]
    host.client.call("kill_tasks")
    raise HostError(f"{host.name}: no result from {entry} in {ERRAND_SECONDS} s", host=host.name)
