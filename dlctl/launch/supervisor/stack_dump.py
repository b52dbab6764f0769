"""Formats the stack of a task like a Python traceback, and finds the user's line in it."""

from __future__ import annotations

import re
from typing import NamedTuple

_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
_PROJECT = re.compile(r".*/dlctl/(?:agents/[^/]+/code|work/[^/]+)/(?:\./)?")
_LIBRARY = re.compile(r".*/(?:dlctl/shared/[^/]+/content|site-packages|dist-packages)/")


class _Frame(NamedTuple):
    file: str
    line: str
    function: str
    is_in_project: bool


def format_stack_dump(dump: str) -> str | None:
    """Return the main thread's stack from faulthandler's dump, starting at the user's code."""
    frames = _main_thread(dump)
    first = next((n for n, frame in enumerate(frames) if frame.is_in_project), 0)
    lines = [f'  File "{f.file}", line {f.line}, in {f.function}\n' for f in frames[first:]]
    return "".join(["Stack (most recent call last):\n", *lines]) if lines else None


def user_line(dump: str) -> str | None:
    """Return the innermost line of the project's code that the main thread is on."""
    frames = [frame for frame in _main_thread(dump) if frame.is_in_project]
    return f"line {frames[-1].line} of {frames[-1].file}" if frames else None


def _main_thread(dump: str) -> list[_Frame]:
    """Return the main thread's frames, the outermost first.

    faulthandler prints the main thread last, its innermost frame first, and only in ASCII.
    """
    text = dump.strip().rpartition("\n\n")[2]
    frames = []
    for fields in reversed(_FRAME.findall(text)):
        file, line, function = (_ESCAPE.sub(_unescape, each) for each in fields)
        name = _LIBRARY.sub("", _PROJECT.sub("", file))
        is_in_project = bool(_PROJECT.match(file)) and not _LIBRARY.match(file)
        frames.append(_Frame(name, line, function, is_in_project))
    return frames


def _unescape(escape: re.Match[str]) -> str:
    character = chr(int(escape[escape.lastindex or 0], 16))
    return character if character.isprintable() else escape[0]
