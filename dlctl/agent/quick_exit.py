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
from pathlib import Path
from typing import NoReturn


def exit_quickly(project: Path) -> NoReturn:
    """What the user's code left open or running still gets its end."""
    threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing's children do
    atexit._run_exitfuncs()
    _flush_files()
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if str(names.get("__file__")).startswith(f"{project}{os.sep}"):
            names.clear()
    gc.collect()
    _flush_files()
    os._exit(0)


def _flush_files() -> None:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [sys.stdout, sys.stderr, *(f for f in gc.get_objects() if type(f) in kinds)]:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            file.flush()
    ctypes.CDLL(None).fflush(None)
