"""This module turns an exception from the user's code into an error that dlctl can report."""

from __future__ import annotations

import traceback
from pathlib import Path

from dlctl.errors import DlctlError, TrainingError

_DLCTL_FOLDER = str(Path(__file__).parents[1])
_MAX_MESSAGE_CHARS = 500
_MAX_TRACEBACK_CHARS = 100_000
_HINTS_BY_MESSAGE = {
    "same thread": "batches are loaded ahead in a thread; --set data.prefetch=0 turns that off",
    "mark a variable ready only once": (
        "reentrant checkpointing must be on from the first step; or give it use_reentrant=False"
    ),
    "each tensor to be equal size": "examples differ in shape; pad them in data.collate",
}


def to_dlctl_error(error: BaseException, project: Path) -> DlctlError:
    """Wrap an exception in a TrainingError that has its traceback. A DlctlError is kept as is."""
    if isinstance(error, DlctlError):
        return error
    hints = [hint for words, hint in _HINTS_BY_MESSAGE.items() if words in str(error)]
    return TrainingError(_summary(error, project), *hints, traceback=_traceback(error, project))


def _summary(error: BaseException, project: Path) -> str:
    message = _relative_paths(str(error), project).strip().partition("\n")[0][:_MAX_MESSAGE_CHARS]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _traceback(error: BaseException, project: Path) -> str:
    """Format the traceback from the user's first frame, or else from dlctl's last frame."""
    described = traceback.TracebackException.from_exception(error)
    files = [frame.filename for frame in described.stack]
    user_frames = [n for n, file in enumerate(files) if file.startswith(f"{project}/")]
    dlctl_frames = [n for n, file in enumerate(files) if file.startswith(_DLCTL_FOLDER)]
    del described.stack[: user_frames[0] if user_frames else max(dlctl_frames, default=0)]
    return _relative_paths("".join(described.format()), project)[-_MAX_TRACEBACK_CHARS:]


def _relative_paths(text: str, project: Path) -> str:
    # The host's copy of the project will be gone by the time that the user reads this.
    return text.replace(f"{project}/", "").replace(_DLCTL_FOLDER, "dlctl")
