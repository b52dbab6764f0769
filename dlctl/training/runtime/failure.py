"""Turns what a task raised into the event that the supervisor judges."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any

import torch.distributed as dist

import dlctl
from dlctl.errors import DlctlError, HostError, LostPeerError, TrainingError
from dlctl.protocol.events import PEER_LOSS_PATTERN

_LIBRARY = str(Path(dlctl.__file__).parent)
_NOT_THERE = re.compile(r"no such file|not found|does not exist|can.?t (find|open)", re.IGNORECASE)
_REMEDIES = {
    "same thread": "batches are loaded ahead in a thread; --set data.prefetch=0 turns that off",
    "mark a variable ready only once": (
        "reentrant checkpointing must be on from the first step; or give it use_reentrant=False"
    ),
    "each tensor to be equal size": "examples differ in shape; pad them in data.collate",
}


def describe_failure(error: BaseException, project: Path) -> dict[str, Any]:
    """`echo` marks what is likely only the effect of another task's failure.

    `certain` marks what dlctl has judged itself, and would find again after a restart.
    """
    echo = isinstance(error, LostPeerError | dist.DistError) or (
        type(error) is RuntimeError and bool(PEER_LOSS_PATTERN.search(str(error)))
    )
    lacks_file = isinstance(error, OSError | ImportError) or bool(_NOT_THERE.search(str(error)))
    is_judged = isinstance(error, DlctlError) and not error.traceback  # a loader's has one
    certain = is_judged and not isinstance(error, HostError) and not echo
    if not isinstance(error, DlctlError):
        hints = [hint for words, hint in _REMEDIES.items() if words in str(error)]
        error = TrainingError(
            _summary(error, project), *hints, traceback=_traceback(error, project)
        )
    return {"error": error.to_record(), "echo": echo, "certain": certain, "lacks_file": lacks_file}


def _summary(error: BaseException, project: Path) -> str:
    said = _relative(str(error), project).strip().partition("\n")[0][:500]
    return f"{type(error).__name__}: {said}" if said else type(error).__name__


def _traceback(error: BaseException, project: Path) -> str:
    """From the user's first frame; failing that, from where dlctl last called out."""
    described = traceback.TracebackException.from_exception(error)
    files = [frame.filename for frame in described.stack]
    theirs = [n for n, file in enumerate(files) if file.startswith(f"{project}/")]
    ours = [n for n, file in enumerate(files) if file.startswith(_LIBRARY)]
    del described.stack[: theirs[0] if theirs else max(ours, default=0)]
    return _relative("".join(described.format()), project)[-100_000:]


def _relative(text: str, project: Path) -> str:
    # The host's copy of the project will be gone by the time this is read.
    return text.replace(f"{project}/", "").replace(_LIBRARY, "dlctl")
