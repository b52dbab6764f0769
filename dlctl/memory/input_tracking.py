"""This module tracks the files and variables that a trace reads, to invalidate cached estimates."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_MOST_HASHED_BYTES = 1 << 18
_VOLATILE_FOLDERS = ("/proc/", "/sys/", "/dev/")


@dataclass(frozen=True)
class TraceInputs:
    """The files, folders and environment variables that an estimate depends on."""

    paths: list[str]
    variables: list[str]


class InputTracker:
    """This class records the files, folders and variables that the process reads from now on.

    It cannot be removed, so only the tracing process makes one.
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._variables: set[str] = set()
        self._is_tracking = True
        sys.addaudithook(self._on_audit_event)
        read_variable = type(os.environ).__getitem__

        def tracked_read(environment: Any, name: Any) -> Any:
            self._variables.add(os.fsdecode(name))
            return read_variable(environment, name)

        # Reading a variable raises no audit event, so os.environ has to be patched. The class is
        # patched, because libraries keep references to the object. Depending on all variables
        # instead would make each new shell or SSH session trace the model again.
        type(os.environ).__getitem__ = tracked_read  # type: ignore[method-assign]

    def finish(self, include: Iterable[str], exclude: Iterable[str] = ()) -> TraceInputs:
        """Stop tracking, and return the inputs, with the paths to `include` and `exclude`."""
        self._is_tracking = False
        modules = [vars(module) for module in list(sys.modules.values()) if module is not None]
        imported = {
            each.get("__file__") for each in modules if isinstance(each.get("__file__"), str)
        }
        # A package that is installed later may change the code path that a library takes.
        site_folders = [folder for folder in sys.path if folder.endswith("-packages")]
        found = (*self._paths, *imported, *site_folders, *include)
        paths = {os.path.abspath(path) for path in found if path}.difference(exclude)
        kept = (p for p in paths if not p.startswith(_VOLATILE_FOLDERS) and "__pycache__" not in p)
        return TraceInputs(sorted(kept), sorted(self._variables))

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_tracking or event not in ("open", "os.listdir", "os.scandir"):
            return
        path = arguments[0]
        if not isinstance(path, str | bytes | os.PathLike):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event == "open" or "importlib" not in sys._getframe(1).f_code.co_filename:
            self._paths.add(os.path.abspath(os.fsdecode(path)))


def hash_inputs(inputs: TraceInputs, environment: Mapping[str, str]) -> str:
    """Return one hash of the inputs' current state. Values are hashed, as they may be secret.

    `environment` is the one that the tracing process starts with, before torch adds to it.
    """
    values = [environment.get(name) for name in inputs.variables]
    state = [list(map(_fingerprint, inputs.paths)), values]
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def changed_since(inputs: TraceInputs, start: float) -> bool:
    """Return whether any input file was written between the time `start` and now."""
    now = time.time()  # a file that is dated in the future was not written in that time
    for path in inputs.paths:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and start < os.path.getmtime(path) <= now:
                return True
    return False


def _fingerprint(path: str) -> str | tuple[int, int] | None:
    try:
        stat = os.stat(path)
        # An edit within one clock tick keeps the mtime, so the user's small files are hashed.
        if stat.st_size <= _MOST_HASHED_BYTES and "-packages" not in path and os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
    except (OSError, ValueError):
        return None
    return stat.st_size, stat.st_mtime_ns
