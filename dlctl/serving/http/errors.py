"""A request that is answered with an error."""

from __future__ import annotations

import reprlib
from typing import Any

_LONGEST_SHOWN = 80
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring, _SHORT_REPR.maxlist, _SHORT_REPR.maxlevel = _LONGEST_SHOWN, 16, 2


class HTTPError(Exception):
    def __init__(self, message: str, status: int = 400, **headers: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def short_repr(value: Any) -> str:
    """A client's own value, short enough for a message."""
    text = _SHORT_REPR.repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


def check_version(wanted: str | None, served: int) -> None:
    if wanted is not None and wanted != str(served):
        raise HTTPError(f"version {short_repr(wanted)} is not served; version {served} is", 404)
