"""This module keeps a traced script from changing the user's files.

The script runs in a copy of its project, so only absolute paths can do harm. It is a guard against
accidents, such as a checkpoint of made-up weights, and it does not cover child processes.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import safetensors.torch

_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
"""The audit events that change files, each with the number of its arguments that are paths."""
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")


@contextlib.contextmanager
def guarding_files(
    scratch: Path, project: Path, refuse: Callable[[str], NoReturn]
) -> Iterator[None]:
    """Call `refuse` before the script writes into `project`, or changes a file it did not make.

    It may do as it likes in `scratch`, and in the caches where libraries put their downloads.
    """
    caches = [str(Path.home() / ".cache"), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    free = [Path(each).resolve() for each in (str(scratch), "/dev", "/proc", *caches)]
    free = [folder for folder in free if not project.is_relative_to(folder)]
    made: set[Path] = set()

    def outside(name: Any) -> Path | None:
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        path = Path(os.path.realpath(os.fsdecode(name)))
        return None if any(map(path.is_relative_to, free)) else path

    def check(name: Any) -> None:
        if (path := outside(name)) is None or path in made or path.suffix == ".lock":
            return
        if path.is_relative_to(project) or os.path.lexists(path):
            refuse(f"would change {path}, which a trace must leave as it is")
        made.add(path)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        paths = args[: _CHANGES.get(event, 0)]
        if event == "open" and args[2] & _WRITING:
            paths = args[:1]
        elif event == "os.mkdir" and outside(args[0]):
            paths = () if os.path.lexists(args[0]) else args[:1]
        for name in paths:
            check(name)

    def save_nothing(value: Any, file: Any = None, *args: Any, **options: Any) -> None:
        file = file or options.get("f") or options.get("filename")
        if path := outside(getattr(file, "name", None) if hasattr(file, "write") else file):
            refuse(f"would save made-up weights to {path}")
        if not hasattr(file, "write"):
            Path(file).touch()

    sys.addaudithook(audit)
    # Both write from native code, which raises no audit event, and would write every fake byte.
    with (
        patch("torch.save", save_nothing),
        patch.object(safetensors.torch, "save_file", save_nothing),
    ):
        yield
