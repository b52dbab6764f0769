"""Keeps the values of forwarded variables out of all that is logged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_SHORTEST = 6  # hiding every `1` or `INFO` would leave nothing to read


class Mask:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def hide(self, values: Iterable[str]) -> None:
        lines = {line.strip() for value in values for line in value.splitlines()}
        known = {line for line in lines if len(line) >= _SHORTEST}.union(self._secrets)
        self._secrets = sorted(known, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, "***")
        return value
