"""Limits the concurrent logins to one sshd.

By default (MaxStartups), sshd drops connections at random once ten are waiting to log in.
"""

from __future__ import annotations

import threading

LOGIN_ATTEMPTS = 3
"""Other users' logins count against MaxStartups too, so a dropped login is tried again."""

_MAX_CONCURRENT_LOGINS = 6
_semaphores: dict[str, threading.Semaphore] = {}


def login_semaphore(server: str) -> threading.Semaphore:
    """Return the semaphore to hold during a login to this server."""
    return _semaphores.setdefault(server, threading.Semaphore(_MAX_CONCURRENT_LOGINS))
