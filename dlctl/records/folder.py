"""The run folder: what it holds, and how one is claimed."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import time
from pathlib import Path

from dlctl.errors import SpecError, did_you_mean
from dlctl.spec.address import TaskName
from dlctl.spec.launch import FORMAT

RUN_FILE = "run.yaml"
EVENTS = "events.jsonl"
MODEL = "model.safetensors"
_VIEWS = ("report.html", "trace.json", "tensorboard")
_RUNS = "runs"
_BEST = "best.safetensors"
_CONTENTS = (EVENTS, RUN_FILE, MODEL, _BEST, "checkpoints", "code", "logs", "outputs", *_VIEWS)


def is_run_folder(path: Path) -> bool:
    return os.path.isfile(path / EVENTS) and os.path.isfile(path / RUN_FILE)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file = path / RUN_FILE
        self.events = path / EVENTS
        self.model = path / MODEL
        self.code = path / "code"
        self.new_code = path / ".code.partial"
        self.checkpoints = path / "checkpoints"
        self.best = path / _BEST
        self.stop_request = path / ".stop"
        self.logs = path / "logs"
        self.supervisor_log = self.logs / "supervisor.log"
        self.outputs = path / "outputs"
        self.report, self.trace, self.tensorboard = (path / name for name in _VIEWS)
        self._made: list[Path] = []

    @classmethod
    def find(cls, run: str | os.PathLike[str]) -> RunFolder:
        """By its path, or its name under runs/."""
        for path in (Path(run), Path(_RUNS, run)):
            if is_run_folder(path):
                _check_format(path)
                return cls(Path(os.path.abspath(path)))
        names = [folder.path.name for folder in cls.all()]
        newest = f"the newest under {_RUNS}/ is {names[-1]}" if names else ""
        hint = did_you_mean(Path(run).name, names) or newest or "`dlctl train` makes one"
        raise SpecError(f"{os.fspath(run)} is not a run folder, or the name of one", hint)

    @classmethod
    def all(cls) -> list[RunFolder]:
        """Those under runs/, the one with the latest event last."""
        paths = filter(is_run_folder, Path(_RUNS).absolute().glob("*"))
        return sorted(map(cls, paths), key=lambda folder: folder.events.stat().st_mtime)

    @classmethod
    def claim(cls, wanted: Path | None, name: str) -> RunFolder:
        """`wanted`, or a new runs/NAME-TIMESTAMP. Nothing that is there is ever overwritten."""
        if wanted is not None:
            check_unused(wanted)
        stem = Path(_RUNS, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        numbered = (Path(f"{stem}-{number}") for number in itertools.count(2))
        for path in [wanted] if wanted else itertools.chain([stem], numbered):
            folder = cls(Path(os.path.abspath(path)))
            folder._made = [each for each in (path, *path.parents) if not os.path.exists(each)]
            try:
                path.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    folder.events.touch(exist_ok=False)  # of two launchers, one gets through
                    folder.run_file.touch()
                    return folder
            except OSError as error:
                hint = "choose another with --run-dir"
                raise SpecError(
                    f"cannot make the run folder {path}: {error.strerror}", hint
                ) from None
        raise SpecError(f"{wanted} already holds a run", "choose another --run-dir")

    @property
    def is_supervised(self) -> bool:
        try:
            with self.events.open("rb") as events:
                fcntl.flock(events, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def take_new_code(self) -> None:
        if self.new_code.exists():
            old = self.code.rename(self.path / ".code.old")
            self.new_code.rename(self.code)
            shutil.rmtree(old)

    def log(self, task: str) -> Path:
        return self.logs / f"{TaskName.parse(task).file_stem}.log"

    def write_run_file(self, text: str) -> None:
        partial = self.path / f".{RUN_FILE}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.run_file)

    def discard(self) -> None:
        """Undo the claim of a run that never began, so that its command can be tried again."""
        for folder in (self.code, self.logs):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.events, self.run_file, self.stop_request):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in self._made:
                folder.rmdir()


def _check_format(path: Path) -> None:
    found = re.search(rb"(?m)^format: *([0-9]+)", (path / RUN_FILE).read_bytes())
    if found and int(found[1]) > FORMAT:
        problem = f"{path} has format {int(found[1])}, and this dlctl reads up to format {FORMAT}"
        raise SpecError(problem, "upgrade dlctl")


def check_unused(path: Path) -> None:
    if os.path.lexists(path / EVENTS):
        raise SpecError(f"{path} already holds a run", "choose another --run-dir")
    if taken := next((name for name in _CONTENTS if os.path.lexists(path / name)), None):
        hint = "choose a new or empty folder for --run-dir"
        raise SpecError(f"{path} has a {taken} of its own, which the run would overwrite", hint)
