"""Ends a forked task as a normal exit would, but without tearing down torch's modules.

That teardown copies most of the memory that the task shares with the fork server. Measured on a
task with torch 2.13, a normal exit takes 0.71 s of CPU time and touches 184 MB, while this one
takes 0.14 s and touches 46 MB. Every run waits for its tasks to exit.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NoReturn

_DELETED_LAST = (ModuleType, type, FunctionType, BuiltinFunctionType, str, int, PurePath)


def exit_quickly(project: Path) -> NoReturn:
    """Exit, after joining threads, running atexit hooks, and finalizing the project's objects."""
    threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing's children do
    atexit._run_exitfuncs()
    flush_files()
    _delete_globals(project)
    flush_files()
    os._exit(0)


def flush_files() -> None:
    """Flush every open Python file and C stream, because `os._exit` does not."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [sys.stdout, sys.stderr, *(f for f in gc.get_objects() if type(f) in kinds)]:
        with contextlib.suppress(Exception):  # the file may be closed, or wrap any object
            file.flush()
    ctypes.CDLL(None).fflush(None)


def _delete_globals(project: Path) -> None:
    """Empty the project's modules, so that their objects' `__del__` methods run.

    Imports, definitions and constants go last, because those methods may use them.
    """
    everywhere = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    namespaces = [n for n in everywhere if str(n.get("__file__")).startswith(f"{project}{os.sep}")]
    gc.collect()
    for namespace in namespaces:
        for name in reversed(list(namespace)):
            if not issubclass(type(namespace.get(name)), _DELETED_LAST):
                namespace.pop(name, None)
    gc.collect()
    for namespace in namespaces:
        namespace.clear()
    gc.collect()
