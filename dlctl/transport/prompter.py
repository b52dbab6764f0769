"""What logging in may need of a person."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol


class Prompter(Protocol):
    def held(self) -> AbstractContextManager[object]:
        """Nothing else draws on it or asks meanwhile. One thread may hold it twice."""

    def confirm(self, question: str) -> bool: ...

    def secret(self, question: str) -> str: ...
