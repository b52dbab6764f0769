"""This module knows the layout of a run folder, and creates, finds and repairs one."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from dlctl.errors import SpecError, did_you_mean
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.files import remove_tree, write_atomically, write_chunk
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.run.common import FORMAT

RUN_FILE = "run.yaml"
EVENTS = "events.jsonl"
MODEL = "model.safetensors"
MODEL_FOLDER = "model"
NEVER_STARTED_HINT = "its launcher was killed first; run the same `dlctl train` command again"
_REPORTS = ("report.html", "trace.json", "tensorboard")
_RUNS, _LATEST = "runs", "latest"
_BEST = "best.safetensors"
_BACKUP = "run.backup.yaml"
_DEBUG_LOG = "debug.log"
_FOLDERS = ("checkpoints", "code", "logs", "outputs")
_CONTENTS = (EVENTS, RUN_FILE, _BACKUP, MODEL, _BEST, *_FOLDERS, *_REPORTS)


def is_run_folder(path: Path) -> bool:
    """Return whether this is a run folder, even one that has lost a file."""
    found = [name for name in (EVENTS, RUN_FILE, _BACKUP) if os.path.isfile(path / name)]
    if found in ([EVENTS], [RUN_FILE]):  # Any project could have one file of such a name.
        return os.path.isdir(path / "code") and any(path.glob("checkpoints/step-*-g*-p*"))
    return len(found) > 1


def is_held(lock: Path) -> bool:
    """Return whether some process holds an exclusive lock on this file."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RunFolder:
    """This is the folder on the launcher's machine that holds one run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file = path / RUN_FILE
        self._backup = path / _BACKUP
        self.events = path / EVENTS
        self.model = path / MODEL
        self.model_folder = path / MODEL_FOLDER
        """What a pretrained run has trained, for `from_pretrained`."""
        self.code = path / "code"
        self.new_code = path / ".code.partial"
        self._old_code = path / ".code.old"
        self.checkpoints = path / "checkpoints"
        self.best = path / _BEST
        self.stop_request = path / ".stop"
        self.sweep = path / ".sweep"
        """The name of the lock of the sweep that will start this run."""
        self.journal = path / ".failover"
        """The run's key and the launcher's part of the journal, until the run ends."""
        self.logs = path / "logs"
        self.supervisor_log = self.logs / "supervisor.log"
        self.slurm_job = path / "slurm.json"
        self.staged = path / ".staged"
        """A resume's run.yaml and any new code/, while its Slurm job has not begun to train."""
        self.slurm_log = self.logs / "slurm.log"
        self.debug_log = self.logs / _DEBUG_LOG
        self.outputs = path / "outputs"
        self.report, self.trace, self.tensorboard = (path / name for name in _REPORTS)
        self._created_folders: list[Path] = []

    @classmethod
    def find(cls, run: str | os.PathLike[str]) -> RunFolder:
        """Find a run by its path, its name under runs/ or as `latest`. Repair it if need be."""
        for path in itertools.chain([Path(run), Path(_RUNS, run)], _latest(os.fspath(run))):
            if is_run_folder(path):
                folder = cls(Path(os.path.abspath(path)))
                folder.repair()
                _check_format(folder)
                return folder
        if os.fspath(run) == _LATEST:
            raise SpecError(
                f"there is no run under {_RUNS}/ to be the latest", "`dlctl train` makes one"
            )
        names = [folder.path.name for folder in cls.all()]
        newest = f"the newest under {_RUNS}/ is {names[-1]}" if names else ""
        hint = did_you_mean(Path(run).name, names) or newest or "`dlctl train` makes one"
        raise SpecError(f"{os.fspath(run)} is not a run folder, or the name of one", hint)

    @classmethod
    def all(cls) -> list[RunFolder]:
        """Return the folders under runs/, ordered by the time of their last event."""
        folders = list(map(cls, filter(is_run_folder, Path(_RUNS).absolute().glob("*"))))
        for folder in folders:
            folder.repair()
        readable = (folder for folder in folders if folder.events.exists())
        return sorted(readable, key=lambda folder: folder.events.stat().st_mtime)

    @classmethod
    def claim(cls, wanted: Path | None, name: str) -> RunFolder:
        """Create a run folder at `wanted`, or else at runs/NAME-TIMESTAMP. Overwrite nothing."""
        if wanted is not None:
            check_unused(wanted)
            if cls(wanted).never_started:
                cls(wanted).discard()
        stem = Path(_RUNS, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        numbered = (Path(f"{stem}-{number}") for number in itertools.count(2))
        for path in [wanted] if wanted else itertools.chain([stem], numbered):
            folder = cls(Path(os.path.abspath(path)))
            folder._created_folders = [
                each for each in (path, *path.parents) if not os.path.exists(each)
            ]
            try:
                path.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    folder.events.touch(exist_ok=False)  # Only one of two launchers succeeds.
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
        """True while a supervisor holds the lock on events.jsonl."""
        return is_held(self.events)

    @property
    def never_started(self) -> bool:
        """True if the launcher was killed before it saved the settings or produced anything."""
        logs = [path for path in self.logs.glob("*") if not path.name.startswith(_DEBUG_LOG)]
        products = (self._backup, self.checkpoints, self.outputs, self.model, self.best, *logs)
        if (
            not self.run_file.is_file()
            or _read_if_exists(self.run_file)
            or any(map(os.path.lexists, products))
        ):
            return False
        # A launcher takes the lock before it writes this event.
        has_launch = re.match(rb'{"time": [0-9.]+, "type": "run"', _read_if_exists(self.events))
        return bool(has_launch) and not self.is_supervised

    @property
    def last_generation(self) -> int:
        """This is the newest generation that left a checkpoint here, or -1."""
        names = (CheckpointId.parse(path.name) for path in self.checkpoints.glob("step-*"))
        return max((name.generation for name in names if name), default=-1)

    def read_run_file(self) -> str:
        """Return the run's settings as text, or raise an error that says how to replace them."""
        if self.never_started:
            raise SpecError(f"{self.path.name} never began to train", NEVER_STARTED_HINT)
        data = _read_if_exists(self.run_file)
        if not data.strip() or b"\0" in data:
            hint = f"put the run file that you trained with there, or {_BACKUP} if you have a copy"
            raise SpecError(f"{self.run_file} is missing or damaged", hint)
        return data.decode(errors="replace")

    def repair(self) -> None:
        """Repair what a crash or a full disk can do to the files that every command needs."""
        with contextlib.suppress(OSError):
            if not self.events.exists():
                self.events.touch()
            backup, current = _read_if_exists(self._backup), _read_if_exists(self.run_file)
            is_damaged = current != backup and (b"\0" in current or backup.startswith(current))
            if is_damaged and backup.endswith(b"\n") and b"\0" not in backup:
                write_atomically(self.run_file, backup)
            if self._old_code.exists() and not self.code.exists() and not self.is_supervised:
                (self.new_code if self.new_code.exists() else self._old_code).rename(self.code)

    def commit_new_code(self) -> None:
        """Replace code/ with `new_code`. If this is interrupted, `repair` completes it."""
        if self.new_code.exists():
            shutil.rmtree(self._old_code, ignore_errors=True)
            if self.code.exists():
                self.code.rename(self._old_code)
            self.new_code.rename(self.code)
            shutil.rmtree(self._old_code, ignore_errors=True)

    def log(self, task: str) -> Path:
        """Return the path of a task's log."""
        return self.logs / f"{TaskName.parse(task).file_stem}.log"

    def write_run_file(self, text: str) -> None:
        """Save the run's settings twice, so that `repair` can restore a damaged run.yaml."""
        for path in (self.run_file, self._backup):
            write_atomically(path, text.encode())

    def write_key(self, key: str) -> None:
        """Keep the run's key for this machine's next supervisor, where no other user can look."""
        remove_tree(self.journal)
        self.journal.mkdir(mode=0o700, exist_ok=True)
        write_chunk(self.journal / "key", 0, key.encode())

    def read_key(self) -> str:
        return _read_if_exists(self.journal / "key").decode()

    def discard(self) -> None:
        """Undo `claim` for a run that never started, so that its command can be tried again."""
        for folder in (self.code, self.logs, self.journal):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.run_file, self._backup, self.stop_request, self.slurm_job, self.events):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in self._created_folders:
                folder.rmdir()


def _latest(name: str) -> Iterator[Path]:
    """Yield the runs by their last start or resume, the latest first. A launch writes run.yaml."""
    if name == _LATEST:
        run_files = Path(_RUNS).glob(f"*/{RUN_FILE}")
        yield from (path.parent for path in sorted(run_files, key=os.path.getmtime, reverse=True))


def _read_if_exists(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _check_format(folder: RunFolder) -> None:
    path = folder.path
    if not folder.events.exists():
        raise SpecError(f"{path} has lost its {EVENTS}", "make the folder writable, or copy it")
    found = re.search(rb"(?m)^format: *([0-9]+)", _read_if_exists(folder.run_file))
    if found and int(found[1]) > FORMAT:
        problem = f"{path} has format {int(found[1])}, and this dlctl reads up to format {FORMAT}"
        raise SpecError(problem, "upgrade dlctl")


def check_unused(path: Path, *also: str) -> None:
    """Raise a SpecError if a new run in this folder would overwrite anything, or one of `also`."""
    if RunFolder(path).never_started:
        return
    if os.path.lexists(path / EVENTS):
        raise SpecError(f"{path} already holds a run", "choose another --run-dir")
    if taken := next((name for name in (*_CONTENTS, *also) if os.path.lexists(path / name)), None):
        hint = "choose a new or empty folder for --run-dir"
        raise SpecError(f"{path} has a {taken} of its own, which the run would overwrite", hint)
