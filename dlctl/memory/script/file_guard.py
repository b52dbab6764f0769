"""This module keeps a traced script from changing the user's files.

The script runs in a copy of its project, so only absolute paths can do harm. This guards against
accidents, such as a checkpoint of made-up weights, and it does not cover child processes.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import safetensors.torch
import torch

_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"], slice(1)),
    **dict.fromkeys(["os.symlink", "os.link"], slice(1, 2)),
    "os.rename": slice(2),
}
"""The audit events that change files, each with its arguments that are paths."""
_CREATIONS = ("os.mkdir", "sqlite3.connect")
_DOWNLOAD_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_TOKEN_BYTES = 32


class FileGuard:
    """Calls `refuse` before the script writes into `project`, or changes a file it did not make.

    It may do as it likes in `scratch`, and where Hugging Face and torch keep their downloads.
    """

    def __init__(self, scratch: Path, project: Path, refuse: Callable[[str], NoReturn]) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        free = [str(scratch), "/dev", "/proc", f"{cache}/huggingface", f"{cache}/torch"]
        free += filter(None, map(os.environ.get, _DOWNLOAD_VARIABLES))
        folders = (Path(each).resolve() for each in free)
        self._free = [folder for folder in folders if not project.is_relative_to(folder)]
        self._project, self._refuse = project, refuse
        self._made: set[Path] = set()
        self._saved: dict[bytes, object] = {}
        self._is_guarding = False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        load = torch.load

        def load_saved(file: Any = None, *args: Any, **options: Any) -> Any:
            file = file or options.pop("f")
            if isinstance(file, str | os.PathLike):
                with open(file, "rb") as opened:
                    if (token := opened.read(_TOKEN_BYTES)) in self._saved:
                        return self._saved[token]
            return load(file, *args, **options)

        self._is_guarding = True
        sys.addaudithook(self._audit)
        # These write from native code, which raises no audit event, and would write every byte.
        with (
            patch.multiple(torch, save=self._save_in_memory, load=load_saved),
            patch.object(safetensors.torch, "save_file", self._save_in_memory),
        ):
            yield

    def remove_new_files(self) -> None:
        """Remove what the script has made outside its copy, as it may hold made-up values."""
        self._is_guarding = False
        for path in self._made:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_guarding:
            return
        if event == "open" and args[2] & _WRITING:
            self._check(args[0], follows_link=True)
        elif event in _CREATIONS and isinstance(args[0], str | bytes | os.PathLike):
            if not os.path.lexists(args[0]):
                self._check(args[0])
        elif event in _CHANGES:
            for name in args[_CHANGES[event]]:
                self._check(name)

    def _check(self, name: Any, follows_link: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        folder, last = os.path.split(os.path.abspath(os.fsdecode(name)))
        path = Path(os.path.realpath(folder), last)
        path = Path(os.path.realpath(path)) if follows_link else path
        if any(map(path.is_relative_to, [*self._free, *self._made])):
            return
        if os.path.lexists(path) and path.suffix == ".lock":
            return
        if path.is_relative_to(self._project) or os.path.lexists(path):
            self._refuse(f"would change {path}, which a trace must leave as it is")
        self._made.add(path)

    def _save_in_memory(self, value: Any, file: Any = None, *args: Any, **options: Any) -> None:
        """Write only a token, by which `torch.load` finds the value again."""
        file, token = (
            file or options.get("f") or options["filename"],
            secrets.token_bytes(_TOKEN_BYTES),
        )
        if hasattr(file, "write"):
            file.write(token)
        else:
            Path(file).write_bytes(token)
        self._saved = {token: value}  # keeping earlier values would add to the peak
