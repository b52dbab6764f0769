"""This module detects a spec that was pasted with its Markdown code fence."""

from __future__ import annotations

import re

from dlctl.errors import SpecError

_FENCE = re.compile(r"\A\s*(```|~~~)|^(```|~~~)", re.MULTILINE)


def fence_error(text: str, name: str) -> SpecError | None:
    """Return an error if the text has a code fence.

    Call this only for a text that failed to parse, since a valid string may contain a fence.
    """
    if not (fence := _FENCE.search(text)):
        return None
    line = text.count("\n", 0, fence.end()) + 1
    return SpecError(
        f"{name}:{line}: {fence[1] or fence[2]} is a Markdown code fence, and no part of a spec",
        "delete the fence lines, and any text outside them",
    )
