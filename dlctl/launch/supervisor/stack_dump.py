"""A stuck task's stack, in the form that people know from tracebacks."""

from __future__ import annotations

import re

_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_PROJECT = re.compile(r".*/dlctl/agents/[^/]+/code/")
_LIBRARY = re.compile(r".*/dlctl/shared/[^/]+/content/")


def format_stack_dump(dump: str) -> str | None:
    """From faulthandler's dump, whose last thread is the main one. It begins at the user's code."""
    frames = _FRAME.findall(dump.strip().rpartition("\n\n")[2])[::-1]
    first = next((n for n, (file, _, _) in enumerate(frames) if _PROJECT.match(file)), 0)
    lines = [
        f'  File "{_LIBRARY.sub("", _PROJECT.sub("", file))}", line {line}, in {function}\n'
        for file, line, function in frames[first:]
    ]
    return "".join(["Stack (most recent call last):\n", *lines]) if lines else None
