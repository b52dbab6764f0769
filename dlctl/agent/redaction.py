"""Keeps the values of forwarded variables out of all that is logged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_SHORTEST = 6  # hiding every `1` or `INFO` would leave nothing to read


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def add_secrets(self, values: Iterable[str]) -> None:
        lines = {line.strip() for value in values for line in value.splitlines()}
        known = {line for line in lines if len(line) >= _SHORTEST}.union(self._secrets)
        self._secrets = sorted(known, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        for secret in self._secrets if isinstance(value, str) else ():
            value = _without(value, secret)
        return value


def _without(text: str, secret: str) -> str:
    """Nor a part of it at either end, as a long text may have been cut there."""
    text = text.replace(secret, "***")
    if secret[:_SHORTEST] in text[-len(secret) :] or secret[-_SHORTEST:] in text[: len(secret)]:
        for length in range(len(secret) - 1, _SHORTEST - 1, -1):
            if text.endswith(secret[:length]):
                text = text[:-length] + "***"
            if text.startswith(secret[-length:]):
                text = "***" + text[length:]
    return text
