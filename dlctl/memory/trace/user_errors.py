"""Finds the line of the user's code behind a guess or a failure."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable

import torch

import dlctl

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DLCTL = os.path.dirname(dlctl.__file__) + os.sep
_TRACER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def current_line() -> str | None:
    """The line that asked for the running operator; None if dlctl or torch itself did."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    while frames and frames[0][0].startswith(_TRACER):
        del frames[0]
    for file, line in frames:
        if file.startswith(_DLCTL) or file == torch.nn.init.__file__:
            return None
        if not file.startswith(_TORCH):
            return _shown(file, line)
    return None


def failing_line(error: BaseException) -> str | None:
    """The last line of the project in the traceback, else the last of a library."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [(frame.filename, frame.lineno or 0) for frame in reversed(stack)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.insert(0, (error.filename, error.lineno or 0))
    others = [frame for frame in frames if not frame[0].startswith((_TORCH, _DLCTL, "<"))]
    own = [frame for frame in others if is_in_project(frame[0])]
    return next((_shown(*frame) for frame in own + others), None)


def is_in_project(file: str) -> bool:
    inside = file.startswith(os.getcwd() + os.sep)
    return inside and "-packages" not in file and not file.startswith(_DLCTL)


def _shown(file: str, line: int) -> str:
    folders: Iterable[str] = [os.getcwd()] if is_in_project(file) else sys.path
    holding = [folder for folder in folders if folder and file.startswith(folder + os.sep)]
    return f"{os.path.relpath(file, max(holding, key=len)) if holding else file}:{line}"
