"""This module finds the line of user code behind a guess or an error, and describes it."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

import dlctl
from dlctl.errors import DlctlError
from dlctl.memory.trace.unbacked_tensor import UntraceableError

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DLCTL = os.path.dirname(dlctl.__file__) + os.sep
_TRACER = os.path.join(_DLCTL, "memory", "")

Result = TypeVar("Result")
USER_FAILURES = (Exception, SystemExit, UntraceableError)


def current_line() -> str | None:
    """Return the line of user code that called the running operator, if user code did."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    while frames and frames[0][0].startswith(_TRACER):
        del frames[0]
    for file, line in frames:
        if file.startswith(_DLCTL) or file == torch.nn.init.__file__:
            return None
        if not file.startswith(_TORCH):
            return _format_location(file, line)
    return None


def failing_line(error: BaseException) -> str | None:
    """Return the traceback's last line in the project, or else its last line in a library."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [(frame.filename, frame.lineno or 0) for frame in reversed(stack)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.insert(0, (error.filename, error.lineno or 0))
    others = [frame for frame in frames if not frame[0].startswith((_TORCH, _DLCTL, "<"))]
    in_project = [frame for frame in others if is_in_project(frame[0])]
    return next((_format_location(*frame) for frame in in_project + others), None)


def is_in_project(file: str) -> bool:
    inside = file.startswith(os.getcwd() + os.sep)
    return inside and "-packages" not in file and not file.startswith(_DLCTL)


def _format_location(file: str, line: int) -> str:
    folders: Iterable[str] = [os.getcwd()] if is_in_project(file) else sys.path
    holding = [folder for folder in folders if folder and file.startswith(folder + os.sep)]
    return f"{os.path.relpath(file, max(holding, key=len)) if holding else file}:{line}"


def run_user_code(what: str, action: Callable[[], Result]) -> Result:
    """Call `action`. If user code fails in it, raise a DlctlError that starts with `what`."""
    try:
        return action()
    except DlctlError:
        raise
    except USER_FAILURES as error:
        raise wrap_user_error(what, error) from None


def wrap_user_error(what: str, error: BaseException) -> DlctlError:
    shown = None if isinstance(error, UntraceableError) else _project_traceback(error)
    return DlctlError(f"{what}: {describe_error(error)}", traceback=shown)


def describe_error(error: BaseException, subject: str = "the step") -> str:
    """Describe an error in one line. `subject` stands in if no line of user code raised it."""
    line = failing_line(error) or subject
    if isinstance(error, UntraceableError):
        return f"{line} {error}"
    text = str(error).strip().partition("\n")[0]
    return f"{line} raised {type(error).__name__}{': ' if text else ''}{text}"


def _project_traceback(error: BaseException) -> str | None:
    """Format only the project's frames, as a library's many frames would hide them."""
    stack = traceback.extract_tb(error.__traceback__)
    in_project = [frame for frame in stack if is_in_project(frame.filename)]
    return "".join(traceback.format_list(in_project)) if len(in_project) > 1 else None
