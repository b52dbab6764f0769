"""The interface through which a login asks the user about host keys and passphrases."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol


class Prompter(Protocol):
    """Asks the user questions on a terminal."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Reserve the terminal, so that nothing else draws or prompts. The lock is reentrant."""

    def confirm(self, question: str) -> bool:
        """Ask a yes-or-no question."""

    def ask_secret(self, question: str) -> str:
        """Ask for a passphrase, without echoing it."""
