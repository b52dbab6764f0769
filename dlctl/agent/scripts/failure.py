"""This module works out why a script failed, from its exit code and the end of its stderr."""

from __future__ import annotations

import errno
import re
import signal

from ...protocol.task_events import PEER_LOSS_PATTERN, FailureEvent

_MAX_MESSAGE_LINES = 20
"""A traceback with more lines than this after it did not end the script."""
_RANK_PREFIX = re.compile(r"(?m)^\[rank\d+\]: ?")
_TRACEBACK = re.compile(
    r'(?m)^(?:Traceback \(most recent call last\):\n)?(?:  File ".*\n(?: .*\n)*)+(\S.*)'
)
_DISTRIBUTED_ERROR = re.compile(r"torch\.distributed\.Dist\w*Error|dlctl\.errors\.LostPeerError")
_TIMEOUT = re.compile(r"(?i)timed out|wait timeout")
_NCCL_TIMEOUT = re.compile("Watchdog caught collective operation timeout")


def describe_failure(name: str, code: int, stderr: str) -> FailureEvent | None:
    """Build the failure event of the script `name`. Returns None if a signal explains its end."""
    stderr = _RANK_PREFIX.sub("", stderr)
    traceback = _fatal_traceback(stderr) if code > 0 else None
    message = traceback[1] if traceback else f"exit code {code}"
    evidence = message if traceback else "\n".join(stderr.strip().splitlines()[-5:])
    is_secondary = bool(PEER_LOSS_PATTERN.search(evidence) or _DISTRIBUTED_ERROR.match(message))
    is_timeout = is_secondary and bool(_TIMEOUT.search(evidence))
    if code == -signal.SIGABRT and _NCCL_TIMEOUT.search(stderr):  # a long C++ stack follows it
        is_secondary = is_timeout = True
    if code < 0 and not (is_secondary and code == -signal.SIGABRT):
        return None
    later_lines = _meaningful_lines(stderr[traceback.end() if traceback else 0 :])
    hints = [f"its last output: {later_lines[-1][:500]}"] if later_lines else []
    event = _failure_event(name, message[:500], hints, f"{traceback[0]}\n" if traceback else None)
    event["echo"], event["is_timeout"] = is_secondary, is_timeout
    return event


def describe_failure_to_start(name: str, error: OSError) -> FailureEvent:
    """Build the failure event of a program that `--no-python` could not start."""
    hints = {
        errno.EACCES: f"make it executable, with chmod +x {name}",
        errno.ENOEXEC: "begin it with a line like #!/bin/sh",
        errno.ENOENT: "check that it is in the project or on the host's PATH, and its #! line",
    }
    hint = hints.get(error.errno or 0, "check the host")
    event = _failure_event(name, f"it cannot be started: {error.strerror}", [hint], None)
    event["certain"], event["lacks_file"] = True, False
    return event


def _failure_event(
    name: str, message: str, hints: list[str], traceback: str | None
) -> FailureEvent:
    return {
        "type": "failure",
        "error": {
            "kind": "TrainingError",
            "exit_code": 1,
            "message": message,
            "hints": hints,
            "task": None,
            "host": None,
            "traceback": traceback,
            "others": [],
        },
        "place": f"in {name}",
        "is_script": True,
        "echo": False,
        "certain": False,
        "lacks_file": True,
        "committed": None,
    }


def _fatal_traceback(stderr: str) -> re.Match[str] | None:
    """Find the traceback that ended the script: not one that it survived or that Python ignored."""
    found = [
        each
        for each in _TRACEBACK.finditer(stderr)
        if not stderr[: each.start()].rstrip().rpartition("\n")[2].startswith("Exception ignored")
    ]
    is_fatal = found and len(_meaningful_lines(stderr[found[-1].end() :])) <= _MAX_MESSAGE_LINES
    return found[-1] if is_fatal else None


def _meaningful_lines(text: str) -> list[str]:
    """Return the lines that are neither separators nor the warnings that torch prints at exit."""
    lines = (line.strip(" |+") for line in text.splitlines())
    return [line for line in lines if re.search(r"\w", line) and not line.startswith("[W")]
