"""Formats the stack of a hung task like a Python traceback."""

from __future__ import annotations

import re

_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_PROJECT = re.compile(r".*/dlctl/agents/[^/]+/code/")
_LIBRARY = re.compile(r".*/dlctl/shared/[^/]+/content/")


def format_stack_dump(dump: str) -> str | None:
    """Return the main thread's stack from faulthandler's dump, starting at the user's code."""
    main_thread = dump.strip().rpartition("\n\n")[2]  # faulthandler prints it last
    frames = _FRAME.findall(main_thread)[::-1]
    first = next((n for n, (file, _, _) in enumerate(frames) if _PROJECT.match(file)), 0)
    lines = [
        f'  File "{_LIBRARY.sub("", _PROJECT.sub("", file))}", line {line}, in {function}\n'
        for file, line, function in frames[first:]
    ]
    return "".join(["Stack (most recent call last):\n", *lines]) if lines else None
