"""Turns an exception in a task into the failure event that the supervisor acts on."""

from __future__ import annotations

import re
from pathlib import Path

import torch.distributed as dist

from dlctl.errors import DlctlError, HostError, LostPeerError
from dlctl.model.tracebacks import to_dlctl_error
from dlctl.protocol.task_events import PEER_LOSS_PATTERN, FailureEvent

_MISSING_FILE = re.compile(
    r"no such file|not found|does not exist|can.?t (find|open)", re.IGNORECASE
)


def describe_failure(error: BaseException, project: Path) -> FailureEvent:
    """Describe the error, and say whether a peer caused it and whether a restart could help."""
    is_secondary = isinstance(error, LostPeerError | dist.DistError) or (
        type(error) is RuntimeError and bool(PEER_LOSS_PATTERN.search(str(error)))
    )
    lacks_file = isinstance(error, OSError | ImportError) or bool(_MISSING_FILE.search(str(error)))
    # A DlctlError with a traceback only wraps the user's exception from a loader process.
    is_diagnosed = isinstance(error, DlctlError) and not error.traceback
    return {
        "type": "failure",
        "error": to_dlctl_error(error, project).to_record(),
        "echo": is_secondary,
        "certain": is_diagnosed and not isinstance(error, HostError) and not is_secondary,
        "lacks_file": lacks_file,
    }
