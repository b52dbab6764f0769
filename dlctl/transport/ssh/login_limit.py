"""Keeps logins to one sshd few: it drops connections at random once ten are waiting."""

from __future__ import annotations

import threading

ATTEMPTS = 3
"""Other users' logins count too, so one that is dropped is tried again."""

_AT_ONCE = 6
_turns: dict[str, threading.Semaphore] = {}


def turn_at(server: str) -> threading.Semaphore:
    return _turns.setdefault(server, threading.Semaphore(_AT_ONCE))
