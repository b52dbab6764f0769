"""The errors with which the server answers a bad request."""

from __future__ import annotations

import reprlib
from typing import Any

_MAX_REPR_LENGTH = 80
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring, _SHORT_REPR.maxlist, _SHORT_REPR.maxlevel = _MAX_REPR_LENGTH, 16, 2


class HTTPError(Exception):
    """An error response. An underscore in a header's keyword stands for a hyphen."""

    def __init__(self, message: str, status: int = 400, **headers: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def short_repr(value: Any) -> str:
    """Return the repr of a value from a client, cut short enough for an error message."""
    text = _SHORT_REPR.repr(value)
    return text if len(text) <= _MAX_REPR_LENGTH else f"{text[: _MAX_REPR_LENGTH - 3]}..."


def check_version(wanted: str | None, served: int) -> None:
    """Raise 404 if the URL names a model version other than the one that is served."""
    if wanted is not None and wanted != str(served):
        raise HTTPError(f"version {short_repr(wanted)} is not served; version {served} is", 404)
