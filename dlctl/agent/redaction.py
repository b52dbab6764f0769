"""Redacts the values of forwarded environment variables from output, errors and logs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar, cast

Value = TypeVar("Value")

_MIN_SECRET_LENGTH = 6  # redacting every `1` or `INFO` would leave nothing to read


class Redactor:
    """Replaces secrets with `***`. Call it with a string, or with lists and dicts of strings."""

    def __init__(self) -> None:
        self._secrets: list[str] = []

    def add_secrets(self, values: Iterable[str]) -> None:
        lines = {line.strip() for value in values for line in value.splitlines()}
        known = {line for line in lines if len(line) >= _MIN_SECRET_LENGTH}.union(self._secrets)
        self._secrets = sorted(known, key=len, reverse=True)

    def __call__(self, value: Value) -> Value:
        return cast("Value", self._redact(value))

    def _redact(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._redact(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redact, value))
        if isinstance(value, str):
            for secret in self._secrets:
                value = _redact_secret(value, secret)
        return value


def _redact_secret(text: str, secret: str) -> str:
    """Also redact a fragment of the secret at either end, where a long text may have been cut."""
    text = text.replace(secret, "***")
    head, tail = secret[:_MIN_SECRET_LENGTH], secret[-_MIN_SECRET_LENGTH:]
    if head in text[-len(secret) :] or tail in text[: len(secret)]:
        for length in range(len(secret) - 1, _MIN_SECRET_LENGTH - 1, -1):
            if text.endswith(secret[:length]):
                text = text[:-length] + "***"
            if text.startswith(secret[-length:]):
                text = "***" + text[length:]
    return text
