"""This module exports a run's spans in the Trace Event Format, which Perfetto and Chrome open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from dlctl.views.history import RunHistory


def chrome_trace(history: RunHistory) -> str:
    """Return the text of trace.json."""
    return json.dumps({"traceEvents": list(_events(history)), "displayTimeUnit": "ms"})


def _events(history: RunHistory) -> Iterator[dict[str, Any]]:
    """Show each host as a process, and each of its tasks as a thread."""
    hosts = {host: number for number, host in enumerate(dict.fromkeys(history.hosts.values()), 1)}
    for host, number in hosts.items():
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": host}}
    for number, (task, host) in enumerate(history.hosts.items(), len(hosts) + 1):
        thread = {"pid": hosts[host], "tid": number}
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": task}}
        for kind, start, length in history.spans[task]:
            begins, ends = _microseconds(start), _microseconds(start + length)
            yield {
                "ph": "X",
                "name": kind,
                "cat": kind,
                **thread,
                "ts": begins,
                "dur": ends - begins,
            }
    for when, text in history.faults:
        yield {"ph": "i", "s": "g", "name": text, "pid": 1, "tid": 0, "ts": _microseconds(when)}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
