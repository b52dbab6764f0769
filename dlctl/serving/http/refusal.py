"""A request that is answered with an error."""

from __future__ import annotations

from typing import Any

_LONGEST_SHOWN = 80


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, **headers: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def shown(value: Any) -> str:
    """A client's own value, short enough for a message."""
    text = "[...]" if isinstance(value, list) and value[16:] else repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."
