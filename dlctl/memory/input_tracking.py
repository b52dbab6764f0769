"""What an estimate was made from, so that a stored one is used only while it holds. No torch."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

_HASHED_BYTES = 1 << 18
_PASSING = ("/proc/", "/sys/", "/dev/")


class InputTracker:
    """Notes the files that this process reads, the folders it lists, and its variables."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._variables: set[str] = set()
        self._watching = True
        sys.addaudithook(self._on_event)
        read_variable = type(os.environ).__getitem__

        def watched(environment: Any, name: Any) -> Any:
            self._variables.add(os.fsdecode(name))
            return read_variable(environment, name)

        type(os.environ).__getitem__ = watched  # type: ignore[method-assign]

    def record(self, also: Iterable[str], without: Iterable[str] = ()) -> dict[str, Any]:
        self._watching = False
        modules = [vars(module) for module in list(sys.modules.values()) if module is not None]
        imported = {
            each.get("__file__") for each in modules if isinstance(each.get("__file__"), str)
        }
        # A package that is installed later may change the path that a library takes.
        installed = [folder for folder in sys.path if folder.endswith("-packages")]
        found = (*self._read, *imported, *installed, *also)
        paths = {os.path.abspath(path) for path in found if path}.difference(without)
        kept = sorted(p for p in paths if not p.startswith(_PASSING) and "__pycache__" not in p)
        return {"paths": kept, "variables": sorted(self._variables)}

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._watching or event not in ("open", "os.listdir", "os.scandir"):
            return
        path = arguments[0]
        if not isinstance(path, str | bytes | os.PathLike):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event == "open" or "importlib" not in sys._getframe(1).f_code.co_filename:
            self._read.add(os.path.abspath(os.fsdecode(path)))


def hash_inputs(record: Mapping[str, Any], environment: Mapping[str, str]) -> str:
    """One hash of it all, as a variable's value may be a secret.

    `environment` is the one that the tracing process starts with, before torch adds to it."""
    values = [environment.get(name) for name in record["variables"]]
    facts = [list(map(_fingerprint, record["paths"])), values]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def changed_since(record: Mapping[str, Any], moment: float) -> bool:
    now = time.time()  # a file that is dated in the future was not written meanwhile
    for path in record["paths"]:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and moment < os.path.getmtime(path) <= now:
                return True
    return False


def _fingerprint(path: str) -> Any:
    try:
        found = os.stat(path)
        # An edit within the clock's tick keeps the time, so the user's own small files are read.
        if found.st_size <= _HASHED_BYTES and "-packages" not in path and os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns
