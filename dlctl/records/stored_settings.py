"""This module reads a run's settings as dotted keys, for a comparison or an experiment tracker."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from typing import Any

from dlctl.records.folder import RunFolder
from dlctl.spec.load.stored import parse_stored_config

_LEFT_OUT = ("format", "example", "tags", "track")


def flat_settings(folder: RunFolder) -> dict[str, Any]:
    """Return each setting by the key that `--set` takes. A list or a job's hosts is one value."""
    data = parse_stored_config(folder.read_run_file()).to_data()
    for job, tasks in data["cluster"].get("jobs", {}).items():
        data["cluster"]["jobs"][job] = list(tasks.values())
    return dict(_flatten({key: value for key, value in data.items() if key not in _LEFT_OUT}, ""))


def as_text(key: str, value: Any) -> str:
    if key == "script.args" and value:
        return shlex.join(value)
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _flatten(data: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
