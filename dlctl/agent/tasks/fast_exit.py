"""Ends a task as Python would, but for taking torch's modules apart, which costs a second."""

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

_NEEDED_LAST = (ModuleType, type, FunctionType, BuiltinFunctionType, str, int, PurePath)


def exit_quickly(project: Path) -> NoReturn:
    """What the user's code left open or running still gets its end."""
    threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing's children do
    atexit._run_exitfuncs()
    flush_files()
    _end_objects_of(project)
    flush_files()
    os._exit(0)


def _end_objects_of(project: Path) -> None:
    """Imports, definitions and constants go last, as an object's `__del__` may use them."""
    everywhere = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    own = [n for n in everywhere if str(n.get("__file__")).startswith(f"{project}{os.sep}")]
    gc.collect()
    for names in own:
        for name in reversed(list(names)):
            if not issubclass(type(names.get(name)), _NEEDED_LAST):
                names.pop(name, None)
    gc.collect()
    for names in own:
        names.clear()
    gc.collect()


def flush_files() -> None:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [sys.stdout, sys.stderr, *(f for f in gc.get_objects() if type(f) in kinds)]:
        with contextlib.suppress(Exception):  # it may be closed, or wrap any object
            file.flush()
    ctypes.CDLL(None).fflush(None)
